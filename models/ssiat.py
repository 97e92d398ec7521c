"""Semantically shifted incremental adapter tuning."""

from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from ..convs import Backbone
from ..convs.vit import TokenViT
from . import (
    Batch,
    Epochs,
    Fit,
    Network,
    Phase,
    Schedule,
    TaskData,
    Weight,
    cosines,
    features_of,
    frozen_copy,
    register_learner,
)
from .core.pretrained import PretrainedLearner
from .parts.adapters import AdaptedViT, AdapterOptions
from .parts.class_statistics import ClassStatistics, recency
from .parts.reference_keys import adam_as_adamw

#: Vectors that an epoch of the alignment draws for each class, and also its batch size.
_DRAWS = 256


class FixedScaleHead(nn.Module):
    """z_c = s·cos(f, w_c), with new rows from N(0, 0.02²)."""

    def __init__(self, features: int, scale: float) -> None:
        super().__init__()
        self.scale, self.weight = scale, nn.Parameter(torch.zeros(0, features))

    def add_classes(self, count: int) -> None:
        rows = 0.02 * torch.randn(count, self.weight.shape[1])
        self.weight = nn.Parameter(torch.cat([self.weight, rows.to(self.weight)]))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * cosines(features, self.weight)


def drift(means: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Return Σ_i ω_ci·(f̃_i − f_i)/Σ_i ω_ci, with ω_ci = exp(−‖f_i − μ_c‖²/32) + 10⁻⁵."""
    weights = (-torch.cdist(means.double(), before.double()).square() / 32).exp() + 1e-5
    return (F.normalize(weights, 1, 1) @ (after - before).double()).to(means)


@register_learner("ssiat")
class SSIAT(PretrainedLearner):
    """One set of adapters for all tasks, under a head that is realigned (Tan et al., CVPR 2024).

    Adapters and head learn by CE(z[K:] − s·m·onehot(y − K), y − K). Each old class's mean then
    follows the drift of the new images near it, and the head learns on vectors from
    N(s_c·μ_c, Σ_c + 10⁻³·I), where s_c rises from 0.9 to 1 with the task of class c.
    """

    class Options(AdapterOptions):
        init_epochs: Epochs = Field(20, description="Epochs of the first task.")
        inc_epochs: Epochs = Field(10, description="Epochs of later tasks.")
        ca_epochs: int = Field(5, ge=0, description="Epochs of the alignment; 0 skips it.")
        scale: PositiveFloat = Field(20.0, description="s, by which cosines become logits.")
        margin: Weight = Field(0.0, description="m, taken off the true class's cosine in training.")
        ssca: bool = Field(True, description="Let the old classes' means follow the drift.")
        unpaired_drift: bool = Field(
            False, description="Take it from two shuffled, augmented passes, as its authors do."
        )

    default_backbone = "timm:vit_base_patch16_224.augreg_in21k"
    trial_keys = PretrainedLearner.trial_keys | {
        "ffn_num": 4,
        "init_epochs": 200,
        "inc_epochs": 200,
    }
    cflat_phases = ("initial", "main")

    statistics: ClassStatistics
    #: The backbone as the last task left it.
    previous: Backbone
    #: The task that brought each class.
    homes: list[int]

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        return adam_as_adamw(values)

    def before_task(self) -> None:
        if self.task.index == 0:
            adapted = AdaptedViT(TokenViT(self.frozen_backbone()), self.options.ffn_num)
            self.network = Network(
                adapted, FixedScaleHead(adapted.feature_size, self.options.scale)
            )
            self.statistics, self.homes = ClassStatistics(adapted.feature_size, 0, full=True), []
        else:
            self.previous = frozen_copy(self.network.backbone)
        self.network.head.add_classes(self.task.new)
        self.statistics = self.statistics.grown(self.task.total)
        self.homes += [self.task.index] * self.task.new

    def phases(self) -> list[Phase | Fit]:
        options, later = self.options, self.task.index > 0
        schedule = options.schedule(options.inc_epochs if later else options.init_epochs)
        learning = Phase("main" if later else "initial", schedule, self.network, self.loss)
        phases: list[Phase | Fit] = [learning, Phase.fit("statistics", self.measure)]
        if not (later and options.ca_epochs):
            return phases
        alignment = Phase(
            "alignment",
            Schedule(options.ca_epochs, options.init_lr, options.weight_decay, _DRAWS, "cosine"),
            self.network.head,
            expected_images=_DRAWS * self.task.total,
            features=lambda _: self.statistics.draw(_DRAWS, 1e-3, recency(self.homes)),
            redraw=True,
        )
        return [*phases, alignment]

    def loss(self, batch: Batch) -> Tensor:
        first, margin = self.task.first_taught, self.options.scale * self.options.margin
        logits, labels = self.network(batch.images).logits[:, first:], batch.labels - first
        return F.cross_entropy(logits - margin * F.one_hot(labels, logits.shape[1]), labels)

    def measure(self, data: TaskData) -> None:
        features = features_of(self.network.backbone, data.new)
        if self.task.index and self.options.ssca:
            if self.options.unpaired_drift:
                pair = [
                    self.shuffled(part, data) for part in (self.previous, self.network.backbone)
                ]
            else:
                pair = [features_of(self.previous, data.new), features]
            old = self.statistics.means[: self.task.known]
            old += drift(old, *pair)
        self.statistics.add(features, data.new.labels)

    def shuffled(self, backbone: Backbone, data: TaskData) -> Tensor:
        batches = data.new.training_batches(self.options.batch_size)
        return torch.cat([backbone(batch.images) for batch in batches])
