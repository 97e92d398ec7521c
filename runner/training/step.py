"""One training step, from raw pixels to updated weights, without host synchronisation."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...convs.kernels import Kernels, choose_kernels, use_kernels
from ...models import Phase
from ...optimizers import RuleOptimizer
from ...utils.data import Batch
from ...utils.data.samples import RawBatch
from ...utils.data.transform import Transform


class Step:
    """Trains `phase` on one batch. `fresh` supplies more to a rule that asks for them."""

    def __init__(
        self,
        phase: Phase,
        optimizer: RuleOptimizer,
        transform: Transform,
        bf16: bool = False,
        compiled: bool = False,
        fresh: Callable[[], RawBatch] | None = None,
    ) -> None:
        self.phase, self.optimizer, self._transform = phase, optimizer, transform
        self._bf16, self._compiled, self._fresh = bf16, compiled, fresh
        if phase.gradient_masks:
            optimizer.base.register_step_pre_hook(self._mask_gradients)

    def __call__(self, raw: RawBatch) -> Tensor:
        with use_kernels(self._kernels(raw)):
            batch, calls = self._prepare(raw), 0

            def closure() -> Tensor:
                nonlocal batch, calls
                if calls and self._fresh and self.optimizer.rule.fresh_batches:
                    batch = self._prepare(self._fresh())
                calls += 1
                with self._autocast(raw):
                    return self.phase.evaluate(batch)

            return self.optimizer.step(closure)

    def for_phase(self, phase: Phase) -> "Step":
        """Return a like step on another model, for forward passes."""
        twin = copy.copy(self)
        twin.phase = phase
        return twin

    def forward(self, raw: RawBatch) -> None:
        """Evaluate the loss without training, which moves BatchNorm's statistics alone."""
        with use_kernels(self._kernels(raw)), self._autocast(raw):
            self.phase.evaluate(self._prepare(raw))

    def _kernels(self, raw: RawBatch) -> Kernels:
        # The short last batch has another size in every task, and each would need compiling.
        full = len(raw.labels) == self.phase.schedule.batch_size
        return choose_kernels(self._compiled, raw.pixels.device, recurring_shape=full)

    def _prepare(self, raw: RawBatch) -> Batch:
        with torch.no_grad(), self._autocast(raw):
            return self.phase.prepare(Batch(self._transform(raw.pixels, raw.draws), raw.labels))

    def _autocast(self, raw: RawBatch) -> AbstractContextManager[Any]:
        if not self._bf16:
            return nullcontext()
        # CUDA graphs cannot capture autocast's cache.
        return torch.autocast(raw.pixels.device.type, torch.bfloat16, cache_enabled=False)

    def _mask_gradients(self, *_: object) -> None:
        for parameter, mask in self.phase.gradient_masks.items():
            if parameter.grad is not None:
                parameter.grad.mul_(mask)
