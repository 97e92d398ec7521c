"""`report`."""

from typing import Any

import flad

from ...utils.files import user_path
from . import arguments as shared
from .arguments import Arguments


def add_commands(commands: Any) -> None:
    parser = shared.add_command(commands, "report", report)
    parser.add_argument("folder", type=user_path, nargs="?", default="runs", metavar="DIR")
    shared.add_data_dir(parser)


def report(arguments: Arguments) -> None:
    """Write tables and plots of the runs in a folder."""
    for path in flad.report(arguments.folder, data_dir=arguments.data_dir):
        print(f"Wrote {path}")
