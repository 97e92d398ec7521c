"""The cells of a table. They hold numbers, and each format turns them into text."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...analysis.metrics import Spread, SpreadKind
from ..config.labels import axis_name
from . import statistics
from .columns import Column

NOTHING, TICK = "–", "✓"


@dataclass(frozen=True)
class Quoted:
    """A figure from a paper."""

    column: Column
    mean: float
    deviation: float | None = None
    #: The number of its source in the table's foot, if there are several.
    source: int | None = None

    def __str__(self) -> str:
        text = self.column.text(self.mean, self.deviation)
        return f"{text} [{self.source}]" if self.source else text


@dataclass(frozen=True)
class Mean:
    """The mean of one column over a group's runs."""

    column: Column
    #: None if no run has the figure.
    spread: Spread | None
    #: What follows the ±, if anything does.
    kind: SpreadKind | None = None
    shows_count: bool = False
    marks: Sequence[str] = ()
    #: 1 for the best of the rows that are compared, and 2 for the second best.
    rank: int = 0
    #: The mean divided by the baseline's.
    ratio: float | None = None
    published: Quoted | None = None
    #: In print, the letters that stand for its marks in the table's foot.
    footnotes: str = ""

    def own_text(self) -> str:
        if self.spread is None:
            return "; ".join(self.marks) or NOTHING
        width = self.spread.width(self.kind) if self.kind else None
        text = self.column.text(self.spread.mean, width)
        if self.shows_count:
            text += f" (n={self.spread.n})"
        if self.ratio is not None:
            text += f" ({self.ratio:.2f}×)"
        return marked(text, self.marks)

    def __str__(self) -> str:
        return self.own_text() + (f" ({self.published})" if self.published else "")


@dataclass(frozen=True)
class Difference:
    """One row minus another, paired by seed."""

    spread: Spread
    #: Whether a dagger stands for the words "not resolved".
    brief: bool = False

    def __str__(self) -> str:
        if not self.brief:
            return statistics.describe_gap(self.spread)
        dagger = "" if statistics.is_resolved(self.spread) else " †"
        return statistics.gap_with_interval(self.spread) + dagger


@dataclass(frozen=True)
class Name:
    """The name of a row or a block."""

    text: str
    marks: Sequence[str] = ()
    rank: int = 0
    #: The start of the text that only repeats its column's header, as in "ρ=".
    prefix: str = ""
    footnotes: str = ""

    def __str__(self) -> str:
        return marked(self.text, self.marks)


@dataclass(frozen=True)
class OtherKeys:
    """The keys in which two rows differ unasked, each with its two values."""

    values: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    most: int | None = None

    def __bool__(self) -> bool:
        return bool(self.values)

    def __str__(self) -> str:
        texts = [f"{axis_name(key)} {a} against {b}" for key, (a, b) in self.values.items()]
        if self.most and len(texts) > self.most:
            texts = [*texts[: self.most], f"and {len(texts) - self.most} more"]
        return "; ".join(texts)


Cell = str | Name | Mean | Difference | Quoted | OtherKeys


def marked(text: str, marks: Sequence[str]) -> str:
    return f"{text} [{'; '.join(marks)}]" if marks else text


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    #: For each column, a title that it shares with its neighbours, or none.
    spans: Sequence[str] = ()
    #: How many columns at the left name the row. If two, the first names a block of rows.
    names: int = 1
    #: A line below the last row, in LaTeX.
    footer: str = ""
    #: The rows that have a line above them.
    rules: Collection[int] = ()
    #: The headers of the columns that move to the foot in print, if all rows agree in them.
    foldable: Collection[str] = ()

    def opens_block(self, row: int) -> bool:
        return self.names == 2 and row > 0 and self.rows[row][0] != self.rows[row - 1][0]

    def without_columns(self, unwanted: Collection[int]) -> "Table":
        kept = [column for column in range(len(self.header)) if column not in unwanted]
        return self._replace(
            header=[self.header[column] for column in kept],
            rows=[[row[column] for column in kept] for row in self.rows],
            spans=[self.spans[column] for column in kept] if self.spans else (),
            names=sum(column < self.names for column in kept),
        )
