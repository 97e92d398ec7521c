"""`check`."""

from typing import Any

from . import arguments as shared
from .arguments import Arguments


def add_commands(commands: Any) -> None:
    parser = shared.add_command(commands, "check", check)
    parser.add_argument(
        "name",
        metavar="NAME",
        help="a learner or rule; NAME.py in this folder is loaded if need be",
    )
    shared.add_plugin(parser)
    shared.add_set(parser)


def check(arguments: Arguments) -> int:
    """Test a learner or an optimizer against the contract, offline."""
    from ..check import check as findings

    failures = 0
    for title, problem in findings(**shared.keywords(arguments)):
        failures += problem is not None
        print(
            f"ok    {title}" if problem is None else f"FAIL  {title}\n      {problem}", flush=True
        )
    return 1 if failures else 0
