"""Continual Fisher-weighted model averaging."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from ..convs import FrozenBackbone
from . import Batch, Network, TaskData, batch_gradients, features_of, frozen_copy, register_learner
from .parts.reference_keys import as_in_pilot
from .slca import SLCA

_LARGEST_FISHER = 1e-4


def merged(old: Tensor, new: Tensor, old_fisher: Tensor, fisher: Tensor, share: float) -> Tensor:
    """((1 − λ)·F′·θ′ + λ·F·θ)/((1 − λ)·F′ + λ·F), or (1 − λ)·θ′ + λ·θ where that is 0/0."""
    total = (1 - share) * old_fisher + share * fisher
    return old.lerp(new, torch.where(total > 0, share * fisher / total, share))


@register_learner("cofima")
class CoFiMA(SLCA):
    """SLCA, `merged` with the last task's model before the alignment (Marouf et al., ECCV 2024).

    F is the mean over batches of the squared gradient of CE(z, y), capped at 10⁻⁴. The old heads
    take the plain average, which only sets where the alignment starts.
    """

    class Options(SLCA.Options):
        wt_lambda: float = Field(0.4, ge=0, le=1, description="λ, the new model's share.")
        fisher_weighting: bool = Field(True, description="False takes the plain average.")
        shrink_new_head: bool = Field(
            False, description="Multiply the new head by its F before the alignment, as PILOT does."
        )

    #: The model that was tested after the last task, and that task's F.
    previous: Network
    fisher: dict[str, Tensor]

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return as_in_pilot(super().translate_keys(values), shrink_new_head=True)

    def before_task(self) -> None:
        if self.task.index:
            self.previous = frozen_copy(self.network)
        else:
            self.fisher = {}
        super().before_task()

    def measure(self, data: TaskData) -> None:
        self.unaligned.load_state_dict(self.network.head.state_dict())
        fisher = self.importance(data) if self.options.fisher_weighting else {}
        if self.task.index:
            self.merge(fisher)
        self.fisher = {name: f for name, f in fisher.items() if name.startswith("backbone.")}
        self.statistics.add(features_of(self.network.backbone, data.new), data.new.labels)

    def importance(self, data: TaskData) -> dict[str, Tensor]:
        def loss(batch: Batch) -> Tensor:
            return F.cross_entropy(self.network(batch.images).logits, batch.labels)

        sums = {name: torch.zeros_like(p) for name, p in self.network.named_parameters()}
        count = 0
        for gradients in batch_gradients(self.network, loss, data.new, self.options.batch_size):
            count += 1
            for name, gradient in gradients.items():
                sums[name].addcmul_(gradient, gradient)
        return {name: total.div_(count).clamp_max_(_LARGEST_FISHER) for name, total in sums.items()}

    def merge(self, fisher: dict[str, Tensor]) -> None:
        old, share = dict(self.previous.named_parameters()), self.options.wt_lambda
        frozen = isinstance(self.network.backbone, FrozenBackbone)
        for name, weight in self.network.named_parameters():
            if frozen and name.startswith("backbone."):
                continue
            if name in self.fisher and fisher:
                weight.copy_(merged(old[name], weight, self.fisher[name], fisher[name], share))
            elif name in old:
                weight.lerp_(old[name], 1 - share)
            elif fisher and self.options.shrink_new_head:
                weight.mul_(fisher[name])
