"""A run beside a log of PyCIL's or PILOT's, task by task, which is how a port is checked."""

from collections.abc import Iterator, Mapping
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from ...utils.errors import sentences
from ...utils.plotting import new_figure
from ..config.labels import as_text
from ..report.cells import Cell, Table
from ..report.figures.drawing import Drawing, style, wrapped
from ..report.groups import INCIDENTAL, Group

_CLASSIFIERS = {"top1": "Head", "batchwise_top1": "By sorted batch", "nme_top1": "Nearest mean"}
#: The figures of each run that has finished a task, by its seed.
Figures = dict[Any, dict[str, Any]]


class Pair(NamedTuple):
    title: str
    groups: tuple[Group, Group]
    classes: list[int]
    #: For each classifier that both have, our mean curve and the log's.
    curves: dict[str, tuple[list[float], list[float]]]
    note: str


def pairs_with_logs(names: Mapping[Group, str]) -> Iterator[Pair]:
    """Pair each log with our runs on its data and tasks: its learner's, if there are any."""
    begun = {
        group: {run.repeat: figures for run in group.runs if (figures := run.figures())}
        for group in names
    }
    for log in (group for group in names if group.log and begun[group]):
        ours = [g for g in names if begun[g] and not g.log and _same_tasks(g, log)]
        for group in [g for g in ours if g.learner == log.learner] or ours:
            own, logged = begun[group], begun[log]
            if seeds := [repeat for repeat in own if repeat in logged]:
                own, logged = ({seed: side[seed] for seed in seeds} for side in (own, logged))
            curves = {
                title: (_mean(own, key), _mean(logged, key))
                for key, title in _CLASSIFIERS.items()
                if _mean(own, key) and _mean(logged, key) and log.has_figure(key)
            }
            classes = next(iter(own.values()))["classes_seen"]
            note = sentences(*_remarks(own, logged), *_differences(group, log))
            yield Pair(f"{names[group]} beside {names[log]}", (group, log), classes, curves, note)


def _same_tasks(group: Group, log: Group) -> bool:
    same_sizes = all(a == b for a, b in zip(group.task_sizes, log.task_sizes, strict=False))
    return group.config["dataset"] == log.config["dataset"] and same_sizes


def _mean(runs: Figures, key: str) -> list[float]:
    """Average over the runs, in the tasks that all of them have finished."""
    tasks = zip(*(figures.get(key) or () for figures in runs.values()), strict=False)
    return [fmean(task) for task in tasks if None not in task]


def _remarks(own: Figures, logged: Figures) -> Iterator[str]:
    seeds = [", ".join(str(repeat[0]) for repeat in side) for side in (own, logged)]
    if own.keys() != logged.keys():
        yield "They share no seed: ours are {}, and the log's {}.".format(*seeds)
        return
    yield f"Seeds: {seeds[0]}."
    orders = [(own[r].get("class_order", []), logged[r]["class_order"]) for r in own]
    if all(ours and theirs for ours, theirs in orders):
        same = all(a == b for pair in orders for a, b in zip(*pair, strict=False))
        yield f"The classes come in {'the same' if same else 'another'} order."


def _differences(group: Group, log: Group) -> Iterator[str]:
    keys = [key for key in {**log.values, **group.changed} if key in group.values]
    keys = [key for key in keys if key.partition(".")[0] not in ("seed", "device", *INCIDENTAL)]
    differing = [
        f"{key} is {as_text(group.values[key])} here and {as_text(log.values[key])} there"
        for key in keys
        if key in log.values and key != "optimizer.name" and group.values[key] != log.values[key]
    ]
    if differing:
        yield f"They differ: {'; '.join(differing)}."
    if unstated := [f"{key}={as_text(group.values[key])}" for key in keys if key not in log.values]:
        yield f"The log does not say whether it has our {', '.join(unstated)}."


def pair_table(pair: Pair) -> Table:
    def cells(task: int, curves: tuple[list[float], list[float]]) -> list[str]:
        found = [curve[task] if task < len(curve) else None for curve in curves]
        ours, theirs = found
        gap = "-" if ours is None or theirs is None else f"{ours - theirs:+.2f}"
        return [*("-" if each is None else f"{each:.2f}" for each in found), gap]

    rows: list[list[Cell]] = [
        [str(task), str(classes), *(c for both in pair.curves.values() for c in cells(task, both))]
        for task, classes in enumerate(pair.classes)
    ]
    header = [f"{title}, {side}" for title in pair.curves for side in ("ours", "log", "our lead")]
    return Table(pair.title, ["Task", "Classes", *header], rows, pair.note)


def pair_drawing(pair: Pair) -> Drawing:
    return Drawing(pair.title, partial(_figure, pair), pair.note)


def _figure(pair: Pair) -> Any:
    figure, (panel,) = new_figure(1, 2.8)
    for number, (title, curves) in enumerate(pair.curves.items()):
        for dashes, (side, curve) in enumerate(zip(("ours", "log"), curves, strict=True)):
            classes, look = pair.classes[: len(curve)], style(number, dashes=dashes)
            panel.plot(classes, curve[: len(classes)], label=f"{title}, {side}", **look)
    panel.set(xlabel="Classes", ylabel="Top-1 accuracy (%)")
    panel.locator_params("x", integer=True)
    panel.set_title(wrapped(pair.title, 44))
    panel.legend(fontsize=6)
    return figure
