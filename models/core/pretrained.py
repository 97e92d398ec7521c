"""What the learners on a pretrained backbone share."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ...convs import FrozenBackbone
from ...convs.shared import SharedBackbone
from .base import Learner
from .options import LearnerOptions, LearningRate, Weight
from .phase import Schedule

#: Cosines differ so little that their plain softmax is nearly flat. No rank depends on this factor.
COSINE_SCALE = 20.0


class TuningOptions(LearnerOptions):
    """The schedule on which prompts or adapters learn, under PILOT's names."""

    init_lr: LearningRate = Field(0.01, description="The first learning rate of each task.")
    weight_decay: Weight = Field(5e-4, description="Weight decay of all that learns.")
    scheduler: Literal["constant", "cosine", "steplr"] = Field("cosine", description="Its shape.")
    min_lr: Weight = Field(0.0, description="The rate at which a cosine ends.")
    init_milestones: list[PositiveInt] = Field([], description="Epochs after which steplr drops.")
    init_lr_decay: PositiveFloat = Field(0.1, description="The factor of each drop.")

    def switched_off(self) -> dict[str, str]:
        readers = {"min_lr": "cosine", "init_milestones": "steplr", "init_lr_decay": "steplr"}
        reason = f"scheduler is {self.scheduler}"
        return {key: reason for key, reader in readers.items() if reader != self.scheduler}

    def schedule(self, epochs: int, lr: float | None = None) -> Schedule:
        start = epochs, lr or self.init_lr, self.weight_decay, self.batch_size
        if self.scheduler == "cosine":
            return Schedule(*start, "cosine", min_lr=self.min_lr)
        milestones = tuple(self.init_milestones) if self.scheduler == "steplr" else ()
        return Schedule(*start, milestones=milestones, decay=self.init_lr_decay)


class TaskHeads(nn.ModuleList):
    """One linear head for each task that brought classes. Their outputs are joined."""

    def add(self, features: int, classes: int, std: float | None = 0.02) -> None:
        """Add a head with weights from N(0, std²) and no bias yet, or else drawn as torch does."""
        if classes:
            self.append(head := nn.Linear(features, classes))
            if std is not None:
                nn.init.normal_(head.weight, std=std)
                nn.init.zeros_(head.bias)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([head(features) for head in self], 1)


class PretrainedLearner(Learner):
    """A method that starts from pretrained weights and keeps no images."""

    default_backbone = "timm:vit_base_patch16_224.augreg_in21k_ft_in1k"
    listed_under = "a pretrained transformer"
    trial_keys: ClassVar[dict[str, Any]] = {"convnet_type": "micro_vit"}

    def frozen_backbone(self) -> FrozenBackbone:
        """Return a backbone that never learns. Checkpoints name its weights, if they can."""
        source: Any = self.new_backbone
        return source.build_frozen(source.pretrained)

    def extra_results(self) -> dict[str, Any]:
        shared = [module for module in self.modules() if isinstance(module, SharedBackbone)]
        return {"frozen_weights": shared[0].hash} if shared else {}
