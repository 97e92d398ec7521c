"""The learner as the loop drives it."""

from collections.abc import Sequence
from typing import Any

import torch

from ...models.core.base import Learner
from ...models.core.phase import Fit, Phase
from ...models.core.state import begin_task, learner_state, place_attributes, restore_learner
from ...models.core.task_data import TaskData
from ...optimizers import WeightAverage
from ...utils.data import Task
from ...utils.seeding import private_randomness
from .distributed.sync import sync_learner


class Learners:
    """One learner. A subclass may keep a second one beside it."""

    def __init__(self, learner: Learner, device: torch.device) -> None:
        self.learner, self.device = learner, device
        #: The learner that is evaluated.
        self.evaluated = learner
        self.all = [learner]

    def begin(self, task: Task) -> None:
        for each in self.all:
            with private_randomness(self.device):
                begin_task(each, task, self.device)
            sync_learner(each)

    def phases(self) -> Sequence[Phase | Fit]:
        return self.learner.phases()

    def copies(self, phase: Phase) -> list[Phase]:
        """Return the phase on each learner. The last is the one that is evaluated."""
        return [phase]

    def average_of(self, phase: Phase) -> WeightAverage | None:
        return None

    def after_task(self, data: TaskData) -> None:
        self.learner.after_task(data)

    def remember(self, data: TaskData) -> None:
        self.learner.remember(data)

    def sync(self) -> None:
        """Put what a hook has made on the device, and make it the same in all processes."""
        for each in self.all:
            place_attributes(each, self.device)
            sync_learner(each)

    def state(self) -> dict[str, Any]:
        return learner_state(self.learner)

    def restore(self, tasks: list[Task], state: dict[str, Any]) -> None:
        restore_learner(self.learner, tasks, state, self.device)
