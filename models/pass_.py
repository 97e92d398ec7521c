"""Prototype augmentation and self-supervision."""

import torch
from torch import Tensor, nn

from . import Batch, InputError, LinearHead, named_sum, register_learner
from .parts.prototype_replay import (
    EnlargedBatchOptions,
    PrototypeLearner,
    batch_distance,
    double_norm_updates,
)

TURNS = 4


def with_turns(batch: Batch) -> Batch:
    """Return each image turned by k·90°, with the label 4y + k, for k = 0..3."""
    height, width = batch.images.shape[2:]
    if height != width:
        raise InputError(
            f"pass turns images by 90°, so they must be square, not {width}×{height}. "
            "Set image_size to one number."
        )
    images = torch.cat([batch.images.rot90(k, (2, 3)) for k in range(TURNS)])
    labels = torch.cat([TURNS * batch.labels + k for k in range(TURNS)])
    return Batch(images.contiguous(memory_format=torch.channels_last), labels)


@register_learner("pass")
class PASS(PrototypeLearner):
    """Each turn of a class is a class, and old ones return as noisy prototypes (Zhu et al., 2021).

    L = CE_κ(z, 4y + k) + λ_fkd·‖F − F′‖ + λ_proto·CE_κ(head(μ_c + r·ε), 4c), where F holds the
    batch's features, ε ~ N(0, I), and r² is the old classes' mean variance of a feature.
    """

    Options = EnlargedBatchOptions

    default_backbone = "resnet18"
    trial_keys = {"lambda_fkd": 0.1}

    def before_task(self) -> None:
        super().before_task()
        self.network.class_outputs = slice(None, None, TURNS)

    def new_head(self, features: int) -> nn.Module:
        return LinearHead(features, TURNS * self.task.total)

    def grow(self) -> None:
        self.network.head = self.network.head.grown(TURNS * self.task.total)
        if self.task.index == 1 and self.options.double_norm_update:
            double_norm_updates(self.network)

    def constants(self, batch: Batch) -> tuple[Batch, Batch | None]:
        """Return the turned images with their old features, and the noisy prototypes."""
        turned = with_turns(batch)
        if self.task.index == 0:
            return turned, None
        return turned._replace(constants=self.teacher.backbone(turned.images)), self.prototypes()

    def prototypes(self) -> Batch:
        """Draw ⌊K/N⌋ batches, so that an old class comes about as often as a new one."""
        known, taught = self.task.known, len(self.task.labels)
        classes = self.draw_old_classes(self.options.batch_size * max(1, known // taught))
        means = self.statistics.means[classes]
        radius = self.statistics.covariances(slice(known)).mean().sqrt()
        return Batch(means + radius * torch.randn_like(means), TURNS * classes)

    def loss(self, batch: Batch) -> Tensor:
        (turned, old), head = batch.constants, self.network.head
        features = self.network.backbone(turned.images)
        learned = self.cross_entropy(head(features), turned.labels)
        if old is None:
            return learned
        return named_sum(
            classification=learned,
            features=self.options.lambda_fkd * batch_distance(features, turned.constants),
            prototypes=self.options.lambda_proto * self.cross_entropy(head(old.images), old.labels),
        )
