"""Pieces that the tables of a report share."""

from collections.abc import Sequence

from .formats import Table, Text
from .groups import Figure, Group

FIGURES = {"aaa": "AAA", "acc": "Acc"}


def figure_title(group: Group, figure: str) -> str:
    return f"Val {FIGURES[figure]}" if group.tuning else FIGURES[figure]


def mean_cell(group: Group, figure: Figure, style: str) -> str:
    spread = group.spread(figure)
    return format(spread.mean, style) if spread else ""


def named_table(
    title: str,
    groups: Sequence[Group],
    header: Sequence[str],
    rows: Sequence[Sequence[Text]],
    note: str,
    spans: Sequence[str] = (),
    marked: bool = False,
) -> Table:
    """Put each group's block and name before its row."""
    start = 0 if any(group.place.block for group in groups) else 1
    named = [
        [g.place.block, g.marked(g.place.name) if marked else g.place.name, *row][start:]
        for g, row in zip(groups, rows, strict=True)
    ]
    header, spans = [*groups[0].place.headings, *header], spans and ["", "", *spans]
    return Table(title, header[start:], named, note, spans[start:], 2 - start)


def without_empty_columns(
    title: str,
    rows: list[dict[str, Text]],
    note: str,
    groups: Sequence[Group] = (),
    marked: bool = True,
) -> Table:
    """Make a table of the columns that some row fills. `groups` name the rows."""
    header = [
        key
        for key in dict.fromkeys(k for row in rows for k in row)
        if any(row.get(key) for row in rows)
    ]
    cells = [[row.get(key, "") for key in header] for row in rows]
    if groups:
        return named_table(title, groups, header, cells, note, marked=marked)
    return Table(title, header, cells, note)
