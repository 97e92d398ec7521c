"""Experience replay with asymmetric cross-entropy."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from . import (
    Batch,
    ReservoirLearner,
    ScaledCosineHead,
    StepContext,
    named_sum,
    register_learner,
    row_norms,
)


class FixedScaleHead(ScaledCosineHead):
    """z_c = 10·cos(f, w_c), with 1e-5 added to both norms."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features, classes)
        del self.sigma
        self.register_buffer("sigma", torch.tensor([10.0]))

    def forward(self, features: Tensor) -> Tensor:
        rows, weights = (v / (row_norms(v)[:, None] + 1e-5) for v in (features, self.weight))
        return self.sigma * F.linear(rows, weights)


@register_learner("er_ace")
class ERACE(ReservoirLearner):
    """Replay in which new images do not push old classes away (Caccia et al., ICLR 2022).

    L = CE(z[S], y) + CE(z(x₁), y₁). S has the classes in the new batch and those still to come.
    """

    class Options(ReservoirLearner.Options):
        former_defaults = {"mask_latest": False}

        use_custom_classifier: bool = Field(True, description="A cosine head, not a linear one.")
        task_free: bool = Field(False, description="Mask and replay in the first task too.")
        mask_latest: bool = Field(
            True, description="Also mask the highest class so far when it is absent from a batch."
        )

    def before_task(self) -> None:
        super().before_task()
        if self.task.index == 0:
            self.highest_label = 0

    def new_head(self, features: int) -> nn.Module:
        if self.options.use_custom_classifier:
            return FixedScaleHead(features, self.task.planned_classes)
        return super().new_head(features)

    def before_step(self, step: StepContext) -> tuple[Tensor, Batch | None]:
        """Return S, as rising class numbers, and a replayed batch."""
        labels = step.batch.labels
        self.highest_label = max(self.highest_label, int(labels.max()))
        classes = torch.arange(self.task.planned_classes, device=labels.device)
        if not (self.task.index or self.options.task_free):
            return classes, None
        unmasked = classes >= self.highest_label + self.options.mask_latest
        return classes[unmasked | torch.isin(classes, labels)], super().before_step(step)

    def loss(self, batch: Batch) -> Tensor:
        classes, replayed = batch.constants
        logits = self.all_logits(batch.images)[:, classes]
        new = F.cross_entropy(logits, torch.searchsorted(classes, batch.labels))
        if replayed is None:
            return named_sum(new=new)
        old = F.cross_entropy(self.all_logits(replayed.images), replayed.labels)
        return named_sum(new=new, old=old)
