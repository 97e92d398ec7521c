"""Elastic weight consolidation."""

from collections.abc import Mapping

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from . import (
    Batch,
    Learner,
    StandardOptions,
    TaskData,
    Weight,
    batch_gradients,
    named_sum,
    new_class_cross_entropy,
    register_learner,
)


def as_vector(tensors: Mapping[str, Tensor]) -> Tensor:
    """Join the backbone's tensors, then the head row by row, so that new classes only append."""
    rows = torch.cat([tensors["head.weight"], tensors["head.bias"][:, None]], 1)
    backbone = [tensor for name, tensor in tensors.items() if name.startswith("backbone.")]
    return torch.cat([tensor.flatten() for tensor in (*backbone, rows)])


@register_learner("ewc")
class EWC(Learner):
    """A pull towards the old weights: L = CE(z[K:], y − K) + λ/2·Σ F·(θ − θ*)² (Kirkpatrick, 2017).

    As in PyCIL, F is the capped mean of squared batch gradients, and after each task
    F ← (K/C)·F + (1 − K/C)·F_new.
    """

    class Options(StandardOptions):
        defaults = {"epochs": 180, "milestones": [70, 120, 150]}

        lamda: Weight = Field(1000.0, description="Weight λ of the penalty.")
        fishermax: PositiveFloat = Field(1e-4, description="Cap on each entry of F.")

    def before_task(self) -> None:
        super().before_task()
        if self.task.index == 0:
            self.fisher, self.anchor = torch.zeros(0), torch.zeros(0)

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(batch.images).logits
        drift = as_vector(dict(self.network.named_parameters()))[: len(self.anchor)] - self.anchor
        penalty = self.options.lamda / 2 * (self.fisher * drift.square()).sum()
        learned = new_class_cross_entropy(logits, batch.labels, self.task)
        return named_sum(classification=learned, penalty=penalty)

    def after_task(self, data: TaskData) -> None:
        self.anchor = as_vector(dict(self.network.named_parameters()))
        # Train mode, as in PyCIL, so this pass also moves BatchNorm's statistics.
        self.network.train()
        total, count = torch.zeros_like(self.anchor), 0
        for gradient in batch_gradients(
            self.network, super().loss, data.new, self.options.batch_size
        ):
            total, count = total + as_vector(gradient).square(), count + 1
        fisher = (total / count).clamp_max(self.options.fishermax)
        fisher[: len(self.fisher)].lerp_(self.fisher, self.task.old_share)
        self.fisher = fisher
