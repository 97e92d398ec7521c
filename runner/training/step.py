"""One training step, from raw pixels to updated weights, without host synchronisation."""

import copy
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...convs.kernels import Kernels, choose_kernels, use_kernels
from ...models import Phase
from ...models.core.step import Notes, taking_notes
from ...optimizers import ParameterSpace, RuleOptimizer
from ...utils.data import Batch
from ...utils.data.samples import RawBatch
from ...utils.data.transform import Transform
from ...utils.modes import kept_modes
from .feed import HookedBatch, whole_size
from .smoothing import LabelSmoothing

log = logging.getLogger("flad")


class Step:
    """Trains `phase` on one batch. `fresh` supplies more to a rule that asks for them.

    The rule's direction passes through the phase's `direction`, its masks, and clipping.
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
    ) -> None:
        self.phase, self.optimizer, self._transform = phase, optimizer, transform
        self._bf16, self._compiled, self._fresh = bf16, compiled, fresh
        self._clip_norm = clip_norm
        self._smoothing = LabelSmoothing(label_smoothing) if label_smoothing else None
        #: The named terms of the latest step's loss.
        self.terms: dict[str, Tensor] = {}
        self._batch: Batch | None = None
        self._parameters = [p for group in phase.parameter_groups() for p in group["params"]]
        for wanted, change in (
            (phase.direction, self._redirect),
            (phase.gradient_masks, self._mask_gradients),
            (clip_norm, self._clip),
        ):
            if wanted:
                optimizer.base.register_step_pre_hook(change)

    @property
    def obstacle(self) -> str | None:
        """Say why no recording of a step can stand for the next one, if that is so."""
        if self.phase.has_hooks:
            return "runs the learner's step hooks"
        if self.phase.varying_shapes:
            return "has batches of varying size"
        return "augments images on the CPU" if self._transform.on_host else None

    def __call__(self, raw: RawBatch) -> Tensor:
        with use_kernels(self._kernels(raw)):
            batch, notes, calls = self._prepare(raw), Notes(), 0
            self._batch = batch if self.phase.direction else None

            def closure() -> Tensor:
                nonlocal batch, calls
                if calls and self._fresh and self.optimizer.rule.fresh_batches:
                    batch = self._prepare(self._fresh())
                calls += 1
                with self._autocast(raw), taking_notes(notes if calls == 1 else None):
                    return self._evaluate(batch)

            loss = self.optimizer.step(closure)
        self.terms = notes.terms
        if isinstance(raw, HookedBatch):
            raw.context.outputs = notes.outputs
        return loss

    def for_phase(self, phase: Phase) -> "Step":
        """Return a like step on another model, for forward passes."""
        twin = copy.copy(self)
        twin.phase = phase
        return twin

    def forward(self, raw: RawBatch) -> None:
        """Evaluate the loss without training, which moves BatchNorm's statistics alone."""
        with use_kernels(self._kernels(raw)), self._autocast(raw):
            self.phase.evaluate(self._prepare(raw))

    def _evaluate(self, batch: Batch) -> Tensor:
        if not self._smoothing:
            return self.phase.evaluate(batch)
        with self._smoothing:
            loss = self.phase.evaluate(batch)
        if not self._smoothing.applied:
            self._smoothing = None
            log.warning(
                "label_smoothing has no effect in phase %s, whose loss has no cross-entropy "
                "against labels.",
                self.phase.name,
            )
        return loss

    def _kernels(self, raw: RawBatch) -> Kernels:
        # The short last batch has another size in every task, and each would need compiling.
        full = whole_size(raw) == self.phase.schedule.batch_size
        recurring = full and not self.phase.varying_shapes
        return choose_kernels(self._compiled, raw.pixels.device, recurring_shape=recurring)

    def _prepare(self, raw: RawBatch) -> Batch:
        with torch.no_grad(), self._autocast(raw):
            return prepare(self.phase, self._transform, raw)

    def _autocast(self, raw: RawBatch) -> AbstractContextManager[Any]:
        if not self._bf16:
            return nullcontext()
        # CUDA graphs cannot capture autocast's cache.
        return torch.autocast(raw.pixels.device.type, torch.bfloat16, cache_enabled=False)

    @torch.no_grad()
    def _redirect(self, *_: object) -> None:
        assert self.phase.direction and self._batch
        space = ParameterSpace(self._parameters)
        found = space.flatten([p.grad for p in self._parameters])
        parts = space.split(self.phase.direction(found, self._batch).to(found))
        for parameter, part in zip(self._parameters, parts, strict=True):
            # A parameter that nothing reaches is spared weight decay, as in a plain step.
            if parameter.grad is not None or part.any():
                parameter.grad = part.to(parameter.dtype)

    def _mask_gradients(self, *_: object) -> None:
        for parameter, mask in self.phase.gradient_masks.items():
            if parameter.grad is not None:
                parameter.grad.mul_(mask)

    def _clip(self, *_: object) -> None:
        assert self._clip_norm
        torch.nn.utils.clip_grad_norm_(self._parameters, self._clip_norm)


def prepare(phase: Phase, transform: Transform, raw: RawBatch) -> Batch:
    """Return the batch as the phase's loss gets it. Call it without gradients."""
    return phase.prepare(begin(phase, transform, raw))


def begin(phase: Phase, transform: Transform, raw: RawBatch) -> Batch:
    """Augment the batch, and run the phase's `before_step` on it."""
    batch = Batch(transform(raw.pixels, raw.draws), raw.labels)
    if isinstance(raw, HookedBatch):
        raw.context.batch = batch
        if phase.before_step:
            with kept_modes(phase.model):
                batch = batch._replace(constants=phase.before_step(raw.context))
            raw.context.batch = batch
    return batch
