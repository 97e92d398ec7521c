"""Warnings for habits from ordinary training loops that these optimizers cannot serve."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor


class Habits:
    """Watches one optimizer's steps, and gives each warning once."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._left: dict[Tensor, int] = {}

    def after_step(self, parameters: Sequence[Tensor]) -> None:
        """Note the gradients that the step leaves behind, to tell them from the caller's."""
        self._left = {p.grad: p.grad._version for p in parameters if p.grad is not None}

    def before_step(self, parameters: Sequence[Tensor], scaled: bool, alone: bool) -> None:
        """`alone` says that the step takes gradients which no other process will hear of."""
        left, self._left = self._left, {}
        gradients = (p.grad for p in parameters if p.grad is not None)
        if scaled:
            self._warn(
                "GradScaler cannot unscale the gradients that this optimizer takes itself. If the "
                "closure returns scaler.scale(loss), the step is too long by that scale. Return "
                "the plain loss, and use bfloat16 autocast, which needs no scaler."
            )
        elif any(left.get(g) != g._version and g.abs().sum() != 0 for g in gradients):
            self._warn(
                "The gradients of a backward() before step() are dropped, so accumulating or "
                "clipping them has no effect. Put the whole loss into the closure, or give "
                "step() a list of closures to accumulate."
            )
        if alone and _one_of_several_processes():
            self._warn(
                "This optimizer was not given a DistributedDataParallel model, so each process "
                "follows its own batches. To train them as one, create it from the wrapped model."
            )

    def _warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=5)


def _one_of_several_processes() -> bool:
    group = torch.distributed
    return group.is_available() and group.is_initialized() and group.get_world_size() > 1
