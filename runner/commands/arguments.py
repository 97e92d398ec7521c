"""Arguments and output that several commands share."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ...utils.config_files import parse_assignments
from ...utils.files import user_path

Arguments = argparse.Namespace
Parser = argparse.ArgumentParser


def add_command(commands: Any, name: str, command: Callable[[Arguments], int | None]) -> Parser:
    parser: Parser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
    parser.set_defaults(command=command)
    return parser


def add_data_dir(parser: Parser) -> None:
    parser.add_argument(
        "--data-dir",
        type=user_path,
        default=Path("data"),
        metavar="DIR",
        help="where data sets are kept (default: data)",
    )


def add_overwrite(parser: Parser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files that this command did not write"
    )


def add_plugin(parser: Parser) -> None:
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE",
        help="load a Python file of your own",
    )


def add_trust(parser: Parser) -> None:
    parser.add_argument(
        "--trust-plugins", action="store_true", help="run the plugins that a run folder holds"
    )


def add_set(parser: Parser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key; dots reach inside objects",
    )


def add_launch(parser: Parser) -> None:
    add_set(parser)
    parser.add_argument(
        "--output", type=user_path, metavar="DIR", help="where run folders go (default: runs)"
    )
    add_data_dir(parser)
    add_plugin(parser)
    parser.add_argument("--fresh", action="store_true", help="start over, keeping the old folder")
    parser.add_argument(
        "--allow-stale",
        action="store_true",
        help="accept a run made by other code, marked as stale",
    )


def add_stored_run(parser: Parser, several: bool = False) -> None:
    parser.add_argument(
        "run", nargs="+" if several else None, metavar="RUN", help="one seed's folder"
    )
    add_trust(parser)


def add_stored_data(parser: Parser) -> None:
    add_data_dir(parser)
    parser.add_argument(
        "--data-path", metavar="PATH", help="where your own images are now, if moved"
    )


def add_device(parser: Parser) -> None:
    parser.add_argument("--device", default="auto", help="auto (default), cpu or cuda:N")


def keywords(arguments: Arguments, *left_out: str) -> dict[str, Any]:
    """Return the flags that were given as the keyword arguments of the command's function."""
    given = {
        k: v
        for k, v in vars(arguments).items()
        if k not in ("command", *left_out) and v is not None
    }
    if "set" in given:
        given["overrides"] = parse_assignments(given.pop("set"))
    return given


def printable(text: object) -> str:
    """Keep a name from moving the cursor or breaking a table."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns. Numbers get two decimals, and None a dash."""
    cells = [
        ["-" if v is None else f"{v:.2f}" if isinstance(v, float) else printable(v) for v in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )
