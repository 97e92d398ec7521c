"""SimpleCIL."""

from typing import Any

from pydantic import Field
from torch import nn

from ..convs import Backbone
from . import (
    Fit,
    LearnerOptions,
    LearningRate,
    Network,
    Phase,
    PrototypeHead,
    Schedule,
    TaskData,
    Weight,
    features_of,
    register_learner,
)
from .core.pretrained import COSINE_SCALE, PretrainedLearner
from .parts.reference_keys import as_in_pilot, without_keys


@register_learner("simplecil")
class SimpleCIL(PretrainedLearner):
    """Prototypes on a frozen backbone: argmax_c cos(f, μ_c) (Zhou et al., IJCV 2024).

    Without pretrained weights, the backbone first learns task 0 by cross-entropy on a cosine head.
    """

    class Options(LearnerOptions):
        init_epoch: int = Field(
            200, ge=0, description="Epochs of the first task; 0 by default with pretrained weights."
        )
        init_lr: LearningRate = Field(0.01, description="Their first rate, on a cosine schedule.")
        min_lr: Weight | None = Field(0.0, description="The rate at which it ends; null is 1e-8.")
        init_weight_decay: Weight = Field(5e-4, description="Weight decay of the first task.")

        def switched_off(self) -> dict[str, str]:
            unused = () if self.init_epoch else type(self).model_fields.keys() - {"init_epoch"}
            return dict.fromkeys(unused, "init_epoch is 0")

    default_backbone = "cosine_resnet32"
    listed_under = "a frozen backbone"
    trial_keys = {}

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        unused = "weight_decay", "init_lr_decay", "tuned_epoch", "vpt_type", "prompt_token_num"
        values = as_in_pilot(without_keys(values, *unused), init_epoch=0)
        weights = values.get("pretrained", True)
        published = "timm:" in str(values.get("convnet_type"))
        pretrained = isinstance(weights, str) or (weights and published)
        return {"init_epoch": 0} | values if pretrained else values

    def before_task(self) -> None:
        if self.task.index or self.options.init_epoch:
            super().before_task()
            return
        backbone = self.frozen_backbone()
        self.network = Network(backbone, self.new_head(backbone.feature_size))
        self.network.head.sigma.fill_(COSINE_SCALE)

    def new_head(self, features: int) -> nn.Module:
        return PrototypeHead(features, self.task.total)

    def phases(self) -> list[Phase | Fit]:
        options, prototypes = self.options, Phase.fit("prototypes", self.imprint)
        if self.task.index or not options.init_epoch:
            return [prototypes]
        schedule = Schedule(
            options.init_epoch,
            options.init_lr,
            options.init_weight_decay,
            options.batch_size,
            "cosine",
            min_lr=1e-8 if options.min_lr is None else options.min_lr,
        )
        return [Phase("initial", schedule, self.network), prototypes]

    def imprint(self, data: TaskData) -> None:
        self.network.head.imprint(features_of(self.network.backbone, data.new), data.new.labels)

    def feature_parts(self) -> list[Backbone]:
        return [self.network.backbone]
