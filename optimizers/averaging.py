"""Averages that follow a model: of its weights, and of its BatchNorm statistics."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .vectors import copy_all

Item = TypeVar("Item")


class WeightAverage:
    """Makes `model` follow `source`: w̄ ← decay·w̄ + (1 − decay)·w, for the buffers too.

    Training never reads w̄ (Soutif-Cormerais et al., CoLLAs 2023).
    """

    def __init__(self, model: nn.Module, source: nn.Module, decay: float) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"average_decay must be at least 0 and below 1, not {decay}.")
        self.model, self.decay, self._source = model, decay, source

    def tensors(self) -> list[Tensor]:
        return _tensors(self.model)

    def update(self) -> None:
        pairs = list(zip(self.tensors(), _tensors(self._source), strict=True))
        real = [pair for pair in pairs if pair[0].is_floating_point()]
        counts = [pair for pair in pairs if not pair[0].is_floating_point()]
        torch._foreach_lerp_([own for own, _ in real], [new for _, new in real], 1 - self.decay)
        copy_all([own for own, _ in counts], [new for _, new in counts])


def _tensors(model: nn.Module) -> list[Tensor]:
    return [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]


def refresh_statistics(
    model: nn.Module, batches: Iterable[Item], forward: Callable[[Item], object]
) -> int:
    """Set the running statistics of BatchNorm layers in train mode to their mean over `batches`.

    `forward(batch)` runs the model. Returns the number of forward passes.
    """
    momenta = {m: m.momentum for m in model.modules() if isinstance(m, _BatchNorm) and m.training}
    count = 0
    try:
        for count, batch in enumerate(batches if momenta else (), 1):
            for layer in momenta:
                layer.momentum = 1 / count
            forward(batch)
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
    return count
