"""The learner as the loop drives it: alone, or with a twin that averages its weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...models.core.base import Learner
from ...models.core.exemplars import ExemplarLearner, class_means
from ...models.core.network import infer
from ...models.core.phase import Fit, Phase, TaskData
from ...models.core.state import begin_task, learner_state, place_attributes, restore_learner
from ...optimizers import WeightAverage
from ...utils.data import Task
from ...utils.modes import kept_modes
from ...utils.seeding import private_randomness
from .team.agreement import keep_alike

Hook = Callable[..., Any]


class Trainee:
    def __init__(self, learner: Learner, device: torch.device) -> None:
        self.learner, self.device = learner, device
        #: The learner that is evaluated.
        self.tested = learner
        self.all = [learner]

    def begin(self, task: Task) -> None:
        for each in self.all:
            with private_randomness(self.device):
                begin_task(each, task, self.device)
            keep_alike(each)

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

    def settle(self) -> None:
        """Put what a hook has made on the device, and make it the same in all processes."""
        for each in self.all:
            place_attributes(each, self.device)
            keep_alike(each)

    def state(self) -> dict[str, Any]:
        return learner_state(self.learner)

    def restore(self, tasks: list[Task], state: dict[str, Any]) -> None:
        restore_learner(self.learner, tasks, state, self.device)


class Averaged(Trainee):
    """The twin grows and is post-processed like the learner, but takes no step of its own.

    Its weights follow the learner's as a running average, and it is the one that is evaluated.
    """

    def __init__(self, learner: Learner, twin: Learner, decay: float, device: torch.device) -> None:
        super().__init__(learner, device)
        self.tested, self.all, self._decay = twin, [learner, twin], decay
        self._twins: dict[Any, Phase] = {}

    def phases(self) -> Sequence[Phase | Fit]:
        """Return the learner's phases, with hooks that also run the twin's."""
        self._twins = {}
        return [*map(self._joined, self.learner.phases(), self.tested.phases())]

    def _joined(self, own: Any, twin: Any) -> Phase | Fit:
        if isinstance(own, Fit):
            return replace(own, compute=self._both(own.compute, twin.compute))

        def twins_after_step(*arguments: Any) -> None:
            with kept_modes(twin.model):
                twin.after_step(*arguments)

        self._twins[own.name, own.model] = twin
        choices = (
            own.samples or self.learner.training_samples,
            twin.samples or self.tested.training_samples,
        )
        return replace(
            own,
            samples=self._both(*choices),
            features=own.features and self._both(own.features, twin.features),
            after_step=own.after_step and self._both(own.after_step, twins_after_step),
            after=own.after and self._both(own.after, twin.after),
        )

    def _both(self, own: Hook, twins: Hook) -> Hook:
        def both(*arguments: Any) -> Any:
            with private_randomness(self.device):  # Both draw the same numbers.
                twins(*arguments)
            return own(*arguments)

        return both

    def copies(self, phase: Phase) -> list[Phase]:
        return [phase, replace(self._twins[phase.name, phase.model], schedule=phase.schedule)]

    def average_of(self, phase: Phase) -> WeightAverage:
        (twin := self.copies(phase)[-1]).enter(self.tested)
        return WeightAverage(twin.model, phase.model, self._decay)

    def after_task(self, data: TaskData) -> None:
        self._both(self.learner.after_task, self.tested.after_task)(data)

    def remember(self, data: TaskData) -> None:
        """Give the twin the learner's exemplars, so that averaging stores no further image."""
        learner, twin = self.learner, self.tested
        self._both(learner.remember, twin.remember)(data)
        if isinstance(twin, ExemplarLearner) and isinstance(learner, ExemplarLearner):
            twin.exemplars = list(learner.exemplars)
            if twin.class_means is not None and (memory := twin.memory(data)):
                twin.class_means = class_means(memory, infer(twin.network, memory)[1])

    def state(self) -> dict[str, Any]:
        return super().state() | {"average": learner_state(self.tested)}

    def restore(self, tasks: list[Task], state: dict[str, Any]) -> None:
        super().restore(tasks, state)
        restore_learner(self.tested, tasks, state.get("average", state), self.device)
