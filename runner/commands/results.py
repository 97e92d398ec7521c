"""`report`, `compare` and `analyze`."""

import textwrap
from typing import Any

import flad

from ...utils.config_files import parse_value
from ...utils.errors import InputError
from .flags import STORED, command, switch
from .printing import print_table, printable

_BESIDE = {"help": "where to write (default: the first folder)"}


@command(
    "sources --only --rows --baseline --columns --published --quote --spread --name --order "
    "--stress --confusion --tsne --style --set --output --formats --save --data-dir --overwrite "
    + STORED,
    published=switch("put each comparable published figure beside ours"),
    output=_BESIDE,
    set={"help": "any other key of a report, such as font=serif or colours.Replay=red"},
)
def report(overrides: Any = (), name: Any = (), **keys: Any) -> None:
    """Write tables and figures of runs."""
    for key, value in overrides:
        group, _, inner = key.partition(".")  # A row's name may hold further dots.
        keys[group] = {**keys.get(group, {}), inner: value} if inner else value
    for text in name:
        old, equals, new = text.rpartition("=")
        if not equals:
            raise InputError(f"--name takes OLD=NEW, not {text!r}.")
        keys["names"] = {**keys.get("names", {}), old: new}
    for path in flad.report(**keys).files:
        print(f"Wrote {path}")


@command("sources --published --output --data-dir --overwrite", output=_BESIDE)
def compare(**keys: Any) -> None:
    """Set runs beside published figures, and beside logs of PyCIL or PILOT."""
    found = flad.compare(**keys)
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
    """Print the verdicts as a list, since its rows are too wide for a terminal."""
    heading = ""
    for setting, runs, source, aaa, acc, verdict, remarks in rows:
        if heading != (heading := printable(f"{setting}; {runs}")):
            print(heading)
        print(printable(f"  {source}: {verdict}"))
        for text in filter(None, [f"Ours / theirs: AAA {aaa}, Acc {acc}.", printable(remarks)]):
            print(textwrap.fill(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 4))


@command(
    "runs --config --task --measures --landscape --directions --data --split --samples --loss "
    "--parameters --batchnorm --top-k --set --output --data-dir --data-path --device --overwrite "
    + STORED,
    config={"required": False, "help": "a file of analysis keys"},
    task={"metavar": "last|all|N", "type": parse_value},
    output=_BESIDE,
)
def analyze(overrides: Any = (), **keys: Any) -> None:
    """Measure the flatness of trained runs."""
    for key in keys.keys() & {"measures", "parameters"}:
        keys[key] = [part for part in keys[key].split(",") if part]
    measured = flad.analyze(options=dict(overrides), **keys)
    rows = [[found["label"], *_measures(found).values()] for found in measured]
    print_table([["run", *_measures(measured[0])], *rows])


def _measures(found: dict[str, Any]) -> dict[str, str]:
    row = {"images": str(found["images"]), "loss": f"{found['loss']:.4g}"}
    if "eigenvalues" in found:
        row["eigenvalues"] = " ".join(f"{value:.4g}" for value in found["eigenvalues"][:5])
    for key, title in (("trace", "trace"), ("noise", "Tr(HΣ)")):
        if key in found:
            row[title] = f"{found[key]['value']:.4g} ± {found[key]['standard_error']:.2g}"
    for order, value in found.get("sharpness", {}).items():
        row[f"sharpness, {order.replace('_', ' ')}"] = f"{value:.4g}"
    return row
