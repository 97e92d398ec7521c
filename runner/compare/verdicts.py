"""One setting's figures beside one source's, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ...analysis.metrics import mean_of_tasks
from ..config.labels import assignments, memory_budget, proper
from ..published.figures import CLASSIFIERS, Published
from ..published.matching import Match, counterparts
from ..report.descriptions import Description
from ..report.groups import Group
from ..store.runs import Repeat

WITHIN, OUTSIDE = "within the published spread", "outside the published spread"
NOT_COMPARABLE = "not comparable"


@dataclass(frozen=True)
class Comparison:
    group: Group
    match: Match
    #: Our accuracy after each task, for each run. All are finished, or else none is.
    curves: dict[Repeat, list[float]]
    #: The number of classes after each task, with the tasks that are still to come.
    classes: Sequence[int]
    #: The name of our setting.
    run: str

    @property
    def published(self) -> Published:
        return self.match.row

    @property
    def classifier(self) -> str:
        return self.published.classifier or "head"

    @property
    def curve(self) -> list[float]:
        """The mean over the runs, for the tasks that all of them have finished."""
        return [fmean(task) for task in zip(*self.curves.values(), strict=False)]

    @property
    def finished(self) -> bool:
        return len(self.curve) == len(self.classes)

    def by_seed(self, figure: str) -> dict[Repeat, float]:
        curves = self.curves if self.finished else {}
        return {seeds: fmean(c) if figure == "aaa" else c[-1] for seeds, c in curves.items()}

    def ours(self, figure: str) -> float | None:
        return fmean(self.by_seed(figure).values()) if self.finished else None

    def gap(self, figure: str) -> float | None:
        ours, theirs = self.ours(figure), getattr(self.published, figure)
        return None if ours is None or theirs is None else round(ours - theirs, 2)

    def task_gaps(self) -> list[float]:
        return [round(a - b, 2) for a, b in zip(self.curve, self.published.curve, strict=False)]

    @property
    def verdict(self) -> str:
        if self.match.departures or not self._gaps():
            return NOT_COMPARABLE
        return OUTSIDE if any(abs(gap) > most for _, gap, most in self._gaps()) else WITHIN

    @property
    def reasons(self) -> list[str]:
        """Why it is not comparable, or which figures lie outside."""
        if self.verdict == NOT_COMPARABLE:
            return self.match.departures or ["the source has figures for a whole run only"]
        far = [(name, gap, most) for name, gap, most in self._gaps() if abs(gap) > most]
        far.sort(key=lambda each: (each[0].startswith("task"), -abs(each[1])))
        texts = [f"{name} is {gap:+.2f} off, beyond ±{most:g}" for name, gap, most in far]
        return texts if len(texts) <= 3 else [*texts[:3], f"so are {len(texts) - 3} more tasks"]

    def _gaps(self) -> list[tuple[str, float, float]]:
        """Return each figure that both sides have, our lead in it, and the spread."""
        row = self.published
        found = [
            (title, gap, row.spread(figure))
            for figure, title in (("aaa", "AAA"), ("acc", "Acc"))
            if (gap := self.gap(figure)) is not None
        ]
        gaps = self.task_gaps()[: len(self.classes) - (row.acc is not None)]
        return found + [(f"task {t}", gap, row.spread("acc")) for t, gap in enumerate(gaps)]


def run_name(group: Group, description: Description) -> str:
    """Name a setting by its learner, optimizer, data set and memory, and its sweep's labels."""
    keys = {"model_name": group.learner, "optimizer": group.rule}
    keys["dataset"] = group.config["dataset"]
    words = [proper(key, name) for key, name in keys.items()]
    words += [f"memory {budget}"] if (budget := memory_budget(group.config)) != "0" else []
    own = [str(label) for label in group.labels.values() if label not in keys.values()]
    options = assignments(group.config["optimizer"], description.optimizer_keys)
    told_apart = description.benchmark.partition(", ")[2], options, description.variant
    details = ", ".join(own or filter(None, told_apart))
    return group.marked(f"{', '.join(words)} ({details})")


def compare_group(group: Group, rows: Sequence[Published], name: str = "") -> list[Comparison]:
    begun = {run.repeat: figures for run in group.runs if (figures := run.figures())}
    if not begun:
        return []
    setting = group.setting(begun)
    # A head's figure is never set beside a nearest mean's.
    scored = (
        row for row in rows if all(None not in (f.get(_key(row)) or [None]) for f in begun.values())
    )
    scored = (row for row in scored if group.has_figure(_key(row)))
    return [
        Comparison(group, match, _curves(begun, match.row), setting.classes, name)
        for match in counterparts(setting, scored)
    ]


def _key(row: Published) -> str:
    return f"{CLASSIFIERS[row.classifier or 'head']}top1"


def _curve(figures: dict[str, Any], row: Published) -> list[float]:
    if row.averaged == "tasks":
        return [*map(mean_of_tasks, figures[_key(row).replace("top1", "accuracy_matrix")])]
    return figures[_key(row)]


def _curves(begun: dict[Repeat, dict[str, Any]], row: Published) -> dict[Repeat, list[float]]:
    """Take the runs with the source's class order if there are any, and of those the furthest."""
    chosen = [seeds for seeds in begun if seeds[0] == row.seed] or list(begun)
    curves = {seeds: _curve(begun[seeds], row) for seeds in chosen}
    furthest = max(map(len, curves.values()))
    return {seeds: curve for seeds, curve in curves.items() if len(curve) == furthest}
