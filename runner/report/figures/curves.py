"""The curves of a report."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....analysis.figures import draw_band, gap_figure
from ....analysis.metrics import SPREAD_WORDS
from ....analysis.stability import read_curves
from ....utils.errors import sentences
from ....utils.plotting import DASHES, literal, new_figure
from ..columns import FLATNESS
from ..groups import Group, machines
from ..pivot import Entry, Pivot
from ..statistics import partition
from . import drawing
from .drawing import Drawing, full_name, marks_note, row_style, wrapped

Curve = Callable[[dict[str, Any]], tuple[list[float], list[float]]]


def _by_classes(key: str, results: dict[str, Any]) -> tuple[list[float], list[float]]:
    return results["classes_seen"], results[key]


def _by_task(key: str, results: dict[str, Any]) -> tuple[list[float], list[float]]:
    return list(range(1, len(results[key]) + 1)), results[key]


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
    pivot: Pivot
    curve: Curve
    across: str
    up: str
    #: What the x axis counts, if it has a point for each task.
    unit: str = ""


def curve_drawings(pivot: Pivot) -> Iterator[Drawing]:
    benchmarks = pivot.by_benchmark()
    mains = {benchmark: _main_panel(part) for benchmark, part in benchmarks.items()}
    what = "validation accuracy" if pivot.tuning else "accuracy"
    if len(together := [panel for panel in mains.values() if panel]) > 1:
        draw = partial(_benchmark_figure, together, pivot.finished())
        yield Drawing(f"{what.capitalize()} on each benchmark", draw, _note(pivot))
    for benchmark, part in benchmarks.items():
        if main := mains[benchmark]:
            yield Drawing(
                f"{benchmark}: {what} against {main.unit}",
                partial(_block_figure, main),
                _note(part),
            )
        for caption, curve, across, up in _other_curves(part, what):
            if drawn := part.where(partial(_has_points, curve)):
                panel = _Panel(drawing.heading(drawn), drawn, curve, across, up)
                yield Drawing(
                    f"{benchmark}: {caption}", partial(_block_figure, panel), _note(drawn)
                )
        watched = part.where(lambda entry: all(map(Path.exists, _curve_files(entry.group))))
        if watched and not pivot.tuning:
            yield Drawing(
                f"{benchmark}: stability gap", partial(_gaps, watched), marks_note(watched)
            )


def _note(pivot: Pivot) -> str:
    if all(len(group.finished) <= 1 for group in pivot.groups):
        return sentences("Each line is one run.", marks_note(pivot))
    bands = f"Bands are ± {SPREAD_WORDS[pivot.options.spread]}." if pivot.options.bands else ""
    return sentences("Lines are means over seeds.", bands, marks_note(pivot))


def _main_panel(pivot: Pivot) -> _Panel | None:
    """Accuracy after each task, against the number of classes where that grows."""
    seen = [results["classes_seen"] for g in pivot.groups for results in g.finished.values()]
    if not any(classes[1:] for classes in seen):
        return None
    grows = all(len(set(classes)) == len(classes) for classes in seen)
    curve = partial(_by_classes if grows else _by_task, pivot.shown("top1"))
    across = pivot.options.xlabel or ("Number of classes" if grows else "Task")
    unit = "classes" if grows else "task"
    return _Panel(drawing.heading(pivot), pivot, curve, across, _accuracy_label(pivot), unit)


def _other_curves(pivot: Pivot, what: str) -> Iterator[tuple[str, Curve, str, str]]:
    """Yield each curve's caption, the function that reads it, and the labels of its axes."""
    up = _accuracy_label(pivot)
    time = "Training time (s)" + (", on mixed hardware" if len(machines(pivot.groups)) > 1 else "")
    yield f"{what} against training time", partial(_by_time, pivot.shown("top1")), time, up
    if not pivot.tuning:
        yield "accuracy during training", _by_step, "Step", up
        yield "anytime accuracy", _by_images, "Images", up
    for title in FLATNESS:
        yield f"{title} during training", partial(_tracked, title), "Step", title


def _has_points(curve: Curve, entry: Entry) -> bool:
    return all(curve(results)[0] for results in entry.group.finished.values())


def _accuracy_label(pivot: Pivot) -> str:
    usual = "Validation accuracy (%)" if pivot.tuning else "Top-1 accuracy (%)"
    return pivot.options.ylabel or usual


def _curve_files(group: Group) -> list[Path]:
    return [run.path / "curves.csv" for run in group.runs if run.results]


def _gaps(pivot: Pivot) -> Any:
    curves = {full_name(e, pivot): [*map(read_curves, _curve_files(e.group))] for e in pivot}
    figure = gap_figure(curves)
    drawing.set_figure_title(figure, drawing.heading(pivot), pivot.options.titles)
    return figure


def _benchmark_figure(parts: list[_Panel], whole: Pivot) -> Any:
    """Draw a panel for each benchmark. What all their titles end with is said once."""
    ends = {
        part.title.removeprefix(part.pivot.entries[0].benchmark.partition("[")[0]) for part in parts
    }
    shared = ends.pop() if len(ends) == 1 else ""
    parts = [part._replace(title=part.title.removesuffix(shared).strip()) for part in parts]
    return _figure(parts, whole, "" if shared == ": SGD" else shared.lstrip(": "))


def _block_figure(panel: _Panel) -> Any:
    """Draw one panel, or one for each block if it would have too many lines."""
    if not drawing.stand_apart(panel.pivot):
        return _figure([panel], panel.pivot)
    parts = [
        panel._replace(title=block, pivot=part) for block, part in panel.pivot.by_block().items()
    ]
    return _figure(parts, None, panel.title)


def _figure(parts: list[_Panel], whole: Pivot | None, title: str = "") -> Any:
    """`whole` has all the lines that the legend must tell apart, unless each panel has the same."""
    options = parts[0].pivot.options
    figure, panels = new_figure(len(parts), 2.0 if len(parts) % 3 == 0 else 2.3)
    drawing.set_figure_title(figure, title, options.titles)
    for panel, part in zip(panels, parts, strict=True):
        for entry in part.pivot:
            _draw_line(panel, part, entry, whole or part.pivot)
        if part.unit:
            ticks = sorted({x for line in panel.lines for x in line.get_xdata()})
            panel.set_xticks(ticks[:: math.ceil(len(ticks) / (6 if parts[1:] else 10))])
        else:
            panel.locator_params("x", nbins=4)
        first = panel.get_subplotspec().is_first_col()
        panel.set(xlabel=literal(part.across), ylabel=literal(part.up) if first else "")
        # Without its title, one of several panels could not be told from the others.
        drawing.set_title(panel, part.title, options.titles or len(parts) > 1)
    drawing.share_range(panels)
    drawing.add_legend(figure)
    return figure


def _draw_line(panel: Any, part: _Panel, entry: Entry, whole: Pivot) -> None:
    xs, ys = zip(*map(part.curve, entry.group.finished.values()), strict=True)
    common = min(map(len, xs))
    look = _line_style(entry, whole) | ({} if common <= 20 else {"marker": ""})
    x = np.mean([x[:common] for x in xs], 0)
    band = whole.options.spread if whole.options.bands else None
    draw_band(panel, x, [y[:common] for y in ys], "", band, **look)
    panel.lines[-1].set_label(wrapped(full_name(entry, whole)))


def _line_style(entry: Entry, whole: Pivot) -> dict[str, Any]:
    """A row has one colour, and each of a few blocks has its dashes. Otherwise all lines differ."""
    blocks = list(whole.by_block())
    lines = [(line[0].block, line[0].name) for line in whole.lines()]
    if len(blocks) == 1:
        return row_style(whole, entry)
    if len(lines) > len(blocks) <= len(DASHES):
        return row_style(whole, entry, dashes=blocks.index(entry.block))
    return row_style(whole, entry, lines.index((entry.block, entry.name)))
