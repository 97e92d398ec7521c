"""The figures of a report."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ...analysis.figures import draw_band, gap_figure
from ...utils.plotting import literal, new_figure
from ..config import SEED_KEYS, without
from ..sweep.definition import describe
from ..sweep.manifest import read_manifest
from ..training.observers.accuracy import read_curves
from .flatness import FLATNESS
from .groups import Group, partition

Curve = Callable[[dict[str, Any]], tuple[list[float], list[float]]]


def _by_task(results: dict[str, Any]) -> tuple[list[float], list[float]]:
    return list(range(len(results["top1"]))), results["top1"]


def _by_time(results: dict[str, Any]) -> tuple[list[float], list[float]]:
    tasks = partition(results["phases"], lambda phase: phase["task"]).values()
    return list(accumulate(sum(p["seconds"] for p in phases) for phases in tasks)), results["top1"]


def _by_step(results: dict[str, Any]) -> tuple[list[float], list[float]]:
    points = results.get("epoch_accuracy", [])
    return [point["step"] for point in points], [point["top1"] for point in points]


def _tracked(title: str) -> Curve:
    def curve(results: dict[str, Any]) -> tuple[list[float], list[float]]:
        points = [(p["step"], FLATNESS[title](p)) for p in results.get("flatness", [])]
        return [s for s, v in points if v is not None], [v for _, v in points if v is not None]

    return curve


def figures(groups: list[Group], folder: Path) -> Iterator[tuple[str, Any]]:
    """Yield each caption and figure. Bands and bars are one standard error."""
    finished = [group for group in groups if group.finished]
    for path in sorted(folder.rglob("sweep.json")):
        members = [
            g for g in finished if g.runs[0].labels and g.runs[0].path.parent.parent == path.parent
        ]
        if (plot := read_manifest(path.parent)["plot"]) and members:
            yield f"Accuracy against {plot['x']}", _ablation(members, plot["x"], plot["panels"])
    accuracy = "Top-1 accuracy (%)"
    curves = [("accuracy against task", _by_task, "Task", accuracy)]
    curves += [("accuracy against training time", _by_time, "Training time (s)", accuracy)]
    curves += [("accuracy during training", _by_step, "Step", accuracy)]
    curves += [(f"{title} during training", _tracked(title), "Step", title) for title in FLATNESS]  # type: ignore[misc]
    for benchmark, members in partition(finished, lambda group: group.benchmark).items():
        for caption, curve, across, up in curves:
            drawn = [
                g for g in members if all(curve(results)[0] for results in g.finished.values())
            ]
            if drawn and (curve is not _by_task or drawn[0].runs[0].tasks > 1):
                yield f"{benchmark}: {caption}", _panel_per_learner(drawn, curve, across, up)
        gaps = {
            group.title: [read_curves(run.path / "curves.csv") for run in group.runs if run.results]
            for group in members
            if all((run.path / "curves.csv").exists() for run in group.runs if run.results)
        }
        if gaps:
            yield f"{benchmark}: stability gap", gap_figure(gaps)


def _panel_per_learner(groups: list[Group], curve: Curve, across: str, up: str) -> Any:
    learners = partition(groups, lambda group: group.learner)
    columns = min(3, len(learners))
    figure, panels = new_figure(math.ceil(len(learners) / columns), columns)
    for panel, (learner, members) in zip(panels, learners.items(), strict=False):
        for number, group in enumerate(members):
            xs, ys = zip(*map(curve, group.finished.values()), strict=True)
            common = min(map(len, xs))
            x, style = np.mean([x[:common] for x in xs], 0), ("-", "--", ":")[number // 10 % 3]
            marker = "o" if common <= 20 else None
            draw_band(
                panel, x, [y[:common] for y in ys], group.method, marker=marker, ms=4, ls=style
            )
        if curve is _by_task:
            panel.xaxis.get_major_locator().set_params(integer=True)
        panel.set(title=literal(learner), xlabel=across, ylabel=up)
        panel.legend(fontsize="x-small")
    for panel in panels[len(learners) :]:
        panel.remove()
    return figure


def _ablation(groups: list[Group], x: str, split: str | None) -> Any:
    places = list(dict.fromkeys(str(group.runs[0].labels.get(x)) for group in groups))
    parts = partition(
        groups, lambda g: describe({split: g.runs[0].labels.get(split)}) if split else ""
    )
    figure, panels = new_figure(len(parts), 2)
    for row, (title, members) in enumerate(parts.items()):
        lines = partition(
            members, lambda g: describe(without(g.runs[0].labels, x, split or "", *SEED_KEYS))
        )
        for panel, (key, name) in zip(
            panels[2 * row :], (("aaa", "AAA"), ("acc", "Acc")), strict=False
        ):
            for number, (label, line) in enumerate(lines.items()):
                points = sorted(
                    (places.index(str(g.runs[0].labels.get(x))), s)
                    for g in line
                    if (s := g.spread(key))
                )
                numeric = all(isinstance(g.runs[0].labels.get(x), int | float) for g in line)
                panel.errorbar(
                    [place + 0.06 * (number - (len(lines) - 1) / 2) for place, _ in points],
                    [spread.mean for _, spread in points],
                    [spread.standard_error or 0 for _, spread in points],
                    fmt="o-" if numeric else "o",
                    capsize=3,
                    label=literal(label),
                )
            panel.set_xticks(range(len(places)), [literal(place) for place in places], rotation=20)
            panel.set(title=literal(title), xlabel=literal(x), ylabel=f"{name} (%)")
            if any(lines):
                panel.legend(fontsize="x-small")
    return figure
