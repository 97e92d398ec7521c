"""What the loop holds while it trains, and the services that all of its parts use."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ...models import Learner
from ...models.core.state import place_attributes
from ...optimizers import RuleOptimizer
from ...utils.data.scenario import Scenario
from ...utils.modes import undisturbed
from ...utils.seeding import seed_globally
from ...utils.team import team
from ..config import Config
from ..store.checkpoints import Checkpoints
from ..store.progress import Progress
from .agreement import keep_alike
from .feature_cache import FeatureCache
from .long_passes import LongPasses
from .observers import Observer, View
from .plan import PlannedPhase
from .sharing import SharedPhases, TeamPhases
from .signals import StopRequest


@dataclass
class RunContext:
    config: Config
    plan: list[PlannedPhase]
    scenario: Scenario
    learner: Learner
    progress: Progress
    device: torch.device
    #: Of several processes, only the first has them.
    checkpoints: Checkpoints | None
    stop: StopRequest
    observers: Sequence[Observer] = ()
    shared: SharedPhases | TeamPhases | None = None
    #: A twin that grows and is post-processed like the learner, but whose weights only follow the
    #: learner's as a running average. It is the one that is evaluated.
    average: Learner | None = None

    def __post_init__(self) -> None:
        self.learners = [self.learner, *([self.average] if self.average else [])]
        self.view = View(self.learners[-1], self.scenario, self.progress)
        self._clock, self.features = time.perf_counter(), FeatureCache(self.resumable)

    def resumable(self, *name: Any) -> AbstractContextManager[None]:
        """Within this block, a long pass over images shows its progress and can be stopped."""
        if not self.checkpoints or team().size > 1:
            return nullcontext()
        seconds = self.config.machine.checkpoint_seconds
        return LongPasses(self.checkpoints.passes, self.stop, seconds).named(*name)

    def call(self, purpose: str, hook: Any, *arguments: Any) -> Any:
        """Run a learner's hook from a state that does not depend on how it was reached."""
        self.seed(purpose)
        for each in self.learners:
            each.eval()
        with torch.no_grad(), self.resumable(*self.name(purpose)):
            result = hook(*arguments)
        for each in self.learners:
            place_attributes(each, self.device)
        self.keep_alike()
        return result

    def save(self, optimizer: RuleOptimizer | None) -> None:
        """Write a checkpoint, and stop there if a signal has asked to."""
        now = time.perf_counter()
        self.progress.seconds, self._clock = self.progress.seconds + now - self._clock, now
        if self.checkpoints:
            self.progress.current.optimizer = optimizer.state_dict() if optimizer else None
            self.checkpoints.save(self.learner, self.progress, self.average)
        self.stop.check()

    def keep_alike(self) -> None:
        for each in self.learners:
            keep_alike(each)

    def notify(
        self, event: Callable[[Observer], None], observers: Sequence[Observer] | None = None
    ) -> None:
        with undisturbed(self.view.learner):
            for observer in self.observers if observers is None else observers:
                event(observer)

    def name(self, *purpose: int | str) -> tuple[int | str, ...]:
        return self.config.train_seed, self.progress.task, self.progress.phase, *purpose

    def seed(self, *purpose: int | str) -> None:
        seed_globally(self.device, *self.name(*purpose))

    def synchronised_time(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()
