"""The curves of a report. Bands are one standard error."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ...analysis.figures import draw_band, gap_figure
from ...utils.plotting import PAGE
from ..training.observers.accuracy import read_curves
from . import drawing
from .columns import FLATNESS
from .drawing import Drawing, full_name, style, wrapped
from .groups import Group, machines, partition

Curve = Callable[[dict[str, Any]], tuple[list[float], list[float]]]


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


def curve_drawings(groups: list[Group]) -> Iterator[Drawing]:
    for column, members in drawing.by_column(groups).items():
        tuning, key = members[0].tuning, members[0].shown("top1")
        what = "validation accuracy" if tuning else "accuracy"
        up = "Validation accuracy (%)" if tuning else "Top-1 accuracy (%)"
        seen = [results["classes_seen"] for g in members for results in g.finished.values()]
        curves: list[tuple[str, Curve, str, str]] = []
        if any(len(set(classes)) > 1 for classes in seen):
            by_classes = partial(_by_classes, key)
            curves += [(f"{what} against classes", by_classes, "Number of classes", up)]
        elif any(classes[1:] for classes in seen):
            curves += [(f"{what} against task", partial(_by_task, key), "Task", up)]
        time = "Training time (s)" + ", on mixed hardware" * (len(machines(members)) > 1)
        curves += [(f"{what} against training time", partial(_by_time, key), time, up)]
        curves += [] if tuning else [("accuracy during training", _by_step, "Step", up)]
        curves += [(f"{t} during training", partial(_tracked, t), "Step", t) for t in FLATNESS]
        for caption, curve, across, title in curves:
            if drawn := [g for g in members if all(curve(r)[0] for r in g.finished.values())]:
                yield Drawing(f"{column}: {caption}", partial(_curves, drawn, curve, across, title))
        watched = [g for g in members if all(path.exists() for path in _curve_files(g))]
        if watched and not tuning:
            yield Drawing(f"{column}: stability gap", partial(_gaps, watched))


def _curve_files(group: Group) -> list[Path]:
    return [run.path / "curves.csv" for run in group.runs if run.results]


def _gaps(groups: list[Group]) -> Any:
    curves = {full_name(g, groups): [*map(read_curves, _curve_files(g))] for g in groups}
    figure = gap_figure(curves)
    figure.set_size_inches(PAGE, figure.get_figheight() * 0.55)
    return figure


def _curves(groups: list[Group], curve: Curve, across: str, up: str) -> Any:
    blocks, names = drawing.by_block(groups), [*dict.fromkeys(g.place.name for g in groups)]
    apart = drawing.stand_apart(groups)
    figure, panels = drawing.grid(len(blocks) if apart else 1)
    for number, (block, members) in enumerate(blocks.items()):
        panel = panels[number if apart else 0]
        for group in members:
            xs, ys = zip(*map(curve, group.finished.values()), strict=True)
            common = min(map(len, xs))
            look = style(row := names.index(group.place.name))
            if len(blocks) > 1 and not apart:
                shared = len(names) > 1 and len(blocks) <= 4
                look = style(row, number) if shared else style(groups.index(group))
            look |= {} if common <= 20 else {"marker": ""}
            label = full_name(group, members if apart else groups)
            x = np.mean([x[:common] for x in xs], 0)
            draw_band(panel, x, [y[:common] for y in ys], "", **look)
            panel.lines[-1].set_label(wrapped(group.place.name if apart else label))
        if across in ("Number of classes", "Task"):
            ticks = sorted({x for line in panel.lines for x in line.get_xdata()})
            panel.set_xticks(ticks[:: -(-len(ticks) // (6 if apart else 10))])
        panel.set(xlabel=across, ylabel=up)
        drawing.set_title(panel, *((block, members) if apart else (drawing.heading(groups), [])))
    drawing.add_legend(figure)
    return figure
