"""Accuracy figures, for one run or for groups of runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..utils.plotting import PAGE, literal, new_figure
from .health import dead_tasks
from .metrics import Spread, SpreadKind
from .stability import Point

ZOOM_STEPS = 150


def draw_band(
    panel: Any, x: Any, runs: Any, label: str, kind: SpreadKind | None = "error", **style: Any
) -> None:
    """Draw the mean of several runs, in a band of this `kind` of spread, if any."""
    values = np.asarray(runs, float)
    mean = values.mean(0)
    (line,) = panel.plot(x, mean, label=literal(label), **style)
    if kind and len(values) > 1:
        width = values.std(0, ddof=1) * Spread(0, 1, len(values)).width(kind)
        panel.fill_between(x, mean - width, mean + width, color=line.get_color(), alpha=0.2, lw=0)


def accuracy_figure(results: Mapping[str, Any], title: str) -> Any:
    figure, (overall, by_task) = new_figure(2, 2.8)
    # Every run draws this. Fixed margins and few ticks are much faster than a fitted layout.
    figure.set_layout_engine(None)
    figure.subplots_adjust(left=0.07, right=0.985, bottom=0.13, top=0.84, wspace=0.18)
    tasks = range(len(results["top1"]))
    names = {"top1": "Head", "nme_top1": "Nearest mean", "student_top1": "Student"}
    for key, name in names.items():
        if results.get(key):
            overall.plot(tasks, results[key], marker="o", label=name)
    for task in tasks:
        history = [row[task] for row in results["accuracy_matrix"][task:]]
        by_task.plot(tasks[task:], history, marker=".", label=f"Task {task}")
    for panel, name in ((overall, "All tasks so far"), (by_task, "Each task, by the head")):
        panel.set(xlabel="After task", ylabel="Top-1 accuracy (%)", ylim=(-2, 102))
        panel.set(xticks=tasks[:: -(-len(tasks) // 10)], yticks=range(0, 101, 25))
        panel.set_title(name, y=1)
        panel.xaxis.set_label_coords(0.5, -0.1)
        panel.yaxis.set_label_coords(-0.1, 0.5)
        if len(panel.lines) <= 10:
            panel.legend(fontsize="small", loc="lower left")
    figure.suptitle(literal(title + (" [dead training]" if dead_tasks(results) else "")))
    return figure


def confusion_counts(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    counts = np.zeros((classes, classes), int)
    np.add.at(counts, (labels, predicted), 1)
    return counts


def draw_confusion(panel: Any, counts: np.ndarray, boundaries: Sequence[int]) -> Any:
    """Draw the share of each true class that goes to each class, with lines between the tasks."""
    shares = 100 * counts / counts.sum(1, keepdims=True).clip(1)
    image = panel.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
    panel.grid(False)
    for boundary in boundaries:
        for line in (panel.axhline, panel.axvline):
            line(boundary - 0.5, color="grey", lw=0.4)
    return image


def gap_figure(groups: Mapping[str, Sequence[Sequence[Point]]]) -> Any:
    """The first task's accuracy against step, with a zoom on each switch below."""
    curves = {
        label: [[point for point in run if point.tested == 0] for run in runs]
        for label, runs in groups.items()
    }
    first = next(iter(curves.values()))[0]
    ends = [point.step for point in first if point.final]
    switches, columns = ends[:-1], min(4, max(1, len(ends) - 1))
    figure, panels = new_figure(columns + len(switches), 2.3, columns)
    figure.set_figwidth(PAGE)
    whole, zooms = figure.add_subplot(panels[0].get_gridspec()[0, :]), panels[columns:]
    for unused in panels[:columns]:
        unused.remove()
    for label, runs in curves.items():
        steps = np.array([point.step for point in runs[0]])
        values = np.array(
            [
                np.interp(steps, [p.step for p in run], [p.accuracy for p in run])
                if [p.step for p in run] != steps.tolist()
                else [p.accuracy for p in run]
                for run in runs
            ]
        )
        draw_band(whole, steps, values, label, lw=0.9)
        for switch, end, panel in zip(switches, ends[1:], zooms, strict=True):
            reach = min(ZOOM_STEPS, end - switch)
            near = (steps >= switch - reach // 8) & (steps <= switch + reach)
            draw_band(panel, steps[near], values[:, near], label, lw=1.1)
    for number, (switch, panel) in enumerate(zip(switches, zooms, strict=True), 1):
        for target in (whole, panel):
            target.axvline(switch, color="grey", ls="--", lw=0.8)
        panel.set(title=f"Switch to task {number + 1}", xlabel="Step", ylabel="Accuracy (%)")
    if switches:
        # The climb from chance at the start would flatten the dips.
        lowest = min(
            min(line.get_ydata()[line.get_xdata() >= switches[0]])
            for line in whole.lines[: len(curves)]
        )
        whole.set_ylim(bottom=max(-2, lowest - 6), top=min(102, whole.get_ylim()[1]))
    whole.set(title="Accuracy on the first task", xlabel="Step", ylabel="Accuracy (%)")
    if any(groups):
        whole.legend(fontsize="small", ncols=2)
    return figure
