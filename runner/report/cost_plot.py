"""The figures of accuracy against cost."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ...analysis.metrics import Spread
from ...utils.plotting import PAGE, new_figure
from . import drawing
from .columns import CLOCKS, COLUMNS, on
from .drawing import Drawing, by_block, full_name, row_style, wrapped
from .groups import Figure, Group, machines
from .layout import figure_title
from .statistics import partition

#: The most labelled points that fit a column, and a page. More get a legend.
_COLUMN_LABELS, _PAGE_LABELS = 12, 36


def cost_drawings(groups: list[Group], figure: str = "acc") -> Iterator[Drawing]:
    """Accuracy against counted passes, and against time on each kind of hardware."""
    for column, members in drawing.by_column(groups).items():
        if len(members) < 2:
            continue
        accuracy = "validation accuracy" if members[0].tuning else "accuracy"
        start = f"{column}: {accuracy} against"
        # One learner's blocks, such as lengths of training, are points of one curve.
        joined = drawing.stand_apart(members) and len({group.learner for group in members}) == 1
        draw = partial(_joined_figure if joined else cost_figure, members, figure=figure)
        # A method without gradient steps has no place on these axes.
        if len({s.mean for group in members if (s := group.spread("passes"))} - {0}) > 1:
            yield Drawing(f"{start} cost in passes", partial(draw, "Gradient passes", "passes"))
        for machine in machines(members):
            timed = [[g.by_seed(on(machine, key)).keys() for g in members] for key in CLOCKS]
            clock = CLOCKS[timed[0] == timed[1]]
            title, read = f"{COLUMNS[clock].title} time", on(machine, clock)
            if sum(s.mean > 0 for group in members if (s := group.spread(read))) > 1:
                yield Drawing(f"{start} cost in time on {machine}", partial(draw, title, read, "s"))


def cost_figure(
    groups: list[Group], title: str, read: Figure, unit: str = "", figure: str = "acc"
) -> Any:
    """One point for each group, from the runs for which `read` gives a cost."""
    costs = {group: spread.mean for group in groups if (spread := group.spread(read))}
    groups = [group for group, spent in costs.items() if spent > 0]
    blocks, options = by_block(groups), groups[0].place.options
    apart = drawing.stand_apart(groups)
    labelled = not apart and len(groups) <= _PAGE_LABELS
    parts = blocks if apart else {drawing.heading(groups): groups}
    drawn, panels = new_figure(len(parts), 2.3 if apart else min(4.4, 2.1 + 0.1 * len(groups)))
    if len(groups) > _COLUMN_LABELS:
        drawn.set_figwidth(PAGE)
    for panel, (block, members) in zip(panels, parts.items(), strict=True):
        baselines = {group.place.baseline for group in members if group.place.baseline}
        base = baselines.pop() if len(baselines) == 1 else None
        base = base if base in members and len(by_block(members)) == 1 else None
        points = []
        for group in members:
            score, seeds = group.by_seed(group.shown(figure)), group.by_seed(read)
            spread = Spread.of([score[seed] for seed in seeds])
            points.append((costs[group] / (costs[base] if base else 1), spread.mean))
            look = row_style(group) | {"ls": "", "elinewidth": 0.6}
            label = group.place.name if apart else "" if labelled else full_name(group, groups)
            panel.errorbar(*points[-1], spread.width(options.spread), label=wrapped(label), **look)
            if group is base:
                panel.axhline(spread.mean, color="0.5", lw=0.6, ls="--", zorder=0)
        scale = f" (× {base.place.name})" if base else f" ({unit})" if unit else ""
        panel.set(xlabel=wrapped(title + scale), ylabel=f"{figure_title(members[0], figure)} (%)")
        drawing.set_title(panel, block, members if apart else [], apart or options.titles)
        _cost_axis(panel, [x for x, _ in points])
        if labelled:
            panel.margins(0.12, 0.08)
            texts = [wrapped(full_name(group, groups), 22) for group in members]
            drawing.label_points(panel, points, texts)
    drawing.add_legend(drawn)
    return drawn


def _joined_figure(
    groups: list[Group], title: str, read: Figure, unit: str = "", figure: str = "acc"
) -> Any:
    """One line for each row, through its blocks."""
    costs = {g: spread.mean for g in groups if (spread := g.spread(read)) and spread.mean > 0}
    drawn, (panel,) = new_figure(1, 2.8)
    options = groups[0].place.options
    for name, line in partition(costs, lambda g: g.place.name).items():
        line.sort(key=costs.__getitem__)
        scores = [
            Spread.of([g.by_seed(g.shown(figure))[seed] for seed in g.by_seed(read)]) for g in line
        ]
        means, errors = [s.mean for s in scores], [s.width(options.spread) or 0 for s in scores]
        panel.errorbar(
            [costs[g] for g in line], means, errors, label=wrapped(name), **row_style(line[0])
        )
    across = f"{title} ({unit})" if unit else title
    panel.set(xlabel=across, ylabel=f"{figure_title(groups[0], figure)} (%)")
    drawing.set_title(panel, drawing.heading(groups), [*costs], options.titles)
    _cost_axis(panel, [*costs.values()])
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
