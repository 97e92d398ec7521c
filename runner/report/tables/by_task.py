"""Accuracy after each task, with a column for each, as few-shot papers print it."""

from functools import partial

import numpy as np

from ....analysis.metrics import Spread
from ..cells import Mean, Table
from ..columns import Column
from ..groups import Group
from ..pivot import Entry, Pivot
from .parts import Row, entry_table, rank_among

_MOST_TASKS = 21
_FEW_SHOT = ("base_acc", "novel_acc", "harmonic_acc")


def task_table(benchmark: str, pivot: Pivot) -> Table | None:
    counts = {len(results["top1"]) for group in pivot.groups for results in group.finished.values()}
    if len(counts) > 1 or (tasks := counts.pop()) == 1:
        return None
    shown = np.linspace(0, tasks - 1, min(tasks, _MOST_TASKS)).round().astype(int).tolist()
    few_shot = not pivot.tuning and any(group.config.get("shots") for group in pivot.groups)

    def after(task: int, group: Group) -> Spread | None:
        return group.spread(lambda results: results[pivot.shown("top1")][task])

    def row(entry: Entry) -> Row:
        means = {Column(str(task + 1)): partial(after, task) for task in shown}
        for key in ("aaa", *(_FEW_SHOT if few_shot else ())):
            means[pivot.column(key)] = partial(Group.mean, column=pivot.shown(key))
        compared = [other.group for other in pivot.compared_with(entry)]
        cells, seeds = Row(), len(entry.group.finished)
        for column, mean in means.items():
            spread, rank = mean(entry.group), rank_among(entry.group, compared, column, mean)
            fewer = spread is not None and spread.n < seeds
            cells[column.header] = Mean(column, spread, shows_count=fewer, rank=rank)
        return cells | {"Seeds": str(seeds)}

    note = "Mean top-1 accuracy on all classes so far, in percent. Tasks count from 1."
    if few_shot:
        note += (
            " Base is the last accuracy on the first task's classes, and Novel that on all later "
            "ones. Their harmonic mean is taken for each seed."
        )
    table = entry_table(f"{benchmark}: accuracy by task", pivot, [(e, row(e)) for e in pivot], note)
    what = "Validation accuracy" if pivot.tuning else "Accuracy"
    numbers = {str(task + 1) for task in shown}
    return table._replace(
        spans=[f"{what} after task" if h in numbers else "" for h in table.header]
    )
