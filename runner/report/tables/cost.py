"""What training cost, and how large its result is."""

from ..cells import Mean, Table
from ..columns import BY_HARDWARE, COLUMNS, SIZES, Column, on
from ..groups import Figure, machines
from ..pivot import Entry, Pivot
from .parts import Row, entry_table

_RATIOS = "Brackets hold the ratio to the baseline."


def _row(
    pivot: Pivot, entry: Entry, columns: dict[str, tuple[Column, Figure]], relative: set[str]
) -> Row:
    is_baseline = entry in pivot.baselines.values()
    baseline, row = pivot.baselines.get(entry, entry if is_baseline else None), Row()
    for header, (column, figure) in columns.items():
        if spread := entry.group.spread(figure):
            other = baseline.group.spread(figure) if baseline and header in relative else None
            ratio = spread.mean / other.mean if other and other.mean else None
            row[header] = Mean(column, spread, ratio=ratio)
    return row


def cost_table(benchmark: str, pivot: Pivot) -> Table | None:
    if not (pivot := pivot.where(lambda entry: not entry.group.log)):
        return None
    columns: dict[str, tuple[Column, Figure]] = {
        COLUMNS[key].header: (COLUMNS[key], key)
        for key in ("backward_passes", "hessian_products", "passes")
    }
    used = machines(pivot.groups)
    for number, machine in enumerate(used, 1):
        for key in BY_HARDWARE:
            header = COLUMNS[key].header + (f", hardware {number}" if used[1:] else "")
            columns[header] = COLUMNS[key], on(machine, key)
    relative = columns.keys() - {
        COLUMNS[key].header for key in ("backward_passes", "hessian_products")
    }
    origin = f"Times and memory are from {used[0]}."
    if used[1:]:
        where = "; ".join(f"{number}: {name}" for number, name in enumerate(used, 1))
        origin = f"The runs were on different hardware, whose times do not compare ({where})."
    note = (
        f"Means per run. {_RATIOS} Passes are counted, with a Hessian product as two gradients. "
        f"{origin} Training time is time on the clock, which other jobs lengthen more than the "
        "processor's own. A shared phase counts in every run that uses it. Peak memory is that of "
        "the tensors on a GPU, or else of the whole process. Times and memory leave out herding, "
        "tests and measurements."
    )
    rows = [(entry, _row(pivot, entry, columns, relative)) for entry in pivot]
    table = entry_table(f"{benchmark}: cost", pivot, rows, note, order=columns)
    return table._replace(footer=origin)


def size_table(benchmark: str, pivot: Pivot) -> Table:
    columns: dict[str, tuple[Column, Figure]] = {
        column.header: (column, key) for key, column in SIZES.items()
    }
    note = (
        "Means per run, after the last task. Trainable parameters are the most in any task, and "
        "the operations of a prediction are for one image."
    )
    rows = [(entry, _row(pivot, entry, columns, set())) for entry in pivot if not entry.group.log]
    return entry_table(f"{benchmark}: size", pivot, rows, note, order=columns)
