"""The table of runs, pivoted: rows in blocks down the side, and benchmarks across the top."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..sweep.report_options import ReportOptions
from .columns import SIZES, Column, column_of
from .groups import Group
from .statistics import partition


@dataclass(frozen=True, eq=False)
class Entry:
    """A group at its place. Entries are compared if they share a block and a benchmark."""

    group: Group
    block: str
    name: str
    benchmark: str
    #: The block without its learner, if differences can be pooled over learners.
    pool: str | None = None
    stressed: bool = False
    colour: str | None = None


@dataclass(frozen=True)
class Pivot:
    """What every table and figure of a report is a view of."""

    entries: list[Entry]
    options: ReportOptions
    #: The headers above the blocks and above the rows' names.
    headers: tuple[str, str]
    #: How each of those two begins if it only repeats its header, as in "ρ=".
    prefixes: tuple[str, str] = ("", "")
    #: The keys in which rows are meant to differ.
    compared: Collection[str] = ()
    baselines: Mapping[Entry, Entry] = field(default_factory=dict)
    #: For each entry in the row of `options.contrast`, the one that is subtracted from it.
    contrasts: Mapping[Entry, Entry] = field(default_factory=dict)
    #: A number for each name, so that a row has one colour in all figures.
    numbers: Mapping[str, int] = field(default_factory=dict)
    #: Whether it shows validation scores in place of test scores.
    tuning: bool = False
    #: Whether `only` has left some of a sweep's rows out.
    sliced: bool = False

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def groups(self) -> list[Group]:
        return [entry.group for entry in self]

    def where(self, condition: Callable[[Entry], object]) -> "Pivot":
        return replace(self, entries=[entry for entry in self if condition(entry)])

    def split(self, key: Callable[[Entry], str]) -> dict[str, "Pivot"]:
        return {name: replace(self, entries=part) for name, part in partition(self, key).items()}

    def finished(self) -> "Pivot":
        return self.where(lambda entry: entry.group.finished)

    def by_benchmark(self) -> dict[str, "Pivot"]:
        """Split the entries that have results."""
        return self.finished().split(lambda entry: entry.benchmark)

    def by_block(self) -> dict[str, "Pivot"]:
        return self.split(lambda entry: entry.block)

    def lines(self) -> list[list[Entry]]:
        """Return the entries of each row, across the benchmarks."""
        return list(partition(self, lambda entry: (entry.block, entry.name)).values())

    def compared_with(self, entry: Entry) -> list[Entry]:
        """Return the entries of this one's block and benchmark, itself included."""
        return self._comparisons[entry.block, entry.benchmark]

    @cached_property
    def _comparisons(self) -> dict[tuple[str, str], list[Entry]]:
        return partition(self, lambda entry: (entry.block, entry.benchmark))

    def shown(self, key: str) -> str:
        """Return the key of the results that stands for an accuracy."""
        return f"val_{key}" if self.tuning and key not in SIZES else key

    def column(self, key: str) -> Column:
        return column_of(self.shown(key))
