"""What a backbone is, and the table of backbones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from ..utils.errors import InputError
from ..utils.options import Stem
from ..utils.registry import Registry
from . import checksums
from .weights import Weights


@dataclass(frozen=True)
class BackboneSpec:
    """The images a backbone will see, and the config keys that concern it."""

    channels: int = 3
    height: int = 32
    width: int = 32
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    stem: Stem = "auto"
    hidden_sizes: tuple[int, ...] = (400, 400)
    pretrained: bool = True
    timm_resize: Literal["auto", "bilinear", "published"] = "bilinear"
    timm_normalize: bool = True
    #: The weights that `pretrained` loads, in place of the published ones.
    weights: Weights | None = None
    #: The side of a timm model's input, if it is not the model's own.
    input_size: int | None = None
    #: Whether the data set has already cut the images' margins off.
    cropped: bool = False


class Backbone(nn.Module):
    """Maps normalised images to one vector of `feature_size` numbers each."""

    feature_size: int
    has_maps = False

    def features_and_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the features and each stage's feature map (PODNet needs the maps)."""
        return self(images), []

    def split(self) -> tuple[nn.Module, "Backbone"]:
        """Return the trunk and the last stage (MEMO needs them apart)."""
        raise InputError("this backbone cannot be split into a trunk and a last stage.")


class StagedBackbone(Backbone):
    """A stem, a chain of stages, and the spatial average of the last one."""

    has_maps = True

    def __init__(self, stem: nn.Module, stages: list[nn.Module], feature_size: int) -> None:
        super().__init__()
        self.stem, self.stages = stem, nn.ModuleList(stages)
        self.feature_size = feature_size

    def forward(self, images: Tensor) -> Tensor:
        return self.features_and_maps(images)[0]

    def features_and_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        x, maps = self.stem(images), []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return x.mean((2, 3)), maps

    def split(self) -> tuple[nn.Module, Backbone]:
        *early, last = self.stages
        branch = StagedBackbone(nn.Identity(), [last], self.feature_size)
        return nn.Sequential(self.stem, *early), branch


class FrozenBackbone(Backbone):
    """A backbone that never learns. The passes of one step share one evaluation of it."""

    #: Whether its passes are in bfloat16 outside of training steps too.
    bf16 = False

    def __init__(self, inner: Backbone) -> None:
        super().__init__()
        self.inner, self.feature_size = inner.eval(), inner.feature_size
        self._latest: tuple[Tensor, Tensor] | None = None

    def train(self, mode: bool = True) -> "FrozenBackbone":
        self.training, self._latest = mode, None
        return self

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return self.computed(self.inner, images)
        if self._latest is None or self._latest[0] is not images:
            with torch.no_grad():
                self._latest = images, self.inner(images)
        return self._latest[1]

    def changed_weights(self) -> list[str]:
        return checksums.changed_weights(self.inner)

    def computed(self, function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Call a function that runs the frozen layers, in their precision."""
        if not self.bf16 or torch.is_autocast_enabled(images.device.type):
            return function(images)
        with torch.autocast(images.device.type, torch.bfloat16):
            return function(images).to(images.dtype)


Builder = Callable[[BackboneSpec], nn.Module]
BACKBONES: Registry[Builder] = Registry("convnet_type")
register_backbone = BACKBONES.register
