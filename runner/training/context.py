"""What the loop holds while it trains, and the services that all of its parts use."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...models.core.state import require_frozen_weights
from ...optimizers import RuleOptimizer
from ...utils.data.task_samples import Scenario
from ...utils.distributed import process_group
from ...utils.modes import undisturbed
from ...utils.seeding import seed_globally
from ..config import Config
from ..store.checkpoints import Checkpoints
from ..store.progress import Progress
from .device.peak_memory import PeakMemory
from .feature_cache import FeatureCache
from .learners import Learners
from .observers import Observer, View
from .plan import PlannedPhase
from .resumable_inference import ResumableInference
from .signals import StopRequest


@dataclass
class RunContext:
    config: Config
    plan: list[PlannedPhase]
    scenario: Scenario
    learners: Learners
    progress: Progress
    #: Of several processes, only the first has them.
    checkpoints: Checkpoints | None
    stop: StopRequest
    memory: PeakMemory
    observers: Sequence[Observer] = ()

    def __post_init__(self) -> None:
        self.learner, self.device = self.learners.learner, self.learners.device
        self.view = View(self.learners.evaluated, self.scenario, self.progress)
        self._clock, self.features = time.perf_counter(), FeatureCache(self.resumable)

    @property
    def position(self) -> int:
        """The place in the plan of the phase at hand."""
        return [phase.task for phase in self.plan].index(self.progress.task) + self.progress.phase

    def resumable(self, *name: Any, outlasts_task: bool = False) -> AbstractContextManager[None]:
        """Within this block, a long pass over images shows its progress and can be stopped."""
        if not self.checkpoints or process_group().world_size > 1:
            return nullcontext()
        folder = self.checkpoints.run_passes if outlasts_task else self.checkpoints.task_passes
        return ResumableInference(folder, self.stop, self.config.machine.checkpoint_seconds).named(
            *name
        )

    def call(self, purpose: str, hook: Callable[..., Any], *arguments: Any) -> Any:
        """Run a learner's hook from a state that does not depend on how it was reached."""
        self.seed(purpose)
        for each in self.learners.all:
            each.eval()
        with torch.no_grad(), self.resumable(*self.name(purpose)):
            result = hook(*arguments)
        self.learners.sync()
        return result

    def save(self, optimizer: RuleOptimizer | None = None) -> None:
        """Write a checkpoint, and stop there if a signal has asked to."""
        require_frozen_weights(self.learner)
        now = time.perf_counter()
        self.progress.seconds, self._clock = self.progress.seconds + now - self._clock, now
        if self.checkpoints:
            if optimizer:
                self.progress.current.optimizer = optimizer.state_dict()
            self.checkpoints.save(self.learners.state(), self.progress)
        self.stop.check()

    def save_is_due(self) -> bool:
        due = self.checkpoints and self.checkpoints.due()
        return bool(self.stop.agreed() or process_group().broadcast(due))

    def notify(
        self, event: Callable[[Observer], None], observers: Sequence[Observer] | None = None
    ) -> None:
        with undisturbed(self.view.learner), self.memory.paused():
            for observer in self.observers if observers is None else observers:
                event(observer)

    def name(self, *purpose: int | str) -> tuple[int | str, ...]:
        return self.config.train_seed, self.progress.task, self.progress.phase, *purpose

    def seed(self, *purpose: int | str) -> None:
        seed_globally(self.device, *self.name(*purpose))

    def clocks(self) -> np.ndarray:
        """Return the time on the wall and the processor's, once the device has caught up."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return np.array([time.perf_counter(), time.process_time()])

    def charge(self, since: np.ndarray) -> None:
        """Add the time since these `clocks` to the phase's, and note its memory."""
        current, (wall, worked) = self.progress.current, (self.clocks() - since).tolist()
        current.seconds += wall
        current.peak_memory_bytes = max(current.peak_memory_bytes, self.memory.bytes)
        if current.processor_seconds is not None:
            current.processor_seconds += sum(process_group().all_gather(worked))
