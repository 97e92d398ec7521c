"""TEEN."""

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from ..convs import Backbone
from . import (
    Fit,
    Learner,
    LearnerOptions,
    LearningRate,
    Phase,
    PrototypeHead,
    Schedule,
    TaskData,
    Weight,
    cosines,
    features_of,
    register_learner,
)


class CalibratedHead(PrototypeHead):
    """It keeps the prototypes as they were measured, and classifies by the calibrated ones."""

    shifts: Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features, classes)
        self.register_buffer("shifts", torch.zeros(classes, features))

    def forward(self, features: Tensor) -> Tensor:
        return self.sigma * cosines(features, self.weight + self.shifts)


@register_learner("teen")
class TEEN(Learner):
    """Few-shot prototypes that are moved towards similar base ones (Wang et al., NeurIPS 2023).

    The backbone learns the first task by CE on a cosine head, and is then frozen. With B the base
    classes' unit prototypes, a later class gets (1 − α)·unit(μ) + α·unit(softmax(τ·cos(μ, B))·B).
    """

    class Options(LearnerOptions):
        defaults = {"batch_size": 256}

        init_epoch: int = Field(600, ge=0, description="Epochs of the first task; 0 skips them.")
        init_lr: LearningRate = Field(0.1, description="Their first rate, on a cosine schedule.")
        init_weight_decay: Weight = Field(5e-4, description="Their weight decay.")
        temperature: PositiveFloat = Field(16.0, description="The fixed scale of the logits.")
        softmax_t: Weight = Field(16.0, description="How sharply τ picks similar base classes.")
        shift_weight: float = Field(0.1, ge=0, le=1, description="Their share α of a prototype.")

        def switched_off(self) -> dict[str, str]:
            unused = () if self.init_epoch else ("init_lr", "init_weight_decay", "batch_size")
            return dict.fromkeys(unused, "init_epoch is 0")

    default_backbone = "resnet20_b"
    optimizer_defaults = {"nesterov": True}
    needs_new_classes = "it calibrates new classes by the first task's"
    listed_under = "a frozen backbone"

    def new_head(self, features: int) -> nn.Module:
        self.base_classes = self.task.total
        return CalibratedHead(features, self.task.total)

    def before_task(self) -> None:
        super().before_task()
        self.network.head.sigma.fill_(self.options.temperature).requires_grad_(False)

    def phases(self) -> list[Phase | Fit]:
        options, prototypes = self.options, Fit("prototypes", self.calibrate)
        if self.task.index or not options.init_epoch:
            return [prototypes]
        basics = options.init_epoch, options.init_lr, options.init_weight_decay, options.batch_size
        return [Phase("initial", Schedule(*basics, "cosine"), self.network), prototypes]

    def calibrate(self, data: TaskData) -> None:
        head, first, share = self.network.head, self.base_classes, self.options.shift_weight
        head.imprint(features_of(self.network.backbone, data.new), data.new.labels)
        base, novel = F.normalize(head.weight[:first]), F.normalize(head.weight[first:])
        borrowed = F.normalize((self.options.softmax_t * novel @ base.T).softmax(1) @ base)
        head.shifts[first:] = novel.lerp(borrowed, share) - head.weight[first:]

    def feature_parts(self) -> list[Backbone]:
        return [self.network.backbone]
