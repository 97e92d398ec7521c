"""`report` and `rerun`."""

from typing import Any

import flad

from ...utils.files import user_path
from . import arguments as shared
from .arguments import Arguments
from .sweep import print_outcome


def add_commands(commands: Any) -> None:
    parser = shared.add_command(commands, "report", report)
    parser.add_argument(
        "sources",
        type=user_path,
        nargs="*",
        default="runs",
        metavar="SOURCE",
        help="folders of runs and files of records; a sweep file picks its own runs from them",
    )
    parser.add_argument(
        "--rows",
        metavar="AXIS",
        help="what to compare: learner, optimizer, backbone, an axis or a key",
    )
    parser.add_argument(
        "--baseline", metavar="ROW", help="the row that the others are compared with"
    )
    parser.add_argument(
        "--output", type=user_path, metavar="DIR", help="where to write (default: the first folder)"
    )
    parser.add_argument(
        "--formats",
        type=lambda text: [] if text == "none" else text.lower().split(","),
        metavar="LIST",
        help="of the figures (default: png,pdf,svg), or none",
    )
    parser.add_argument(
        "--save", type=user_path, metavar="FILE", help="add the runs to a file of records"
    )
    shared.add_data_dir(parser)
    shared.add_overwrite(parser)
    parser = shared.add_command(commands, "rerun", rerun)
    parser.add_argument("--config", required=True, metavar="FILE", help="a sweep file with select")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[], metavar="N", help="default: the next ones"
    )
    parser.add_argument(
        "--done", action="append", default=[], metavar="FILE", help="records of finished runs"
    )
    shared.add_launch(parser)
    shared.add_overwrite(parser)
    parser.add_argument(
        "--jobs", type=int, default=1, metavar="N", help="runs at a time on this machine"
    )
    parser.add_argument("--executor", choices=["local", "slurm", "submitit-local"], default="local")
    parser.add_argument("--dry-run", action="store_true", help="only write the new sweep file")


def report(arguments: Arguments) -> None:
    """Write tables and figures of runs."""
    for path in flad.report(**shared.keywords(arguments)):
        print(f"Wrote {path}")


def rerun(arguments: Arguments) -> int:
    """Train a tuning sweep's winners on all training images, with other seeds."""
    outcome = flad.rerun(**shared.keywords(arguments))
    if arguments.dry_run:
        print(f"Wrote {outcome}")
        return 0
    return print_outcome(outcome)
