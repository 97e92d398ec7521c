"""LUCIR."""

import math
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from . import (
    Batch,
    CosineHead,
    ExemplarLearner,
    Phase,
    Weight,
    cosines,
    named_sum,
    register_learner,
)


@register_learner("lucir")
class LUCIR(ExemplarLearner):
    """A cosine head, kept features and a margin for old classes (Hou et al., CVPR 2019).

    L = CE + λ·√(K/N)·(1 − cos(f, f′)) + λ_m·L_margin. With s the cosines to the head's rows,
    L_margin is the mean of max(0, m − s_y + s_c) over the exemplars and their k nearest new
    classes c. The old rows are frozen. This follows FACIL's code, which does not imprint new rows.
    """

    class Options(ExemplarLearner.Options):
        defaults = {
            **{"init_epoch": 160, "init_milestones": [80, 120]},
            **{"epochs": 160, "milestones": [80, 120], "weight_decay": 5e-4},
        }

        lamda: Weight = Field(5.0, description="Weight λ of the feature term.")
        margin_weight: Weight = Field(1.0, description="Weight λ_m of the margin term.")
        margin: Weight = Field(0.5, description="The margin m between cosines.")
        hard_negatives: int = Field(2, ge=1, description="How many new classes k it is kept to.")

    default_backbone = "cosine_resnet32"
    needs_new_classes = "its margin sets old classes apart from new ones"
    distils = True

    def new_head(self, features: int) -> nn.Module:
        return CosineHead(features, self.task.total, proxies=1)

    def grow(self) -> None:
        self.network.head.add_classes(self.task.new)
        # In an extension, old classes may have more images to learn from.
        self.network.head.old.requires_grad_(bool(self.task.revisited))

    def phases(self) -> list[Phase]:
        # The margin term is a mean over the batch's exemplars alone.
        return [replace(self.usual_phase(), whole_batch=self.task.index > 0)]

    def constants(self, batch: Batch) -> Tensor:
        return F.normalize(self.teacher(batch.images).features)

    def loss(self, batch: Batch) -> Tensor:
        logits, features, _ = self.network(batch.images)
        drift = 1 - (F.normalize(features) * batch.constants).sum(1).mean()
        weight = self.options.lamda * math.sqrt(self.task.known / len(self.task.labels))
        return named_sum(
            classification=F.cross_entropy(logits, batch.labels),
            distillation=weight * drift,
            margin=self.options.margin_weight * self.margin_loss(features, batch.labels),
        )

    def margin_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        head, known = self.network.head, self.task.known
        similar = cosines(features, torch.cat([head.old, head.new]))
        count = min(self.options.hard_negatives, self.task.new)
        rivals, own = similar[:, known:].topk(count).values, similar.gather(1, labels[:, None])
        is_old = labels[:, None] < known
        shortfalls = F.relu(self.options.margin - own + rivals) * is_old
        return shortfalls.sum() / (count * is_old.sum()).clamp(min=1)
