"""Choosing a sweep's best setting on held-out training images."""

from pathlib import Path
from typing import NamedTuple

from ...analysis.metrics import Spread
from ..config import SEED_KEYS, without
from ..sweep.definition import describe
from ..sweep.manifest import read_manifest
from ..sweep.runs import Run
from .formats import Table
from .groups import Group, group_runs, partition


class Choice(NamedTuple):
    case: str
    setting: str
    metric: str
    validation: Spread
    group: Group
    left_out: int

    def __str__(self) -> str:
        incomplete = f"; {self.left_out} incomplete setting(s) left out" if self.left_out else ""
        return f"{self.case} {self.setting}, {self.metric} {self.validation}{incomplete}".strip()


def selections(folder: Path, runs: list[Run]) -> list[Choice]:
    """For each case of each sweep with `select`, the setting with the best validation mean."""
    choices = []
    for path in sorted(folder.rglob("sweep.json")):
        if not (select := read_manifest(path.parent)["select"]):
            continue
        over, metric = select["over"], select["metric"]
        groups = group_runs(
            [run for run in runs if run.labels and run.path.parent.parent == path.parent]
        )
        cases = partition(groups, lambda g: describe(without(g.runs[0].labels, *over, *SEED_KEYS)))  # noqa: B023
        for case, candidates in cases.items():
            scored = [(s, g) for g in candidates if not g.gaps and (s := g.spread(metric))]
            if scored:
                score, best = max(scored, key=lambda pair: pair[0].mean)
                setting = describe({axis: best.runs[0].labels.get(axis) for axis in over})
                choices.append(
                    Choice(case, setting, metric, score, best, len(candidates) - len(scored))
                )
    return choices


def selection_table(folder: Path, runs: list[Run]) -> Table:
    rows = [
        [
            c.case,
            c.setting,
            f"{c.metric} {c.validation}",
            str(c.group.spread("aaa")),
            str(c.group.spread("acc")),
            str(c.left_out),
        ]
        for c in selections(folder, runs)
    ]
    header = ["Case", "Chosen", "Validation", "Test AAA", "Test Acc", "Incomplete settings"]
    return Table(
        "Chosen on validation images", header, rows, "Test labels take no part in the choice."
    )
