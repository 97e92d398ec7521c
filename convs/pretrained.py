"""Backbones from the timm library, named `timm:NAME`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..utils.errors import InputError
from ..utils.extras import import_extra
from .backbone import Backbone, BackboneSpec

PREFIX = "timm:"


class TimmBackbone(Backbone):
    """A timm model without its classifier, fed at its own input size and normalisation."""

    scale: Tensor
    shift: Tensor
    black: Tensor
    white: Tensor

    def __init__(self, name: str, spec: BackboneSpec) -> None:
        super().__init__()
        timm = import_extra("timm", "timm")
        # Other sources ("hf-hub:", "local-dir:") would let a run folder choose what is loaded.
        name = name.removeprefix("timm/")
        if ":" in name or not timm.is_model(name):
            raise InputError(f"timm has no model {name!r}; see timm.list_models().")
        try:
            self.model = timm.create_model(name, pretrained=spec.pretrained, num_classes=0)
        except (RuntimeError, OSError) as error:
            raise InputError(f"timm could not load {name!r}: {error}") from error
        settings = self.model.pretrained_cfg
        self.input_size = tuple(settings["input_size"][1:])
        self._published = settings if spec.timm_resize == "published" else None
        self.feature_size = getattr(self.model, "head_hidden_size", self.model.num_features)
        # One affine map undoes the data set's normalisation and applies the model's.
        mean, std = (torch.tensor(settings[key]).view(1, -1, 1, 1) for key in ("mean", "std"))
        self.register_buffer("scale", torch.tensor(spec.std).view(1, -1, 1, 1) / std)
        self.register_buffer("shift", (torch.tensor(spec.mean).view(1, -1, 1, 1) - mean) / std)
        self.register_buffer("black", -mean / std, persistent=False)
        self.register_buffer("white", (1 - mean) / std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        x = images * self.scale + self.shift
        if self._published:
            x = self._as_published(x, self._published)
        elif x.shape[2:] != self.input_size:
            x = F.interpolate(x, self.input_size, mode="bilinear", align_corners=False)
        return self.model(x)

    def _as_published(self, x: Tensor, settings: dict[str, Any]) -> Tensor:
        """Resize by the model's own filter to its size over `crop_pct`, and cut out the centre."""
        size = [math.floor(side / (settings.get("crop_pct") or 0.875)) for side in self.input_size]
        if settings.get("crop_mode") != "squash":
            scale = max(wanted / side for wanted, side in zip(size, x.shape[2:], strict=True))
            size = [int(side * scale + 1e-6) for side in x.shape[2:]]
        mode = "bilinear" if settings.get("interpolation") == "bilinear" else "bicubic"
        x = F.interpolate(x, size, mode=mode, align_corners=False, antialias=True)
        # A bicubic filter overshoots, which an 8-bit image cannot.
        x = x.clamp(self.black, self.white)
        for axis, (side, wanted) in enumerate(zip(size, self.input_size, strict=True), 2):
            x = x.narrow(axis, round((side - wanted) / 2), wanted)
        return x
