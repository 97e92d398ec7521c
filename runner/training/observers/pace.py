"""How far a run is, and how long it will still take."""

import time

from ....models.core.phase import Phase
from ....optimizers import Passes
from ..plan import PlannedPhase
from . import Observer, View


class Pace(Observer):
    def __init__(self, plan: list[PlannedPhase], passes: Passes, view: View) -> None:
        self._plan, self._passes = list(plan), passes
        self._inherited = sum(phase["task"] < plan[0].task for phase in view.progress.phases)
        self._index, self._work_before, self._total = 0, 0.0, 1.0
        #: The time at which this process began to train, and the share that was done by then.
        self._start: tuple[float, float] | None = None

    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        self._index = len(view.progress.phases) - self._inherited
        self._plan[self._index] = plan
        work = [each.work(self._passes) for each in self._plan]
        self._work_before, self._total = sum(work[: self._index]), sum(work)
        self._start = self._start or (time.monotonic(), self.share_done(view))

    def share_done(self, view: View) -> float:
        within = self._plan[self._index].work(self._passes, view.progress.current.step)
        return (self._work_before + within) / self._total

    def seconds_left(self, view: View) -> float | None:
        done = self.share_done(view)
        if self._start is None or done <= self._start[1]:
            return None
        started, done_before = self._start
        return (time.monotonic() - started) * (1 - done) / (done - done_before)
