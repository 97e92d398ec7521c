"""Class-incremental learning via dual augmentation."""

import math
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from . import Batch, LinearHead, Phase, Task, Weight, named_sum, register_learner
from .parts.prototype_replay import (
    EnlargedBatchOptions,
    PrototypeLearner,
    batch_distance,
    double_norm_updates,
)

ROUNDS = 4


def pair_labels(first: Tensor, second: Tensor, task: Task) -> Tensor:
    """Return C + a(a − 1)/2 + b, where a > b are two new classes counted from K."""
    a, b = first.maximum(second) - task.known, first.minimum(second) - task.known
    return task.total + a * (a - 1) // 2 + b


def with_mixtures(batch: Batch, task: Task) -> Batch:
    """Add λx + (1 − λ)x′ for the pairs of different new classes in four shuffles of the batch."""
    size, labels = len(batch.labels), batch.labels
    first = torch.arange(size, device=labels.device).repeat(ROUNDS)
    second = torch.cat([torch.randperm(size, device=labels.device) for _ in range(ROUNDS)])
    new = labels >= task.known
    mixed = (labels[first] != labels[second]) & new[first] & new[second]
    first, second = first[mixed], second[mixed]
    share = torch.distributions.Beta(20.0, 20.0).sample(first.shape).to(batch.images)
    share = share.where((share >= 0.4) & (share <= 0.6), 0.5).view(-1, 1, 1, 1)
    images = share * batch.images[first] + (1 - share) * batch.images[second]
    pairs = pair_labels(labels[first], labels[second], task)
    return Batch(torch.cat([batch.images, images]), torch.cat([labels, pairs]))


@register_learner("il2a")
class IL2A(PrototypeLearner):
    """Mixed pairs of classes are classes, and old ones return as Gaussians (Zhu et al., 2021).

    L = CE_κ(z, y) + λ_fkd·‖F − F′‖ + λ_proto·CE_κ(s, y_old), where F holds the batch's features.
    For an old class y, s_c = w_c·μ_y + b_c + (ρ/2)·(w_c − w_y)ᵀ Σ_y (w_c − w_y). At κ = 1 its
    cross-entropy bounds the mean one over all features drawn from N(μ_y, ρΣ_y).
    """

    class Options(EnlargedBatchOptions):
        ratio: Weight = Field(2.5, description="ρ, which scales the old classes' covariances.")

    default_backbone = "resnet18"
    trial_keys = {"lambda_fkd": 0.1}
    full_covariances = True
    needs_new_classes = "its made-up classes are mixtures of new ones"

    def before_task(self) -> None:
        super().before_task()
        self.network.class_outputs = slice(self.task.total)

    def new_head(self, features: int) -> LinearHead:
        return LinearHead(features, self.task.total + math.comb(self.task.new, 2))

    def grow(self) -> None:
        old, known = self.network.head, self.task.known
        head = self.network.head = self.new_head(old.in_features).to(old.weight)
        head.weight[:known], head.bias[:known] = old.weight[:known], old.bias[:known]
        if self.task.index == 1 and self.options.double_norm_update:
            double_norm_updates(self.network)

    def phases(self) -> list[Phase]:
        images = 1 + ROUNDS * (1 - 1 / max(1, self.task.new))
        # The teacher's pass is a third of a plain step.
        cost = images * (4 / 3 if self.task.index else 1)
        (phase,) = super().phases()
        return [replace(phase, whole_batch=True, varying_shapes=True, relative_cost=cost)]

    def constants(self, batch: Batch) -> tuple[Batch, Tensor | None]:
        """Return the enlarged batch with its old features, and the old classes to rehearse."""
        mixed = with_mixtures(batch, self.task)
        if self.task.index == 0:
            return mixed, None
        mixed = mixed._replace(constants=self.teacher.backbone(mixed.images))
        return mixed, self.draw_old_classes(self.options.batch_size)

    def loss(self, batch: Batch) -> Tensor:
        mixed, old = batch.constants
        features = self.network.backbone(mixed.images)
        learned = self.cross_entropy(self.network.head(features), mixed.labels)
        if old is None:
            return learned
        return named_sum(
            classification=learned,
            features=self.options.lambda_fkd * batch_distance(features, mixed.constants),
            prototypes=self.options.lambda_proto * self.gaussian_loss(old),
        )

    def gaussian_loss(self, old: Tensor) -> Tensor:
        classes, counts = old.unique(return_counts=True)
        weights = self.network.head.weight[: self.task.total]
        gaps = weights - weights[classes, None]
        variances = (gaps @ self.statistics.covariances(classes) * gaps).sum(2)
        logits = self.network.classify(self.statistics.means[classes])
        losses = self.cross_entropy(logits + self.options.ratio / 2 * variances, classes, "none")
        return (counts * losses).sum() / len(old)
