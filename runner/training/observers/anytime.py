"""Accuracy at even distances along a single pass (Koh et al., ICLR 2022)."""

import statistics
from itertools import dropwhile, groupby
from typing import Any

from ....models.core.phase import Phase
from ....utils.data.task_samples import union
from ..evaluation import accuracy
from ..plan import PlannedPhase
from . import Observer, View


def answers_throughout(plan: list[PlannedPhase]) -> bool:
    """Say whether each task's images train the very network that predicts, head and all."""
    for _, in_task in groupby(plan, lambda phase: phase.task):
        phases = list(dropwhile(lambda phase: phase.fit, in_task))
        if not phases or phases[0].aside:
            return False
        if any(phase.fit or not (phase.aside or phase.trains_backbone) for phase in phases[1:]):
            return False  # It fits its head after the pass.
    return True


class Anytime(Observer):
    """Tests on all tasks so far after the batch that brings each `every`-th new image.

    A task's images arrive in its first phase with steps, evenly among any exemplars.
    """

    def __init__(self, every: int | None, plan: list[PlannedPhase], view: View) -> None:
        self._sizes, self._first = [*map(len, view.scenario.train)], plan[0].task
        self._every = every or max(1, min(1000, self._sizes[self._first] // 10))
        self._streams = {phase.task: phase.name for phase in reversed(plan) if not phase.fit}

    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        self._plan, self._before = plan, sum(self._sizes[self._first : plan.task])
        self._points = view.records(f"anytime from task {self._first}")

    def wants_step(self, view: View) -> bool:
        plan = self._plan
        shown = min(view.progress.current.step * plan.schedule.batch_size, plan.images)
        self._marks = (self._before + self._sizes[plan.task] * shown // plan.images) // self._every
        return plan.name == self._streams[plan.task] and self._marks > len(self._points)

    def before_step(self, view: View) -> None:
        tests = union(view.scenario.test[: self._plan.task + 1])
        self._points += [accuracy(view.learner.network, tests)] * (self._marks - len(self._points))

    def epoch_finished(self, view: View, phase: Phase, epoch: int, loss: float) -> None:
        if self.wants_step(view):
            self.before_step(view)

    def results(self, view: View) -> dict[str, Any]:
        points = view.records(f"anytime from task {self._first}")
        curve = [{"images": n * self._every, "top1": top1} for n, top1 in enumerate(points, 1)]
        area = round(statistics.fmean(points), 4) if points else None
        return {"anytime_auc": area, "anytime_accuracy": curve}
