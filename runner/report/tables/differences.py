"""The tables of differences from a baseline: for each row, and pooled over the learners."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ....analysis.metrics import Spread
from .. import statistics
from ..cells import Difference, Name, OtherKeys, Table
from ..columns import FIGURES
from ..groups import Group
from ..pivot import Pivot
from ..statistics import partition
from .parts import Row, entry_table, plain_table

_NOTE = (
    "A difference whose interval holds zero is not resolved. The number of seeds beside it would "
    "resolve it if its mean and deviation stayed as they are, and is only a rough guide. The "
    "intervals are not corrected for the number of comparisons."
)


class Pool(NamedTuple):
    """One row and its baseline, under each of several learners."""

    name: str
    baseline: str
    pairs: list[tuple[Group, Group]]

    def gain(self, figure: str) -> Spread | None:
        return statistics.pooled(
            [statistics.differences(g.by_seed(figure), b.by_seed(figure)) for g, b in self.pairs]
        )


def _pools(pivot: Pivot) -> list[Pool]:
    """Gather the rows that have a difference from their baseline under several learners."""
    pairs = [
        (entry, other)
        for entry in pivot
        if entry.pool is not None
        and (other := pivot.baselines.get(entry))
        and entry.group.difference(other.group, "acc")
    ]
    parts = partition(pairs, lambda pair: (pair[0].pool, pair[0].name, pair[1].name))
    return [
        Pool(", ".join(filter(None, [rest, name])), baseline, [(a.group, b.group) for a, b in some])
        for (rest, name, baseline), some in parts.items()
        if len(some) > 1
    ]


def _difference_cells(pivot: Pivot, gap: Callable[[str], Spread | None]) -> Row:
    gaps = {pivot.column(key).header: gap(pivot.shown(key)) for key in FIGURES}
    return {header: Difference(spread) for header, spread in gaps.items() if spread}


def difference_table(benchmark: str, pivot: Pivot) -> Table:
    rows = []
    for entry in pivot:
        for other in dict.fromkeys([pivot.baselines.get(entry), pivot.contrasts.get(entry)]):
            if other and (paired := entry.group.difference(other.group, pivot.shown("acc"))):
                row: Row = {
                    "Minus": Name(other.name, tuple(other.group.marks)),
                    "Seeds": str(paired.n),
                }
                row |= _difference_cells(pivot, partial(entry.group.difference, other.group))
                row["Also differs in"] = OtherKeys(
                    entry.group.unlike(other.group, pivot.compared), 3
                )
                rows.append((entry, row))
    note = f"In points, paired by seed, with Student's 95% interval. {_NOTE}"
    return entry_table(f"{benchmark}: differences", pivot, rows, note)


def pooled_table(benchmark: str, pivot: Pivot) -> Table:
    rows = []
    for pool in _pools(pivot):
        if not (paired := pool.gain(pivot.shown("acc"))):
            continue
        members = [group for pair in pool.pairs for group in pair]
        dead = sum(group.dead for group in members)
        marks = [f"{dead} dead"] if dead else []
        marks += dict.fromkeys(caveat for group in members for caveat in group.caveats)
        row: Row = {
            pivot.headers[1]: Name(pool.name, marks),
            "Minus": pool.baseline,
            "Learners": str(len(pool.pairs)),
            "Seeds": str(paired.n),
        }
        row |= _difference_cells(pivot, pool.gain)
        other_keys = dict.fromkeys(
            key for a, b in pool.pairs for key in a.unlike(b, pivot.compared)
        )
        rows.append(row | {"Also differs in": ", ".join(other_keys)})
    note = (
        "In points. Runs of one seed share their data and class order, so the learners' "
        "differences are first averaged within each of the seeds that all of them have. "
        f"Student's 95% interval is then over the seeds, and speaks of these learners only. {_NOTE}"
    )
    return plain_table(f"{benchmark}: differences pooled over learners", rows, note)
