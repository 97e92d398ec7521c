"""Choosing a sweep's best setting on held-out training images."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...analysis.metrics import Spread
from ..config import without
from ..config.labels import is_our_variant
from ..store.runs import Run
from ..sweep.cell import describe
from .cells import Cell, Mean, Table
from .columns import column_of
from .groups import Group, group_runs
from .run_table import RunTable
from .sources import studies_in
from .statistics import partition
from .study import Study


class Choice(NamedTuple):
    case: str
    setting: str
    metric: str
    validation: Spread
    group: Group
    left_out: int
    #: All settings of the case, the chosen one included.
    candidates: tuple[Group, ...] = ()
    #: The case and the setting as a table names them.
    titles: tuple[str, str] = ("", "")
    #: What weakens the choice: a tie, or a winner at the end of the values that were tried.
    doubts: tuple[str, ...] = ()

    def __str__(self) -> str:
        score = self.group.marked(f"{self.metric} {self.validation}")
        dead = sum(group.dead for group in self.candidates if group is not self.group)
        others = f"; {dead} dead run(s) among the other settings" if dead else ""
        incomplete = f"; {self.left_out} incomplete setting(s) left out" if self.left_out else ""
        ours = " (our variant)" if is_our_variant(self.group.config["optimizer"]) else ""
        doubts = "".join(f"; {doubt}" for doubt in self.doubts)
        return f"{self.case} {self.setting}{ours}, {score}{others}{incomplete}{doubts}".strip()


def _cases(study: Study, over: list[str]) -> Iterator[tuple[str, list[Group], RunTable]]:
    """Gather the groups that differ in nothing but these axes."""
    groups = [g for g in group_runs(study.runs) if g.runs[0].labels.keys() >= {*over}]
    for rest, alike in partition(groups, lambda g: describe(without(g.labels, *over))).items():
        table = RunTable(alike, study.contexts)
        for launch_keys, some in partition(alike, table.describe_launch).items():
            yield f"{rest} {launch_keys}".strip(), some, table


def _most_used(offers: list[frozenset[Any]]) -> frozenset[Any]:
    """Return the set of seeds that brings the most runs into a choice."""
    return max(dict.fromkeys(offers), key=lambda s: len(s) * sum(s <= other for other in offers))


def choose(study: Study) -> list[Choice]:
    """For each case of a sweep with `select`, the setting with the best validation mean."""
    if not study.select:
        return []
    over, metric, choices = study.select.over, study.select.metric, []
    for case, candidates, table in _cases(study, over):
        scores = {g: s for g in candidates if not g.gaps and (s := g.by_seed(metric))}
        if not scores:
            continue
        # Seeds differ in their class order, so all settings are scored on the same ones.
        seeds = _most_used([frozenset(by_seed) for by_seed in scores.values()])
        whole = {group: own for group, own in scores.items() if seeds <= own.keys()}
        scored = {group: Spread.of([own[seed] for seed in seeds]) for group, own in whole.items()}
        best = max(scored, key=lambda group: scored[group].mean)
        setting = _setting(best, over)
        left_out = len(candidates) - len(scored)
        titles = table.title(best, table.kinds.keys() - {*over}), table.title(best, over)
        choice = case, setting, metric, scored[best], best, left_out, (*candidates,), titles
        choices.append(Choice(*choice, tuple(_doubts(best, scored, over))))
    return choices


def _setting(group: Group, over: list[str]) -> str:
    return describe({axis: group.runs[0].labels.get(axis) for axis in over})


def _doubts(best: Group, scored: dict[Group, Spread], over: list[str]) -> Iterator[str]:
    others = [group for group in scored if group is not best]
    if tied := [g for g in others if math.isclose(scored[g].mean, scored[best].mean)]:
        yield f"tied with {' and '.join(_setting(group, over) for group in tied)}"
    for axis in over:
        chosen, tried = best.runs[0].labels[axis], [g.runs[0].labels[axis] for g in scored]
        numbers = {value for value in tried if type(value) in (int, float)}
        if type(chosen) not in (int, float) or len(numbers) < 2:
            continue
        if chosen == max(numbers):
            yield f"no larger {axis} was tried"
        elif chosen == min(numbers) and chosen != 0:
            yield f"no smaller {axis} was tried"


def selections(folder: Path, runs: list[Run]) -> list[Choice]:
    return [choice for study in studies_in([folder], runs) for choice in choose(study)]


def choice_table(choices: list[Choice]) -> Table:
    rows: list[list[Cell]] = [
        [
            choice.titles[0],
            choice.titles[1] or choice.setting,
            Mean(
                column_of(choice.metric), choice.validation, "deviation", True, choice.group.marks
            ),
            str(len(choice.candidates)),
            str(choice.left_out),
            str(sum(group.dead for group in choice.candidates)),
            "; ".join(choice.doubts),
        ]
        for choice in choices
    ]
    score = column_of(choices[0].metric).header if choices else ""
    header = ["Case", "Chosen", score, "Settings", "Incomplete settings", "Dead runs", "Remarks"]
    note = (
        "Test labels take no part in the choice. For figures to publish, the command rerun "
        "trains the chosen settings on all training images, with other seeds."
    )
    return Table("Chosen on validation images", header, rows, note)
