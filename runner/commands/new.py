"""`new`."""

import sys
from typing import Any

from ...utils.files import user_path
from . import arguments as shared
from .arguments import Arguments


def add_commands(commands: Any) -> None:
    parser = shared.add_command(commands, "new", new)
    parser.add_argument("kind", choices=["learner", "optimizer"])
    parser.add_argument("name", metavar="NAME")
    parser.add_argument(
        "--output",
        type=user_path,
        metavar="DIR",
        help="default: here, but models/ and exps/ for a learner in a checkout",
    )


def new(arguments: Arguments) -> None:
    """Write a small working learner or optimizer, and its config."""
    from ..scaffold import new_learner, new_optimizer

    write = new_learner if arguments.kind == "learner" else new_optimizer
    source, settings, target = write(arguments.name, arguments.output)
    program = "python main.py" if sys.argv[0].endswith("main.py") else "flad"
    print(
        f"Wrote {source} and {settings}. Next:\n"
        f"  {program} check {target}\n  {program} --config {settings}"
    )
