"""How the runs of the FLAD paper's Table 1 stand as a whole."""

from collections.abc import Hashable
from statistics import fmean

from ...analysis.metrics import Spread
from ..config.labels import listed_place, memory_budget, proper
from ..published.figures import TABLE_1, bundled
from ..report import statistics
from ..report.cells import Table
from ..report.columns import FIGURES
from ..report.statistics import partition
from .verdicts import Comparison


def table1_tables(comparisons: list[Comparison]) -> list[Table]:
    alike = (each for each in comparisons if each.finished and not each.match.departures)
    cells = [each for each in alike if each.published.source == TABLE_1 and not each.group.log]
    return [_cells(cells), _gains(cells)] if cells else []


def _cells(cells: list[Comparison]) -> Table:
    def within(deviations: int, *figures: str) -> str:
        near = sum(
            all(abs(cell.gap(f) or 0) <= deviations * cell.published.spread(f) for f in figures)
            for cell in cells
        )
        return f"{near} of {len(cells)}"

    rows = [
        [title, within(count, "aaa"), within(count, "acc"), within(count, *FIGURES)]
        for count, title in ((1, "one deviation"), (2, "two deviations"))
    ]
    covered = len({cell.published for cell in cells})
    note = f"These runs cover {covered} of its {sum(r.source == TABLE_1 for r in bundled())} cells."
    if covered < len(cells):
        note += " A cell counts once for each memory, or other setting that the paper leaves open."
    return Table("Table 1: cells near the paper's", ["Within", "AAA", "Acc", "Both"], rows, note)


def _gains(cells: list[Comparison]) -> Table:
    def place(cell: Comparison) -> Hashable:
        row, group = cell.published, cell.group
        return row.method, row.dataset, row.tasks, memory_budget(group.config), group.data

    plain = partition((cell for cell in cells if cell.group.rule == "sgd"), place)
    pairs = [
        (cell, base)
        for cell in cells
        for base in plain.get(place(cell), [])
        if cell.group.rule != "sgd" and cell.match.reading == base.match.reading
    ]
    pairs.sort(key=lambda pair: listed_place("optimizer", pair[0].group.rule))
    rows = []
    for rule, own in partition(pairs, lambda pair: pair[0].group.rule).items():
        for figure, title in FIGURES.items():
            gains = [statistics.differences(a.by_seed(figure), b.by_seed(figure)) for a, b in own]
            theirs = fmean(
                getattr(a.published, figure) - getattr(b.published, figure) for a, b in own
            )
            if ours := statistics.pooled(gains):
                figures = statistics.describe_gap(ours), f"{theirs:+.2f}", _agreement(ours, theirs)
                rows.append([proper("optimizer", rule), title, str(len(own)), *figures])
    note = (
        "Both gains are means over the cells that were run under the optimizer and under SGD. "
        "Ours is taken seed by seed, with its 95% interval."
    )
    header = ["Optimizer", "Figure", "Cells", "Our gain", "The paper's", "Verdict"]
    return Table("Table 1: gains over SGD", header, rows, note, names=2)


def _agreement(ours: Spread, theirs: float) -> str:
    if (interval := ours.interval()) is None:
        return f"{'the same' if ours.mean * theirs > 0 else 'another'} sign, from one seed"
    if not interval[0] <= theirs <= interval[1]:
        return f"disagrees: ours is {'larger' if ours.mean > theirs else 'smaller'}"
    return "agrees" if statistics.is_resolved(ours) else "fits the paper's gain, and also none"
