"""Observers watch a run. The loop shields the learner's modes and the random streams from them."""

from dataclasses import dataclass
from typing import Any

from ....models.core.base import Learner
from ....models.core.phase import Phase
from ....utils.data.task_samples import Scenario
from ...store.progress import Progress
from ..plan import PlannedPhase


@dataclass(frozen=True)
class View:
    """What an observer may read."""

    learner: Learner
    scenario: Scenario
    progress: Progress

    def records(self, name: str) -> list[Any]:
        """Return a list of plain data that checkpoints keep."""
        return self.progress.observed.setdefault(name, [])


class Observer:
    def task_started(self, view: View) -> None:
        """The learner has grown for the task, and has not yet trained on it."""

    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        """Also called when a run resumes within the phase."""

    def wants_step(self, view: View) -> bool:
        """Say whether to call `before_step`. This runs unshielded, and must be cheap."""
        return False

    def before_step(self, view: View) -> None:
        pass

    def epoch_finished(self, view: View, phase: Phase, epoch: int, loss: float) -> None:
        """`epoch` counts from 1."""

    def task_finished(self, view: View, record: dict[str, Any]) -> None:
        """The learner has been post-processed and evaluated."""

    def results(self, view: View) -> dict[str, Any]:
        """Write any files, and return entries for results.json."""
        return {}

    def close(self) -> None:
        pass
