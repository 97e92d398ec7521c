"""A learner with an EMA model, which averages its weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...models.core.base import Learner
from ...models.core.exemplars import ExemplarLearner, class_means
from ...models.core.network import infer
from ...models.core.phase import Fit, Phase
from ...models.core.state import learner_state, restore_learner
from ...models.core.task_data import TaskData
from ...optimizers import WeightAverage
from ...utils.data import Task
from ...utils.modes import kept_modes
from ...utils.seeding import private_randomness
from .learners import Learners

Hook = Callable[..., Any]


class LearnersWithEMA(Learners):
    """The EMA model grows and is post-processed like the learner, but takes no step of its own.

    Its weights follow the learner's as a running average, and it is the one that is evaluated.
    """

    def __init__(self, learner: Learner, ema: Learner, decay: float, device: torch.device) -> None:
        super().__init__(learner, device)
        self.evaluated, self.all, self._decay = ema, [learner, ema], decay
        self._ema_phases: dict[Any, Phase] = {}

    def phases(self) -> Sequence[Phase | Fit]:
        """Return the learner's phases, with hooks that also run the EMA model's."""
        self._ema_phases = {}
        return [*map(self._joined, self.learner.phases(), self.evaluated.phases())]

    def _joined(self, own: Any, ema: Any) -> Phase | Fit:
        if isinstance(own, Fit):
            return replace(own, compute=self._both(own.compute, ema.compute))

        def ema_after_step(*arguments: Any) -> None:
            with kept_modes(ema.model):
                ema.after_step(*arguments)

        self._ema_phases[own.name, own.model] = ema
        choices = (
            own.samples or self.learner.training_samples,
            ema.samples or self.evaluated.training_samples,
        )
        return replace(
            own,
            samples=self._both(*choices),
            features=own.features and self._both(own.features, ema.features),
            after_step=own.after_step and self._both(own.after_step, ema_after_step),
            after=own.after and self._both(own.after, ema.after),
        )

    def _both(self, own: Hook, emas: Hook) -> Hook:
        def both(*arguments: Any) -> Any:
            with private_randomness(self.device):  # Both draw the same numbers.
                emas(*arguments)
            return own(*arguments)

        return both

    def copies(self, phase: Phase) -> list[Phase]:
        return [phase, replace(self._ema_phases[phase.name, phase.model], schedule=phase.schedule)]

    def average_of(self, phase: Phase) -> WeightAverage:
        (ema := self.copies(phase)[-1]).enter(self.evaluated)
        return WeightAverage(ema.model, phase.model, self._decay)

    def after_task(self, data: TaskData) -> None:
        self._both(self.learner.after_task, self.evaluated.after_task)(data)

    def remember(self, data: TaskData) -> None:
        """Give the EMA model the learner's exemplars, so that it stores no further image."""
        learner, ema = self.learner, self.evaluated
        self._both(learner.remember, ema.remember)(data)
        if isinstance(ema, ExemplarLearner) and isinstance(learner, ExemplarLearner):
            ema.exemplars = list(learner.exemplars)
            if ema.class_means is not None and (memory := ema.memory(data)):
                ema.class_means = class_means(memory, infer(ema.network, memory)[1])

    def state(self) -> dict[str, Any]:
        return super().state() | {"average": learner_state(self.evaluated)}

    def restore(self, tasks: list[Task], state: dict[str, Any]) -> None:
        super().restore(tasks, state)
        restore_learner(self.evaluated, tasks, state.get("average", state), self.device)
