"""The tables of differences from a baseline: for each row, and pooled over the learners."""

from collections.abc import Sequence
from typing import NamedTuple

from ...analysis.metrics import Spread
from . import statistics
from .columns import FIGURES
from .formats import Table, Text
from .groups import Group
from .layout import figure_title, without_empty_columns
from .statistics import partition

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


def pools(groups: Sequence[Group]) -> list[Pool]:
    """Gather the rows that have a difference from their baseline under several learners."""
    pooled = ((g, g.place.baseline) for g in groups if g.place.pool is not None)
    pairs = [(group, other) for group, other in pooled if other and group.difference(other, "acc")]
    parts = partition(
        pairs, lambda p: (p[0].place.column, p[0].place.pool, p[0].place.name, p[1].place.name)
    )
    return [
        Pool(", ".join(filter(None, [rest, name])), baseline, some)
        for (_, rest, name, baseline), some in parts.items()
        if len(some) > 1
    ]


def unlike_text(group: Group, other: Group) -> str:
    """Name what else separates a row from the one that it is compared with."""
    found = list(group.unlike(other, group.place.compared).values())
    return "; ".join(found[:3]) + (f"; and {len(found) - 3} more" if found[3:] else "")


def difference_table(column: str, groups: list[Group]) -> Table:
    owners, rows = [], []
    for group in groups:
        for other in dict.fromkeys([group.place.baseline, group.place.minus]):
            if other and (paired := group.difference(other, group.shown("acc"))):
                row: dict[str, Text] = {"Minus": other.marked(other.place.name), "n": str(paired.n)}
                for figure in FIGURES:
                    gap = group.difference(other, group.shown(figure))
                    row[figure_title(group, figure)] = statistics.describe_gap(gap) if gap else ""
                owners.append(group)
                rows.append(row | {"Also differs in": unlike_text(group, other)})
    note = f"In points, paired by seed, with Student's 95% interval. {_NOTE}"
    return without_empty_columns(f"{column}: differences", rows, note, owners)


def pooled_table(column: str, groups: list[Group]) -> Table:
    rows = []
    for pool in pools(groups):
        first = pool.pairs[0][0]
        if not (paired := pool.gain(first.shown("acc"))):
            continue
        members = [group for pair in pool.pairs for group in pair]
        dead = sum(group.dead for group in members)
        marks = [f"{dead} dead"] if dead else []
        marks += dict.fromkeys(caveat for group in members for caveat in group.caveats)
        row: dict[str, Text] = {
            first.place.headings[1]: pool.name + (f" [{'; '.join(marks)}]" if marks else ""),
            "Minus": pool.baseline,
            "Learners": str(len(pool.pairs)),
            "n": str(paired.n),
        }
        for figure in FIGURES:
            gap = pool.gain(first.shown(figure))
            row[figure_title(first, figure)] = statistics.describe_gap(gap) if gap else ""
        unlike = (key for g, other in pool.pairs for key in g.unlike(other, g.place.compared))
        rows.append(row | {"Also differs in": ", ".join(dict.fromkeys(unlike))})
    note = (
        "In points. Runs of one seed share their data and class order, so the learners' "
        "differences are first averaged within each of the n seeds that all of them have. "
        f"Student's 95% interval is then over the seeds, and speaks of these learners only. {_NOTE}"
    )
    return without_empty_columns(f"{column}: differences pooled over learners", rows, note)
