"""`new`."""

import sys
from typing import Any

from ...utils.files import user_path
from . import arguments as shared
from .arguments import Arguments


def add_commands(commands: Any) -> None:
    parser = shared.add_command(commands, "new", new)
    parser.add_argument("kind", choices=["learner"])
    parser.add_argument("name", metavar="NAME")
    parser.add_argument(
        "--output",
        type=user_path,
        metavar="DIR",
        help="default: models/ and exps/ in a checkout, else here",
    )


def new(arguments: Arguments) -> None:
    """Write a small working learner and its config."""
    from ..scaffold import new_learner

    source, settings, target = new_learner(arguments.name, arguments.output)
    program = "python main.py" if sys.argv[0].endswith("main.py") else "flad"
    print(
        f"Wrote {source} and {settings}. Next:\n"
        f"  {program} check {target}\n  {program} --config {settings}"
    )
