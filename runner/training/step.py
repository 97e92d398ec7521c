"""One training step, from raw pixels to updated weights, without host synchronisation."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...convs.kernels import choose_kernels, use_kernels
from ...models.core.phase import Phase
from ...models.core.smoothing import LabelSmoothing
from ...models.core.step import Notes, by_parameter, joined, taking_notes
from ...optimizers import RuleOptimizer
from ...optimizers.vectors import copy_all
from ...utils.data.samples import Batch, RawBatch
from ...utils.data.transform import Transform
from ...utils.distributed import SINGLE_PROCESS, using_group
from ...utils.logs import log
from ...utils.modes import kept_modes
from .distributed.batch_split import BatchSplit
from .distributed.micro_batches import MicroBatches
from .loader import HookedBatch, begin, whole_size


class Step:
    """Trains `phase` on one batch, in the micro-batches of `split` if there is one.

    The rule's direction passes through the phase's `direction`, its masks, clipping, the base
    optimizer and the phase's `update`. `fresh` supplies more batches to a rule that asks for them.
    """

    def __init__(
        self,
        phase: Phase,
        optimizer: RuleOptimizer,
        transform: Transform,
        bf16: bool = False,
        compiled: bool = False,
        fresh: Callable[[], RawBatch] | None = None,
        clip_norm: float | None = None,
        label_smoothing: float = 0.0,
        split: BatchSplit | None = None,
    ) -> None:
        self.phase, self.optimizer, self._transform = phase, optimizer, transform
        self._bf16, self._compiled, self._clip_norm, self._split = bf16, compiled, clip_norm, split
        self._fresh = fresh if optimizer.rule.fresh_batches else None
        self._smoothing = LabelSmoothing(label_smoothing) if label_smoothing else None
        #: The named terms of the latest step's loss.
        self.terms: dict[str, Tensor] = {}
        self._parameters, self._before = phase.parameters(), torch.zeros(0)
        self._batch: Batch | None = None
        #: Undoes a hook's changes of mode. Finding the modules anew would outlast a small step.
        self.modes: kept_modes | None = kept_modes(phase.model)
        self._notes: Callable[[], Notes] = Notes

    @property
    def obstacle(self) -> str | None:
        """Say why no recording of a step can stand for the next one, if that is so."""
        obstacles = {
            "takes its batch in micro-batches": self._split,
            "runs the learner's step hooks": self.phase.has_hooks,
            "has batches of varying size": self.phase.varying_shapes,
        }
        return next((text for text, present in obstacles.items() if present), None)

    def __call__(self, raw: RawBatch) -> Tensor:
        with self._kernels(raw), self._privately(), self._base_hooks():
            passes = self._passes(raw)
            self._notes = cache(passes.notes) if self._split else passes.notes
            self._batch = passes.whole() if self.phase.direction or self.phase.update else None
            loss = self.optimizer.step(passes)
        notes, self._notes = self._notes(), Notes
        self.terms = notes.terms
        if isinstance(raw, HookedBatch):
            raw.context.outputs = notes.outputs
        return loss

    def for_phase(self, phase: Phase) -> "Step":
        """Return a like step on another model, for forward passes."""
        twin = copy.copy(self)
        twin.phase, twin.modes = phase, None
        return twin

    def forward(self, raw: RawBatch) -> None:
        """Evaluate the loss without training, which moves BatchNorm's statistics alone."""
        # The caller changes BatchNorm's momentum for each batch, and each would need compiling.
        with self._kernels(raw, recurring=False), self._privately():
            self._passes(raw).forward()

    def _passes(self, raw: RawBatch) -> "WholeBatch | MicroBatches":
        split = self._split
        return (
            MicroBatches(self, raw, self._fresh, split)
            if split
            else WholeBatch(self, raw, self._fresh)
        )

    def begin(self, raw: RawBatch) -> Batch:
        with torch.no_grad(), self._autocast(raw.labels):
            return begin(self.phase, self._transform, raw, self.modes)

    def prepare(self, batch: Batch) -> Batch:
        if not self.phase.constants:
            return batch
        with torch.no_grad(), self._autocast(batch.labels):
            return self.phase.prepare(batch)

    def loss(self, batch: Batch, notes: Notes | None) -> Tensor:
        with self._autocast(batch.labels), taking_notes(notes), self._smoothing or nullcontext():
            loss = self.phase.evaluate(batch)
        if self._smoothing and not self._smoothing.applied:
            self._smoothing = None
            log.warning(
                "label_smoothing has no effect in phase %s, whose loss has no cross-entropy "
                "against labels.",
                self.phase.name,
            )
        return loss

    def _privately(self) -> AbstractContextManager[None]:
        """Processes have different images, so nothing within a step may count on the others."""
        return using_group(SINGLE_PROCESS) if self._split else nullcontext()

    def _kernels(self, raw: RawBatch, recurring: bool = True) -> AbstractContextManager[None]:
        # The short last batch has another size in every task, and each would need compiling.
        full = whole_size(raw) == self.phase.schedule.batch_size
        recurring &= full and not self.phase.varying_shapes
        return use_kernels(choose_kernels(self._compiled, raw.pixels.device, recurring))

    def _autocast(self, beside: Tensor) -> AbstractContextManager[Any]:
        if not self._bf16:
            return nullcontext()
        # CUDA graphs cannot capture autocast's cache.
        return torch.autocast(beside.device.type, torch.bfloat16, cache_enabled=False)

    def _base_hooks(self) -> ExitStack:
        """Hooks that stayed would form a cycle, and keep a finished phase's momentum in memory."""
        phase, base, hooks = self.phase, self.optimizer.base, ExitStack()
        if phase.direction or phase.gradient_masks or self._clip_norm or phase.update:
            hooks.enter_context(base.register_step_pre_hook(self._before_base))
        if phase.update:
            hooks.enter_context(base.register_step_post_hook(self._after_base))
        return hooks

    def _noted(self) -> AbstractContextManager[None]:
        return taking_notes(Notes(outputs=dict(self._notes().outputs)))

    @torch.no_grad()
    def _before_base(self, *_: object) -> None:
        if self.phase.direction and self._batch:
            parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
            with self._noted():
                found = self.phase.direction(joined(parts), self._batch)
            for parameter, part in by_parameter(found).items():
                # A parameter that nothing reaches is spared weight decay, as in a plain step.
                if parameter.grad is not None:
                    parameter.grad.copy_(part)
                elif part.any():
                    parameter.grad = torch.empty_like(parameter).copy_(part)
        for parameter, mask in self.phase.gradient_masks.items():
            if parameter.grad is not None:
                parameter.grad.mul_(mask)
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters, self._clip_norm)
        if self.phase.update:
            self._before = joined(self._parameters)

    @torch.no_grad()
    def _after_base(self, *_: object) -> None:
        assert self.phase.update and self._batch
        with self._noted():
            change = self.phase.update(joined(self._parameters) - self._before, self._batch)
        copy_all(self._parameters, list(by_parameter(self._before + change).values()))


class WholeBatch:
    """A batch in one piece, as the closure that a rule calls in each of its passes."""

    def __init__(self, step: Step, raw: RawBatch, fresh: Callable[[], RawBatch] | None) -> None:
        self._step, self._fresh, self._notes, self._calls = step, fresh, Notes(), 0
        self._batch = step.prepare(step.begin(raw))

    def __call__(self) -> Tensor:
        if self._calls and self._fresh:
            self._batch = self._step.prepare(self._step.begin(self._fresh()))
        self._calls += 1
        return self._step.loss(self._batch, self._notes if self._calls == 1 else None)

    def whole(self) -> Batch:
        return self._batch

    def forward(self) -> None:
        self()

    def notes(self) -> Notes:
        return self._notes
