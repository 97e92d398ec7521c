"""Any `nn.Module` as a backbone, such as one that was written for PyCIL."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.errors import InputError
from ..utils.modes import undisturbed
from .backbone import Backbone, BackboneSpec


class PlainBackbone(Backbone):
    """Wraps a module that returns features, or a dict with "features" and perhaps "fmaps".

    The module's own attributes can be read as the wrapper's.
    """

    def __init__(self, module: nn.Module, spec: BackboneSpec | None = None) -> None:
        super().__init__()
        self.module = module
        if spec:
            self._measure(spec)
        elif size := getattr(module, "feature_size", getattr(module, "out_dim", None)):
            self.feature_size = size

    def _measure(self, spec: BackboneSpec) -> None:
        like = next(self.parameters(), torch.zeros(()))
        images = like.new_zeros(2, spec.channels, spec.height, spec.width)
        with torch.no_grad(), undisturbed(self):
            features, maps = self.eval().features_and_maps(images)
        self.feature_size, self.has_maps = features.shape[1], bool(maps)

    def forward(self, images: Tensor) -> Tensor:
        return self.features_and_maps(images)[0]

    def features_and_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        output = self.module(images)
        parts = output if isinstance(output, Mapping) else {"features": output}
        features = parts.get("features")
        if not isinstance(features, Tensor) or features.dim() != 2:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(output).__name__
            raise InputError(
                f"{type(self.module).__name__} must return features of shape (images, size), or a "
                f'dict that has them as "features", not {found}.'
            )
        return features, list(parts.get("fmaps", ()))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)


def as_backbone(module: Any, spec: BackboneSpec | None = None) -> Backbone:
    return module if hasattr(module, "features_and_maps") else PlainBackbone(module, spec)
