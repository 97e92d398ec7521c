"""`compare`."""

import textwrap
from typing import Any

import flad

from ...utils.files import user_path
from . import arguments as shared
from .arguments import Arguments, print_table, printable


def add_commands(commands: Any) -> None:
    parser = shared.add_command(commands, "compare", compare)
    parser.add_argument(
        "sources",
        nargs="*",
        default="runs",
        metavar="PATH",
        help="runs, sweeps and files of records, finished or not",
    )
    parser.add_argument(
        "--published",
        action="append",
        default=[],
        metavar="FILE",
        help="a CSV file of more published figures",
    )
    parser.add_argument(
        "--output", type=user_path, metavar="DIR", help="where to write (default: the first folder)"
    )
    shared.add_data_dir(parser)
    shared.add_overwrite(parser)


def compare(arguments: Arguments) -> None:
    """Set runs beside published figures."""
    found = flad.compare(**shared.keywords(arguments))
    for table in found.tables:
        print(f"{printable(table.title)}\n")
        if table.header[-1] == "Remarks":
            _print_entries(table.rows)
        else:
            print_table([table.header, *table.rows])
        print(f"\n{textwrap.fill(printable(table.note), 100)}\n" if table.note else "")
    for path in found.files:
        print(f"Wrote {path}")


def _print_entries(rows: Any) -> None:
    """Print the ledger as a list, since its rows are too wide for a terminal."""
    heading = ""
    for setting, runs, source, aaa, acc, verdict, remarks in rows:
        if heading != (heading := printable(f"{setting}; {runs}")):
            print(heading)
        print(printable(f"  {source}: {verdict}"))
        for text in filter(None, [f"Ours / theirs: AAA {aaa}, Acc {acc}.", printable(remarks)]):
            print(textwrap.fill(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 4))
