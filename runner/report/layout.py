"""Pieces that the tables of a report share."""

import re
from collections.abc import Sequence
from typing import Any

from .columns import COLUMNS, column_of
from .formats import Marked, Table, Text
from .groups import Figure, Group

_COUNT = re.compile(r" \(n=(\d+)\)")
_UNRESOLVED = re.compile(r", not resolved \([^)]*\)")


def figure_title(group: Group, figure: str) -> str:
    return column_of(group.shown(figure)).title


def mean_cell(group: Group, figure: Figure, style: str) -> str:
    spread = group.spread(figure)
    return format(spread.mean, style) if spread else ""


def mean_cells(group: Group, *columns: str) -> dict[str, Text]:
    return {COLUMNS[c].title: mean_cell(group, c, COLUMNS[c].style) for c in columns}


def spread_cells(group: Group, *columns: str) -> dict[str, Text]:
    found = {COLUMNS[key]: group.spread(key) for key in columns}
    texts = {
        c.title: s.text(group.place.options.spread, c.style) if s else "" for c, s in found.items()
    }
    return {
        title: text.removesuffix(f" (n={len(group.finished)})") for title, text in texts.items()
    }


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
    keys = dict.fromkeys(key for row in rows for key in row)
    header = [key for key in keys if any(row.get(key) for row in rows)]
    cells = [[row.get(key, "") for key in header] for row in rows]
    if groups:
        return named_table(title, groups, header, cells, note, marked=marked)
    return Table(title, header, cells, note)


def condensed(table: Table) -> Table:
    """Make a table narrow enough for print, by moving what all its rows repeat into the footer."""
    header, rows, remarks = list(table.header), [list(row) for row in table.rows], []
    cells = [(row, column) for row in rows for column in range(table.names, len(header))]
    counts = {n for row, column in cells for n in _COUNT.findall(_text(row[column]))}
    for row, column in cells:
        text = _UNRESOLVED.sub(" †", _text(cell := row[column]))
        text = _COUNT.sub("", text) if len(counts) == 1 else text
        if header[column] == "Also differs in":
            text = re.sub(r" [^;]* against [^;]*", "", text.replace("; ", ";")).replace(";", ", ")
        row[column] = Marked(text, cell.rank) if isinstance(cell, Marked) else text
    remarks += [f"n: {count}." for count in counts if len(counts) == 1]
    remarks += (
        ["†: not resolved."] if any(_UNRESOLVED.search(str(row)) for row in table.rows) else []
    )
    repeated = [
        column
        for column, title in enumerate(header)
        if (title in ("Minus", "Learners", "n") or column == table.names - 2)
        and len({row[column] for row in rows}) == 1
    ]
    remarks = [f"{header[column]}: {rows[0][column]}." for column in repeated] + remarks

    def kept(line: Sequence[Any]) -> list[Any]:
        return [cell for column, cell in enumerate(line) if column not in repeated]

    table = table._replace(header=kept(header), rows=[*map(kept, rows)], spans=kept(table.spans))
    return table._replace(
        names=len(kept(range(table.names))), footer=" ".join([*remarks, table.footer]).strip()
    )


def _text(cell: Text) -> str:
    return cell.text if isinstance(cell, Marked) else cell
