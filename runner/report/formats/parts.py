"""What the formats share."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from ..cells import Cell, Mean, Name, Table


class Picture(NamedTuple):
    caption: str
    note: str
    png: bytes


class Markup(NamedTuple):
    """How a format writes text, and the best and the second best cell."""

    escape: Callable[[str], str]
    best: str
    second: str
    footnotes: str = "%s"

    def cell(self, cell: Cell) -> str:
        if not isinstance(cell, Mean | Name):
            return self.escape(str(cell))
        own = cell.own_text() if isinstance(cell, Mean) else str(cell)
        text = {1: self.best, 2: self.second}.get(cell.rank, "%s") % self.escape(own)
        if cell.footnotes:
            text += self.footnotes % cell.footnotes
        if isinstance(cell, Mean) and cell.published:  # Only our own figure is ranked.
            text += f" {self.escape(f'({cell.published})')}"
        return text


def spans_of(table: Table) -> list[tuple[str, int]]:
    """Return each title above the header, with the number of columns that it spans."""
    return [(title, len(list(same))) for title, same in itertools.groupby(table.spans)]
