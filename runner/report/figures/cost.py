"""The figures of accuracy against cost."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from ....analysis.metrics import SPREAD_WORDS, Spread
from ....utils.errors import sentences
from ....utils.plotting import PAGE, new_figure
from ..columns import CLOCKS, COLUMNS, on
from ..groups import Figure, machines
from ..pivot import Entry, Pivot
from . import drawing
from .drawing import Drawing, full_name, marks_note, row_style, wrapped
from .labels import label_points

#: The most labelled points that fit a column, and a page. More get a legend.
_COLUMN_LABELS, _PAGE_LABELS = 12, 36


class Cost(NamedTuple):
    title: str
    read: Figure
    unit: str = ""

    def of(self, entry: Entry) -> float:
        """Return the mean, or 0. A method without gradient steps has no place on these axes."""
        return spread.mean if (spread := entry.group.spread(self.read)) else 0

    def label(self, baseline: Entry | None = None) -> str:
        scale = f"× {baseline.name}" if baseline else self.unit
        return wrapped(f"{self.title} ({scale})" if scale else self.title)


PASSES = Cost("Gradient passes", "passes")


def cost_drawings(whole: Pivot) -> Iterator[Drawing]:
    """Accuracy against counted passes, and against time on each kind of hardware."""
    for benchmark, pivot in whole.by_benchmark().items():
        start = f"{benchmark}: {'validation ' if pivot.tuning else ''}accuracy against cost in"
        # One learner's blocks, such as lengths of training, are points of one curve.
        joined = drawing.stand_apart(pivot) and len({g.learner for g in pivot.groups}) == 1
        draw = partial(_joined_figure if joined else cost_figure, pivot)
        several = any(len(group.finished) > 1 for group in pivot.groups)
        bars = f"Bars are ± {SPREAD_WORDS[pivot.options.spread]}." if several else ""
        note = sentences(bars, marks_note(pivot))
        if len({*map(PASSES.of, pivot)} - {0}) > 1:
            yield Drawing(f"{start} passes", partial(draw, PASSES), note)
        for machine in machines(pivot.groups):
            timed = [[g.by_seed(on(machine, key)).keys() for g in pivot.groups] for key in CLOCKS]
            clock = CLOCKS[timed[0] == timed[1]]
            time = Cost(COLUMNS[clock].title, on(machine, clock), "s")
            if len(pivot.where(time.of)) > 1:
                yield Drawing(f"{start} time on {machine}", partial(draw, time), note)


def _score(pivot: Pivot, entry: Entry, cost: Cost, figure: str) -> Spread:
    """Return the accuracy of those runs that have a cost."""
    scores = entry.group.by_seed(pivot.shown(figure))
    return Spread.of([scores[seed] for seed in entry.group.by_seed(cost.read)])


def cost_figure(whole: Pivot, cost: Cost, figure: str = "acc") -> Any:
    """One point for each entry."""
    pivot = whole.where(cost.of)
    apart = drawing.stand_apart(pivot)
    labelled = not apart and len(pivot) <= _PAGE_LABELS
    parts = pivot.by_block() if apart else {drawing.heading(pivot): pivot}
    drawn, panels = new_figure(len(parts), 2.3 if apart else min(4.4, 2.1 + 0.1 * len(pivot)))
    if len(pivot) > _COLUMN_LABELS:
        drawn.set_figwidth(PAGE)
    drawing.set_figure_title(drawn, drawing.heading(pivot), apart and pivot.options.titles)
    for panel, (title, part) in zip(panels, parts.items(), strict=True):
        base, points = _common_baseline(part), []
        for entry in part:
            score = _score(pivot, entry, cost, figure)
            points.append((cost.of(entry) / (cost.of(base) if base else 1), score.mean))
            look = row_style(pivot, entry) | {"ls": "", "elinewidth": 0.6}
            label = "" if labelled else wrapped(full_name(entry, part))
            panel.errorbar(*points[-1], score.width(pivot.options.spread), label=label, **look)
            if entry is base:
                panel.axhline(score.mean, color="0.5", lw=0.6, ls="--", zorder=0)
        panel.set(xlabel=cost.label(base), ylabel=f"{pivot.column(figure).title} (%)")
        drawing.set_title(panel, title, apart or pivot.options.titles)
        _cost_axis(panel, [x for x, _ in points])
        if labelled:
            panel.margins(0.12, 0.08)
            label_points(panel, points, [wrapped(full_name(entry, part), 22) for entry in part])
    drawing.share_range(panels)
    drawing.add_legend(drawn)
    return drawn


def _common_baseline(pivot: Pivot) -> Entry | None:
    baselines = {pivot.baselines[entry] for entry in pivot if entry in pivot.baselines}
    alone = len(baselines) == 1 and len(pivot.by_block()) == 1
    return baselines.pop() if alone and baselines <= {*pivot} else None


def _joined_figure(whole: Pivot, cost: Cost, figure: str = "acc") -> Any:
    """One line for each row, through its blocks."""
    pivot = whole.where(cost.of)
    drawn, (panel,) = new_figure(1, 2.8)
    for name, part in pivot.split(lambda entry: entry.name).items():
        line = sorted(part, key=cost.of)
        scores = [_score(pivot, entry, cost, figure) for entry in line]
        errors = [score.width(pivot.options.spread) or 0 for score in scores]
        look = row_style(pivot, line[0]) | {"label": wrapped(name)}
        panel.errorbar([*map(cost.of, line)], [score.mean for score in scores], errors, **look)
    panel.set(xlabel=cost.label(), ylabel=f"{pivot.column(figure).title} (%)")
    drawing.set_title(panel, drawing.heading(pivot), pivot.options.titles)
    _cost_axis(panel, [*map(cost.of, pivot)])
    drawing.add_legend(drawn)
    return drawn


def _cost_axis(panel: Any, costs: list[float]) -> None:
    from matplotlib.ticker import LogLocator, NullLocator

    if max(costs) > 4 * min(costs):
        panel.set_xscale("log")
        panel.xaxis.set_major_locator(
            LogLocator(subs=(1, 2, 5) if max(costs) < 30 * min(costs) else (1,))
        )
        panel.xaxis.set_minor_locator(NullLocator())
    else:
        panel.locator_params("x", nbins=5)
    panel.xaxis.set_major_formatter("{x:,.7g}")
