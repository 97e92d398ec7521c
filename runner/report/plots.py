"""The figures of a report. Bands and bars are one standard error."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...analysis.figures import draw_band, gap_figure
from ...analysis.metrics import Spread
from ...utils.plotting import PAGE, literal, paper_style
from ..config.labels import as_text, axis_name
from ..training.observers.accuracy import read_curves
from . import cost
from .drawing import add_legend, grid, label_points, style, wrapped
from .facets import Facets
from .flatness import FLATNESS
from .groups import Group, group_runs, partition
from .layout import FIGURES, figure_title
from .sources import Study, studies_in

Curve = Callable[[dict[str, Any]], tuple[list[float], list[float]]]
#: More lines than this, from several blocks, get a panel for each block.
_MOST_LINES = 8
#: More labelled points than this need the width of a page.
_MOST_LABELS = 12


class Drawing(NamedTuple):
    """A figure that is not drawn until `draw` is called."""

    caption: str
    make: Callable[[], Any]

    def draw(self) -> Any:
        with paper_style():
            return self.make()


def figures(groups: list[Group], folder: Path) -> Iterator[tuple[str, Any]]:
    """Yield each caption and figure."""
    studies = studies_in([folder], [run for group in groups for run in group.runs])
    for drawing in [*axis_drawings(studies), *curve_drawings(groups), *cost_drawings(groups)]:
        yield drawing.caption, drawing.draw()


def _by_classes(key: str, results: dict[str, Any]) -> tuple[list[float], list[float]]:
    return results["classes_seen"], results[key]


def _by_task(key: str, results: dict[str, Any]) -> tuple[list[float], list[float]]:
    return list(range(len(results[key]))), results[key]


def _by_time(key: str, results: dict[str, Any]) -> tuple[list[float], list[float]]:
    tasks = partition(results["phases"], lambda phase: phase["task"]).values()
    return list(accumulate(sum(p["seconds"] for p in phases) for phases in tasks)), results[key]


def _by_step(results: dict[str, Any]) -> tuple[list[float], list[float]]:
    points = results.get("epoch_accuracy", [])
    return [point["step"] for point in points], [point["top1"] for point in points]


def _tracked(title: str, results: dict[str, Any]) -> tuple[list[float], list[float]]:
    points = [(p["step"], FLATNESS[title](p)) for p in results.get("flatness", [])]
    return [s for s, v in points if v is not None], [v for _, v in points if v is not None]


def _columns(groups: list[Group]) -> dict[str, list[Group]]:
    return partition((group for group in groups if group.finished), lambda g: g.place.column)


def curve_drawings(groups: list[Group]) -> Iterator[Drawing]:
    for column, members in _columns(groups).items():
        tuning, key = members[0].tuning, members[0].shown("top1")
        what = "validation accuracy" if tuning else "accuracy"
        up = "Validation accuracy (%)" if tuning else "Top-1 accuracy (%)"
        seen = [results["classes_seen"] for g in members for results in g.finished.values()]
        curves: list[tuple[str, Curve, str, str]] = []
        if any(len(set(classes)) > 1 for classes in seen):
            curves += [
                (f"{what} against classes", partial(_by_classes, key), "Number of classes", up)
            ]
        elif any(classes[1:] for classes in seen):
            curves += [(f"{what} against task", partial(_by_task, key), "Task", up)]
        time = "Training time (s)" + ", on mixed hardware" * (len(cost.machines(members)) > 1)
        curves += [(f"{what} against training time", partial(_by_time, key), time, up)]
        curves += [] if tuning else [("accuracy during training", _by_step, "Step", up)]
        curves += [(f"{t} during training", partial(_tracked, t), "Step", t) for t in FLATNESS]
        for caption, curve, across, title in curves:
            if drawn := [g for g in members if all(curve(r)[0] for r in g.finished.values())]:
                yield Drawing(f"{column}: {caption}", partial(_curves, drawn, curve, across, title))
        watched = [
            group
            for group in members
            if all((run.path / "curves.csv").exists() for run in group.runs if run.results)
        ]
        if watched and not tuning:
            yield Drawing(f"{column}: stability gap", partial(_gaps, watched))


def _full_name(group: Group, groups: list[Group]) -> str:
    several = len({other.place.block for other in groups}) > 1
    return group.marked(", ".join(filter(None, [group.place.block * several, group.place.name])))


def _gaps(groups: list[Group]) -> Any:
    figure = gap_figure(
        {
            _full_name(g, groups): [read_curves(r.path / "curves.csv") for r in g.runs if r.results]
            for g in groups
        }
    )
    figure.set_size_inches(PAGE, figure.get_figheight() * 0.55)
    return figure


def _blocks(groups: list[Group]) -> dict[str, list[Group]]:
    return partition(groups, lambda group: group.place.block)


def _curves(groups: list[Group], curve: Curve, across: str, up: str) -> Any:
    blocks, names = _blocks(groups), list(dict.fromkeys(group.place.name for group in groups))
    apart = len(blocks) > 1 and len(names) > 1 and len(groups) > _MOST_LINES
    figure, panels = grid(len(blocks) if apart else 1)
    for number, (block, members) in enumerate(blocks.items()):
        panel = panels[number if apart else 0]
        for group in members:
            xs, ys = zip(*map(curve, group.finished.values()), strict=True)
            common = min(map(len, xs))
            look = style(names.index(group.place.name))
            if len(blocks) > 1 and not apart:
                shared = len(names) > 1 and len(blocks) <= 4
                look = (
                    style(names.index(group.place.name), number)
                    if shared
                    else style(groups.index(group))
                )
            look |= {} if common <= 20 else {"marker": ""}
            label = _full_name(group, members if apart else groups)
            x = np.mean([x[:common] for x in xs], 0)
            draw_band(panel, x, [y[:common] for y in ys], "", **look)
            panel.lines[-1].set_label(wrapped(group.place.name if apart else label))
        if across in ("Number of classes", "Task"):
            ticks = sorted({x for line in panel.lines for x in line.get_xdata()})
            panel.set_xticks(ticks[:: -(-len(ticks) // (6 if apart else 10))])
        panel.set(xlabel=across, ylabel=up)
        _set_title(panel, block * (apart or len(blocks) == 1), members if apart else [])
    add_legend(figure)
    return figure


def _set_title(panel: Any, block: str, members: list[Group]) -> None:
    """Where panels share a legend, each also says which of its own rows are dead or stale."""
    panel.set_title(wrapped(block, 30 if members else 44))
    marks = "\n".join(wrapped(g.marked(g.place.name)) for g in members if g.marks)
    panel.text(0.02, 0.02, marks, transform=panel.transAxes, fontsize=5.5, in_layout=False)


def cost_drawings(groups: list[Group], figure: str = "acc") -> Iterator[Drawing]:
    """Accuracy against counted passes, and against time on each kind of hardware."""
    for column, members in _columns(groups).items():
        if len(members) < 2:
            continue
        start = f"{column}: {'validation ' * members[0].tuning}accuracy against"
        draw = partial(cost_figure, members, figure=figure)
        yield Drawing(f"{start} cost in passes", partial(draw, "Gradient passes", cost.passes))
        for machine in cost.machines(members):
            title, read = cost.clock(members, machine)
            if sum(bool(group.spread(read)) for group in members) > 1:
                yield Drawing(f"{start} cost in time on {machine}", partial(draw, title, read, "s"))


def cost_figure(
    groups: list[Group],
    title: str,
    read: Callable[[dict[str, Any]], float | None],
    unit: str = "",
    figure: str = "acc",
) -> Any:
    """One point for each group, from the runs for which `read` gives a cost."""
    costs = {group: spread.mean for group in groups if (spread := group.spread(read))}
    groups = [group for group, spent in costs.items() if spent > 0]
    blocks, names = _blocks(groups), list(dict.fromkeys(group.place.name for group in groups))
    apart = len(blocks) > 1 and len(names) > 1 and len(groups) > _MOST_LINES
    parts = blocks if apart else {next(iter(blocks), "") * (len(blocks) == 1): groups}
    drawn, panels = grid(len(parts), 2.3 if apart else min(4.4, 2.1 + 0.1 * len(groups)))
    if len(groups) > _MOST_LABELS:
        drawn.set_figwidth(PAGE)
    for panel, (block, members) in zip(panels, parts.items(), strict=True):
        baselines = {group.place.baseline for group in members if group.place.baseline}
        base = baselines.pop() if len(baselines) == 1 else None
        base = base if base in members and len(_blocks(members)) == 1 else None
        points = []
        for group in members:
            score, seeds = group.by_seed(group.shown(figure)), group.by_seed(read)
            spread = Spread.of([score[seed] for seed in seeds])
            points.append((costs[group] / (costs[base] if base else 1), spread.mean))
            look = style(names.index(group.place.name)) | {"ls": "", "elinewidth": 0.6}
            label = wrapped(group.place.name) if apart else None
            panel.errorbar(*points[-1], spread.standard_error, label=label, **look)
            if group is base:
                panel.axhline(spread.mean, color="0.5", lw=0.6, ls="--", zorder=0)
        scale = f" (× {base.place.name})" if base else f" ({unit})" if unit else ""
        panel.set(xlabel=wrapped(title + scale), ylabel=f"{figure_title(members[0], figure)} (%)")
        _set_title(panel, block, members if apart else [])
        _cost_axis(panel, [x for x, _ in points])
        if not apart:
            panel.margins(0.12, 0.08)
            label_points(panel, points, [wrapped(_full_name(g, groups), 22) for g in members])
    add_legend(drawn)
    return drawn


def _cost_axis(panel: Any, costs: list[float]) -> None:
    from matplotlib.ticker import LogLocator, NullLocator

    if max(costs) > 4 * min(costs):
        panel.set_xscale("log")
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.xaxis.set_minor_locator(NullLocator())
    else:
        panel.locator_params("x", nbins=5)
    panel.xaxis.set_major_formatter("{x:,.7g}")


def axis_drawings(studies: list[Study]) -> Iterator[Drawing]:
    """Accuracy along the axis of each sweep's `plot`, or else of its `select`."""
    for study in studies:
        if not (study.plot or study.select) or not any(run.results for run in study.runs):
            continue
        x = study.plot.x if study.plot else study.select.over[-1] if study.select else ""
        if all(x in run.labels for run in study.runs):
            what = "Validation accuracy" if study.select else "Accuracy"
            start = f"{study.name}: " * (len(studies) > 1)
            yield Drawing(f"{start}{what} against {axis_name(x)}", partial(_along_axis, study, x))


def _along_axis(study: Study, x: str) -> Any:
    groups = sorted(group_runs(study.runs), key=lambda group: group.position)
    facets, split = Facets(groups, study.contexts), study.plot and study.plot.panels
    others = [
        a
        for a in facets.kinds
        if a not in (x, split) and len({facets.title(g, [a], False) for g in groups}) > 1
    ]

    def tick(group: Group) -> str:
        text = facets.title(group, [x]) or as_text(group.runs[0].labels[x])
        return text.removeprefix(f"{axis_name(x)}=")

    places = list(dict.fromkeys(map(tick, groups)))
    numeric = all(type(group.runs[0].labels[x]) in (int, float) for group in groups)
    finished = [group for group in groups if group.finished]
    parts = partition(finished, lambda group: facets.title(group, [split] if split else []))
    names = list(dict.fromkeys(facets.title(group, others) for group in finished))
    columns = min(3, len(parts))
    figure, panels = grid(2 * columns * -(-len(parts) // columns), 2.0, columns)
    for number, (title, members) in enumerate(parts.items()):
        first = number // columns * 2 * columns + number % columns
        for panel, key in zip(panels[first::columns], FIGURES, strict=False):
            for name, line in partition(members, lambda g: facets.title(g, others)).items():
                shift = min(0.08, 0.6 / len(names)) * (names.index(name) - (len(names) - 1) / 2)
                look = style(names.index(name)) | ({} if numeric else {"ls": ""})
                spots = {places.index(tick(group)) + shift: group for group in line}
                _draw_spots(panel, spots, f"val_{key}" if study.select else key, name, look)
            slanted = max(map(len, places)) * len(places) > (44 if columns < 3 else 28)
            turn = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
            panel.set_xticks(range(len(places)), [wrapped(place, 16) for place in places], **turn)
            up = f"{'Val ' * bool(study.select)}{FIGURES[key]} (%)"
            across = facets.heading([x]) if x == "model_name" else axis_name(x)
            panel.set(xlim=(-0.5, len(places) - 0.5), xlabel=literal(across), ylabel=up)
        panels[first].set_title(
            wrapped(title or facets.title(members[0], facets.kinds.keys() - {x, *others}), 30)
        )
    for panel in panels:
        panel.set_visible(panel.has_data())
    add_legend(figure)
    return figure


def _draw_spots(panel: Any, spots: dict[float, Group], key: str, name: str, look: Any) -> None:
    points = [(x, spread) for x in sorted(spots) if (spread := spots[x].spread(key))]
    means, errors = [s.mean for _, s in points], [s.standard_error or 0 for _, s in points]
    panel.errorbar([x for x, _ in points], means, errors, capsize=2, label=wrapped(name), **look)
    for x, spread in points:
        if marks := spots[x].marks:
            place = {"xytext": (3, 3), "textcoords": "offset points", "color": look["color"]}
            panel.annotate("; ".join(marks), (x, spread.mean), fontsize=6, **place)
