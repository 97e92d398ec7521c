"""Pieces that the tables share."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from ....analysis.metrics import SPREAD_WORDS, Spread
from ..cells import Cell, Mean, Name, Table
from ..columns import BY_HARDWARE, Column, column_of
from ..groups import Group, machines
from ..pivot import Entry, Pivot

NOT_RECORDED = "not recorded"
#: A row's cells, by their headers.
Row = dict[str, Cell]


def spread_words(pivot: Pivot) -> str:
    return f"Mean ± {SPREAD_WORDS[pivot.options.spread]}"


def ranked_mean(pivot: Pivot, entry: Entry, key: str) -> Mean:
    """Return an entry's mean with its spread, its count, its rank, and all that qualifies it."""
    group, key, column = entry.group, pivot.shown(key), pivot.column(key)
    if not group.finished:
        return Mean(column, None, marks=[group.gaps] if group.started else [])
    if (spread := group.mean(key)) is None:
        return Mean(column, None, marks=[NOT_RECORDED])
    compared = [other.group for other in pivot.compared_with(entry) if other.group.mean(key)]
    alike = [other for other in compared if group.measured_alike(other, key)]
    marks = [group.gaps] if group.gaps else []
    if lacking := len(group.finished) - spread.n:
        marks.append(f"{lacking} {NOT_RECORDED}")
    marks += group.marks
    if len(alike) < len(compared):
        marks.append(f"tested every {group.anytime_every} images")
    if key in BY_HARDWARE and len(machines(compared)) > 1:
        marks.append(f"on {' and '.join(machines([group]))}")
    rank = rank_among(group, alike, column, lambda each: each.mean(key))
    return Mean(column, spread, pivot.options.spread, True, marks, rank)


def rank_among(
    group: Group, compared: Iterable[Group], column: Column, mean: Callable[[Group], Spread | None]
) -> int:
    """Return 1 for the best and 2 for the second best, as they are printed. Most rows get 0."""
    scores = {
        other: column.better * float(column.text(spread.mean).replace(",", ""))
        for other in compared
        if not other.upper_bound and (spread := mean(other))
    }
    if not column.better or group not in scores or len(set(scores.values())) == 1:
        return 0
    rank = sorted(set(scores.values()), reverse=True).index(scores[group]) + 1
    # The second of two is only the worse one.
    return rank if rank <= 2 and rank < len(scores) else 0


def spread_cells(pivot: Pivot, group: Group, *keys: str) -> Row:
    """Return the cells of those columns that the group has."""
    spreads = {column_of(key): group.mean(key) for key in keys}
    return {
        column.header: Mean(column, spread, pivot.options.spread, spread.n < len(group.finished))
        for column, spread in spreads.items()
        if spread
    }


def name_cell(pivot: Pivot, entry: Entry, marked: bool) -> Name:
    text = entry.name + (" (upper bound)" if entry.group.upper_bound else "")
    return Name(text, entry.group.marks if marked else (), int(entry.stressed), pivot.prefixes[1])


def entry_table(
    title: str,
    pivot: Pivot,
    rows: Sequence[tuple[Entry, Row]],
    note: str,
    marked: bool = True,
    order: Iterable[str] = (),
) -> Table:
    """Put each entry's block and name before its cells. `order` has the headers that come first."""
    table = plain_table(title, [row for _, row in rows], note, order)
    return with_names(table, pivot, [entry for entry, _ in rows], marked)


def plain_table(
    title: str, rows: Sequence[Mapping[str, Cell]], note: str, order: Iterable[str] = ()
) -> Table:
    """Make a table of the columns that some row fills."""
    headers = dict.fromkeys([*order, *(header for row in rows for header in row)])
    filled = [header for header in headers if any(row.get(header) for row in rows)]
    cells = [[row.get(header, "") for header in filled] for row in rows] if filled else []
    return Table(title, filled, cells, note, foldable=("Minus", "Learners", "Seeds"))


def with_names(table: Table, pivot: Pivot, entries: Sequence[Entry], marked: bool) -> Table:
    rows = [
        [Name(entry.block, prefix=pivot.prefixes[0]), name_cell(pivot, entry, marked), *row]
        for entry, row in zip(entries, table.rows, strict=False)
    ]
    spans = ["", "", *table.spans] if table.spans else ()
    table = table._replace(header=[*pivot.headers, *table.header], rows=rows, spans=spans, names=2)
    return table if any(entry.block for entry in entries) else table.without_columns([0])
