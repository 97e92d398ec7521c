"""Scalable decoupled low-rank adaptation."""

from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ..convs.vit import TokenViT
from . import Batch, Network, StandardOptions, new_class_cross_entropy, register_learner
from .core.pretrained import PretrainedLearner
from .parts.low_rank import LowRankViT
from .parts.reference_keys import without_keys

_SCHEDULES = (
    ("init_epoch", "init_milestones", "init_lr_decay"),
    ("epochs", "milestones", "lrate_decay"),
)


class Decoupled(LowRankViT):
    """Each task's term has a magnitude α_j, which all blocks share."""

    def __init__(self, vit: TokenViT, rank: int) -> None:
        super().__init__(vit, ["queries", "values"])
        self.rank, self.magnitudes = rank, nn.Parameter(torch.zeros(0))

    def add_task(self) -> None:
        for factors in self.by_site().values():
            factors.up.div_((factors.up.norm() * factors.down.norm()).clamp_min(1e-30))
            factors.add_task(self.rank)
        self.magnitudes = nn.Parameter(torch.full([len(self.magnitudes) + 1], 0.8))

    def scales(self) -> Tensor:
        return self.magnitudes[:, None].expand(-1, self.rank).flatten()


@register_learner("sdlora")
class SDLoRA(PretrainedLearner):
    """Earlier updates keep their direction, and learn a new magnitude (Wu et al., ICLR 2025).

    Queries and values get ΔW = Σ_{j<t} α_j·B_j·A_j/(‖B_j‖·‖A_j‖) + α_t·B_t·A_t. In each task all α
    start at 0.8, and learn with A_t, B_t and the head by CE(z[K:], y − K).
    """

    class Options(StandardOptions):
        defaults = {"init_epoch": 20, "init_lr": 0.008, "init_milestones": [], "milestones": []}
        defaults |= {"epochs": 20, "lrate": 0.008, "init_weight_decay": 0.0, "weight_decay": 0.0}

        rank: PositiveInt = Field(10, le=1024, description="Rows of each task's A.")

    default_backbone = "timm:vit_base_patch16_224.augreg2_in21k_ft_in1k"
    trial_keys = PretrainedLearner.trial_keys | {"rank": 2, "init_epoch": 200, "epochs": 200}
    cflat_phases = ("initial", "main")

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Its authors' code always runs SGD without decay, whatever their files say."""
        if "filepath" not in values:
            return values
        unread = "filepath", "optimizer", "scheduler", "min_lr", "tuned_epoch"
        values = without_keys(values, *unread, "init_weight_decay", "weight_decay")
        for epochs, drops, decay in _SCHEDULES:
            # Their files have a factor of 0 for drops that never come.
            if all(drop >= values.get(epochs, 0) for drop in values.get(drops, ())):
                values = {key: value for key, value in values.items() if key not in (drops, decay)}
        bare = values.get("backbone_type") == "vit_base_patch16_224"
        return values | ({"convnet_type": cls.default_backbone} if bare else {})

    def before_task(self) -> None:
        if self.task.index == 0:
            adapted = Decoupled(TokenViT(self.frozen_backbone()), self.options.rank)
            self.network = Network(adapted, self.new_head(adapted.feature_size))
        else:
            self.grow()
        backbone: Any = self.network.backbone
        backbone.add_task()

    def loss(self, batch: Batch) -> Tensor:
        return new_class_cross_entropy(self.network(batch.images).logits, batch.labels, self.task)
