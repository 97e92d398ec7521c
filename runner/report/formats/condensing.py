"""Making a table narrow enough for print."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count, product
from string import ascii_lowercase

from ....utils.errors import sentences
from ...config.labels import axis_name
from ..cells import Cell, Difference, Mean, Name, OtherKeys, Table
from ..statistics import is_resolved


def condensed(table: Table) -> Table:
    """Shorten the cells, and move into the footer what all rows repeat."""
    cells = [cell for row in table.rows for cell in row]
    counts = {c.spread.n for c in cells if isinstance(c, Mean) and c.spread and c.shows_count}
    foldable = [column for column, header in enumerate(table.header) if header in table.foldable]
    blocks = [0] if table.names == 2 else []
    repeated = [
        column
        for column in dict.fromkeys([*blocks, *foldable])
        if len({str(row[column]) for row in table.rows}) == 1
    ]
    remarks = [f"{table.header[column]}: {table.rows[0][column]}." for column in repeated]
    if len(counts) == 1:
        remarks.append(f"Seeds: {min(counts)}.")
    if any(isinstance(cell, Difference) and not is_resolved(cell.spread) for cell in cells):
        remarks.append("†: not resolved.")
    table = table.without_columns(repeated)
    shown = [cell for row in table.rows for cell in row]
    marks = dict.fromkeys(mark for c in shown if isinstance(c, Mean | Name) for mark in c.marks)
    letters = dict(zip(marks, _footnote_letters(), strict=False))
    remarks += [f"({letter}) {mark}." for mark, letter in letters.items()]
    rows = [[_shortened(cell, len(counts) > 1, letters) for cell in row] for row in table.rows]
    return table._replace(rows=rows, footer=sentences(*remarks, table.footer))


def _footnote_letters() -> Iterator[str]:
    return ("".join(word) for n in count(1) for word in product(ascii_lowercase, repeat=n))


def _shortened(cell: Cell, with_counts: bool, letters: Mapping[str, str]) -> Cell:
    if isinstance(cell, Mean | Name):
        cell = replace(cell, marks=(), footnotes=",".join(letters[mark] for mark in cell.marks))
    match cell:
        case Mean():
            published = cell.published and replace(cell.published, deviation=None)
            return replace(cell, shows_count=cell.shows_count and with_counts, published=published)
        case Difference():
            return replace(cell, brief=True)
        case Name():
            return replace(cell, text=cell.text.removeprefix(cell.prefix))
        case OtherKeys():
            return ", ".join(map(axis_name, cell.values))
    return cell
