"""Backbones from the timm library, named `timm:NAME`."""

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
        self.feature_size = getattr(self.model, "head_hidden_size", self.model.num_features)
        # One affine map undoes the data set's normalisation and applies the model's.
        mean, std = (torch.tensor(settings[key]).view(1, -1, 1, 1) for key in ("mean", "std"))
        self.register_buffer("scale", torch.tensor(spec.std).view(1, -1, 1, 1) / std)
        self.register_buffer("shift", (torch.tensor(spec.mean).view(1, -1, 1, 1) - mean) / std)

    def forward(self, images: Tensor) -> Tensor:
        x = images * self.scale + self.shift
        if x.shape[2:] != self.input_size:
            x = F.interpolate(x, self.input_size, mode="bilinear", align_corners=False)
        return self.model(x)
