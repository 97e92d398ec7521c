"""The curves of a report."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...analysis.figures import draw_band, gap_figure
from ...utils.plotting import literal, new_figure
from ..training.observers.accuracy import read_curves
from . import drawing
from .columns import FLATNESS
from .drawing import Drawing, full_name, row_style, wrapped
from .groups import Group, machines
from .statistics import partition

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


def _by_images(results: dict[str, Any]) -> tuple[list[float], list[float]]:
    points = results.get("anytime_accuracy", [])
    return [point["images"] for point in points], [point["top1"] for point in points]


def _tracked(title: str, results: dict[str, Any]) -> tuple[list[float], list[float]]:
    points = [(p["step"], FLATNESS[title](p)) for p in results.get("flatness", [])]
    return [s for s, v in points if v is not None], [v for _, v in points if v is not None]


class _Panel(NamedTuple):
    title: str
    groups: list[Group]
    curve: Curve
    across: str
    up: str
    #: What the x axis counts, if it has a point for each task.
    unit: str = ""


def _main_panel(groups: list[Group]) -> _Panel | None:
    """Accuracy after each task, against the number of classes where that grows."""
    first, options = groups[0], groups[0].place.options
    seen = [results["classes_seen"] for g in groups for results in g.finished.values()]
    if not any(classes[1:] for classes in seen):
        return None
    grows = all(len(set(classes)) == len(classes) for classes in seen)
    curve = partial(_by_classes if grows else _by_task, first.shown("top1"))
    unit = "classes" if grows else "task"
    across = options.xlabel or ("Number of classes" if grows else "Task")
    return _Panel(drawing.heading(groups), groups, curve, across, _accuracy_label(first), unit)


def _accuracy_label(group: Group) -> str:
    usual = "Validation accuracy (%)" if group.tuning else "Top-1 accuracy (%)"
    return group.place.options.ylabel or usual


def curve_drawings(groups: list[Group]) -> Iterator[Drawing]:
    benchmarks = drawing.by_column(groups)
    mains = {column: _main_panel(members) for column, members in benchmarks.items()}
    tuning = groups[0].tuning
    what = "validation accuracy" if tuning else "accuracy"
    if len(together := [panel for panel in mains.values() if panel]) > 1:
        yield Drawing(f"{what.capitalize()} on each benchmark", partial(_figure, together, True))
    for column, members in benchmarks.items():
        up = _accuracy_label(members[0])
        if main := mains[column]:
            yield Drawing(f"{column}: {what} against {main.unit}", partial(_figure, [main], False))
        time = "Training time (s)" + (", on mixed hardware" if len(machines(members)) > 1 else "")
        by_time = partial(_by_time, members[0].shown("top1"))
        curves: list[tuple[str, Curve, str, str]] = [
            (f"{what} against training time", by_time, time, up)
        ]
        curves += [] if tuning else [("accuracy during training", _by_step, "Step", up)]
        curves += [] if tuning else [("anytime accuracy", _by_images, "Images", up)]
        curves += [(f"{t} during training", partial(_tracked, t), "Step", t) for t in FLATNESS]
        for caption, curve, *labels in curves:
            if drawn := [g for g in members if all(curve(r)[0] for r in g.finished.values())]:
                panel = _Panel(drawing.heading(drawn), drawn, curve, *labels)
                yield Drawing(f"{column}: {caption}", partial(_figure, [panel], False))
        watched = [g for g in members if all(path.exists() for path in _curve_files(g))]
        if watched and not tuning:
            yield Drawing(f"{column}: stability gap", partial(_gaps, watched))


def _curve_files(group: Group) -> list[Path]:
    return [run.path / "curves.csv" for run in group.runs if run.results]


def _gaps(groups: list[Group]) -> Any:
    return gap_figure({full_name(g, groups): [*map(read_curves, _curve_files(g))] for g in groups})


def _figure(parts: list[_Panel], benchmarks: bool) -> Any:
    """Draw each part as a panel. Alone, one with too many lines gets a panel for each block."""
    groups = [group for part in parts for group in part.groups]
    apart = not benchmarks and drawing.stand_apart(groups)
    if apart:
        blocks = drawing.by_block(groups).items()
        parts = [parts[0]._replace(title=block, groups=members) for block, members in blocks]
    lines = list(dict.fromkeys((group.place.block, group.place.name) for group in groups))
    blocks_in_one = [] if apart else list(drawing.by_block(groups))
    figure, panels = new_figure(len(parts), 2.0 if len(parts) % 3 == 0 else 2.3)
    ends = {
        part.title.removeprefix(part.groups[0].place.column.partition("[")[0]) for part in parts
    }
    if benchmarks and len(ends) == 1 and (end := ends.pop()):  # What all share is said once.
        parts = [part._replace(title=part.title.removesuffix(end).strip()) for part in parts]
        if groups[0].place.options.titles and end != ": SGD":
            figure.suptitle(wrapped(end.lstrip(": "), 100))
    for panel, part in zip(panels, parts, strict=True):
        for group in part.groups:
            place, look = group.place, row_style(group)
            if len(blocks_in_one) > 1:
                shared = len(lines) > len(blocks_in_one) <= 4
                dashed = row_style(group, None, blocks_in_one.index(place.block))
                look = (
                    dashed if shared else row_style(group, lines.index((place.block, place.name)))
                )
            xs, ys = zip(*map(part.curve, group.finished.values()), strict=True)
            common = min(map(len, xs))
            look |= {} if common <= 20 else {"marker": ""}
            x = np.mean([x[:common] for x in xs], 0)
            draw_band(panel, x, [y[:common] for y in ys], "", place.options.spread, **look)
            name = place.name if apart else full_name(group, groups, marked=not parts[1:])
            panel.lines[-1].set_label(wrapped(name))
        if part.unit:
            ticks = sorted({x for line in panel.lines for x in line.get_xdata()})
            panel.set_xticks(ticks[:: -(-len(ticks) // (6 if parts[1:] else 10))])
        else:
            panel.locator_params("x", nbins=4)
        first = panel.get_subplotspec().is_first_col()
        panel.set(xlabel=literal(part.across), ylabel=literal(part.up) * first)
        # Without its title, one of several panels could not be told from the others.
        titled = groups[0].place.options.titles or bool(parts[1:])
        drawing.set_title(panel, part.title, part.groups if parts[1:] else [], titled)
    drawing.add_legend(figure)
    return figure
