"""Adapt and merge, with adapters."""

from typing import Any

from pydantic import Field
from torch import nn

from ..convs import Backbone
from ..convs.vit import TokenViT
from . import (
    Branches,
    Epochs,
    Fit,
    Network,
    Phase,
    PrototypeHead,
    TaskData,
    features_of,
    register_learner,
)
from .core.pretrained import COSINE_SCALE
from .parts.adapters import AdapterLearner, AdapterOptions
from .parts.reference_keys import adam_as_adamw


@register_learner("aper_adapter")
class APERAdapter(AdapterLearner):
    """Prototypes on a ViT's features with and without adapters (Zhou et al., IJCV 2024).

    The adapters learn task 0, and nothing trains after that. With φ the pretrained feature and f
    the adapted one, the answer is argmax_c cos([φ, f], μ_c).
    """

    class Options(AdapterOptions):
        tuned_epoch: Epochs = Field(20, description="Epochs in which the adapters learn task 0.")

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        return adam_as_adamw(values)

    def before_task(self) -> None:
        if self.task.index:
            self.grow()
            return
        vit = TokenViT(self.frozen_backbone())
        both = Branches(nn.Identity(), [vit, self.new_adapters(vit)])
        self.network = Network(both, PrototypeHead(both.feature_size, self.task.total))
        self.network.head.sigma.fill_(COSINE_SCALE)

    def phases(self) -> list[Phase | Fit]:
        prototypes = Phase.fit("prototypes", self.imprint)
        if self.task.index:
            return [prototypes]
        return [self.tuning_phase(self.options.schedule(self.options.tuned_epoch)), prototypes]

    def imprint(self, data: TaskData) -> None:
        self.network.head.imprint(features_of(self.network.backbone, data.new), data.new.labels)

    def feature_parts(self) -> list[Backbone]:
        return [self.network.backbone]
