"""PODNet."""

import math
from dataclasses import replace
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from . import (
    Batch,
    CosineHead,
    Epochs,
    ExemplarLearner,
    InputError,
    LearningRate,
    MemoryOptions,
    Phase,
    Samples,
    Schedule,
    TaskData,
    Weight,
    named_sum,
    register_learner,
)
from .parts.losses import row_norms


def unit(rows: Tensor) -> Tensor:
    return rows / row_norms(rows).clamp_min(1e-12)[:, None]


def pooled(feature_map: Tensor) -> Tensor:
    """Join the squared map's sums over width and over height into one unit vector per image."""
    squares = feature_map.to(torch.promote_types(feature_map.dtype, torch.float32)).square()
    return unit(torch.cat([squares.sum(3).flatten(1), squares.sum(2).flatten(1)], 1))


def spatial_loss(maps: list[Tensor], targets: list[Tensor]) -> Tensor:
    """Mean over images and stages of ‖pooled(map) − the teacher's‖."""
    distances = [row_norms(pooled(m) - target) for m, target in zip(maps, targets, strict=True)]
    return torch.stack(distances).mean()


def classification_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Batch mean of −z_y + log(exp(z_max) + Σ_{c≠y} exp(z_c)).

    The paper intends an NCA loss with a margin; this is what the authors' code and PyCIL compute.
    """
    true = labels[:, None]
    rivals = logits.scatter(1, true, logits.max(1, keepdim=True).values)
    return (rivals.logsumexp(1) - logits.gather(1, true)[:, 0]).mean()


@register_learner("podnet")
class PODNet(ExemplarLearner):
    """Pooled-output distillation with a multi-proxy cosine head (Douillard et al., ECCV 2020).

    L = L_cls + √(C/N)·(λ_c·L_spatial + λ_f·(1 − cos(f, f′))), on all data, then a balanced set.
    """

    class Options(MemoryOptions):
        epochs: Epochs = Field(160, description="Epochs of every task, on a cosine schedule.")
        lrate: LearningRate = Field(0.1, description="Their first learning rate.")
        ft_epochs: int = Field(20, ge=0, description="Epochs of balanced fine-tuning; 0 skips it.")
        ft_lrate: LearningRate = Field(0.005, description="Its first learning rate.")
        weight_decay: Weight = Field(5e-4, description="Weight decay of every phase.")
        lambda_c_base: Weight = Field(5.0, description="Weight λ_c of the spatial term.")
        lambda_f_base: Weight = Field(1.0, description="Weight λ_f of the feature term.")
        nb_proxy: int = Field(10, ge=1, description="Proxies per class.")

        def switched_off(self) -> dict[str, str]:
            return {} if self.ft_epochs else {"ft_lrate": "ft_epochs is 0"}

    default_backbone = "cosine_resnet32"
    distils = True
    cflat_phases = ("finetune",)

    def new_head(self, features: int) -> nn.Module:
        return CosineHead(features, self.task.total, self.options.nb_proxy)

    def grow(self) -> None:
        if self.options.lambda_c_base and not self.network.backbone.has_maps:
            raise InputError("its spatial term needs a backbone with stages, or lambda_c_base 0.")
        if self.task.new:
            self.network.head.add_classes(self.task.new)

    def phases(self) -> list[Phase]:
        options = self.options
        basics = options.epochs, options.lrate, options.weight_decay, options.batch_size
        schedule = Schedule(*basics, "cosine")
        if self.task.index == 0:
            return [Phase("initial", schedule, self.network, self.loss)]
        old = self.network.head.old
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.network.parameters() if p is not old]},
            # Not frozen: they still enter a sharpness-aware perturbation, as in the C-Flat code.
            {"params": [old], "lr": 0.0, "weight_decay": 0.0},
        ]
        main = Phase("main", schedule, self.network, self.loss, self.constants)
        if self.task.first_taught:  # Else the old proxies have images to learn from.
            main = replace(main, groups=groups)
        finetune = replace(
            main,
            name="finetune",
            schedule=replace(schedule, epochs=options.ft_epochs, lr=options.ft_lrate),
            samples=self.balanced_samples,
            expected_images=options.quota(self.task.known) * self.task.total,
        )
        return [main, finetune] if options.ft_epochs else [main]

    def balanced_samples(self, data: TaskData) -> Samples:
        quota = self.options.quota(self.task.known)
        if not self.task.first_taught:
            return self.herded(self.training_samples(data), quota)
        return self.memory(data) + self.herded(data.new, quota)

    def constants(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        _, features, maps = self.teacher(batch.images)
        return unit(features), [pooled(feature_map) for feature_map in maps]

    def loss(self, batch: Batch) -> Tensor:
        logits, features, maps = self.network(batch.images)
        learned = classification_loss(logits, batch.labels)
        if self.task.index == 0:
            return learned
        old_features, old_maps = batch.constants
        kept = self.options.lambda_f_base * (1 - (unit(features) * old_features).sum(1)).mean()
        if self.options.lambda_c_base:
            kept = kept + self.options.lambda_c_base * spatial_loss(maps, old_maps)
        weight = math.sqrt(self.task.total / len(self.task.labels))
        return named_sum(classification=learned, distillation=weight * kept)
