"""Backbones from the timm library, named `timm:NAME`."""

import copy
import math
from functools import lru_cache
from typing import Any
from zipfile import BadZipFile

import torch
from torch import Tensor
from torch.nn import functional as F

from ..utils.errors import InputError
from ..utils.extras import import_extra
from . import hub_vit
from .backbone import Backbone, BackboneSpec
from .weights import Weights, misfit, read_tensors

PREFIX = "timm:"


def timm_name(name: str) -> str:
    """Return a `convnet_type` as timm spells it."""
    name = name.removeprefix(PREFIX).removeprefix("timm/")
    # Other sources ("hf-hub:", "local-dir:") would let a run folder choose what is loaded.
    if ":" in name or not import_extra("timm", "timm").is_model(name):
        raise InputError(f"timm has no model {name!r}; see timm.list_models().")
    return name


def untrained_model(name: str, weights: Weights | None = None) -> Any:
    """Return timm's model without its classifier, ready for `weights`."""
    model = _create(name, pretrained=False)
    if weights and weights.in_hub_format:
        hub_vit.adopt_settings(model, PREFIX + name, weights)
    return model


@lru_cache(maxsize=1)
def pretrained_model(name: str, weights: Weights | None, dtype: torch.dtype) -> Any:
    """Return the model with `weights`, or its published ones. All callers get the same object."""
    with torch.random.fork_rng([]):
        if weights is None:
            return _create(name, pretrained=True).to(dtype)
        try:
            return _with_weights(name, weights).to(dtype)
        except InputError:
            raise
        except (RuntimeError, KeyError, ValueError, BadZipFile) as error:
            raise misfit(weights, PREFIX + name, error) from None


def _with_weights(name: str, weights: Weights) -> Any:
    if weights.in_hub_format:
        model = untrained_model(name, weights)
        model.load_state_dict(hub_vit.timm_tensors(weights))
        return model
    timm, path = import_extra("timm", "timm"), weights.verified_path()
    if path.suffix == ".npz":  # Google's own format, which timm's ViTs and BiTs read.
        source = {"file": str(path), "custom_load": True}
    else:
        with torch.device("meta"):
            heads = untrained_model(name).pretrained_cfg.get("classifier") or ()
        heads = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
        state = {key: v for key, v in read_tensors(path).items() if not key.startswith(heads)}
        if not state:
            raise RuntimeError("It holds no tensors of a backbone.")
        if any("encoder.layer.0.attention" in key for key in state):
            raise InputError(f"pretrained: the transformers library saved {path}. Name its folder.")
        source = {"state_dict": state, "custom_load": False}
    # Told that the weights have no classifier either, timm insists on every other tensor.
    overlay = source | {"num_classes": 0}
    model = timm.create_model(name, True, pretrained_cfg_overlay=overlay, num_classes=0)
    model.pretrained_cfg.pop("state_dict", None)
    return model


def _create(name: str, pretrained: bool) -> Any:
    try:
        return import_extra("timm", "timm").create_model(name, pretrained=pretrained, num_classes=0)
    except (RuntimeError, OSError) as error:
        hint = " If you have its weights, set pretrained to their file." * pretrained
        raise InputError(f"timm could not load {name!r}: {error}{hint}") from error


class TimmBackbone(Backbone):
    """A timm model without its classifier, fed at its own input size and normalisation."""

    scale: Tensor
    shift: Tensor
    black: Tensor
    white: Tensor

    def __init__(self, name: str, spec: BackboneSpec, model: Any = None) -> None:
        super().__init__()
        self.model = _own_model(timm_name(name), spec) if model is None else model
        settings = self.model.pretrained_cfg
        self.input_size = tuple(settings["input_size"][1:])
        self._published = settings if spec.timm_resize == "published" else None
        self.feature_size = getattr(self.model, "head_hidden_size", self.model.num_features)
        # One affine map undoes the data set's normalisation and applies the model's.
        mean, std = (torch.tensor(settings[key]).view(1, -1, 1, 1) for key in ("mean", "std"))
        if not spec.timm_normalize:
            mean, std = torch.zeros_like(mean), torch.ones_like(std)
        self.register_buffer("scale", torch.tensor(spec.std).view(1, -1, 1, 1) / std)
        self.register_buffer("shift", (torch.tensor(spec.mean).view(1, -1, 1, 1) - mean) / std)
        self.register_buffer("black", -mean / std, persistent=False)
        self.register_buffer("white", (1 - mean) / std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.fitted(images))

    def fitted(self, images: Tensor) -> Tensor:
        """Return the images at the model's size and normalisation."""
        x = images * self.scale + self.shift
        if self._published:
            x = self._as_published(x, self._published)
        elif x.shape[2:] != self.input_size:
            x = F.interpolate(x, self.input_size, mode="bilinear", align_corners=False)
        return x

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


def _own_model(name: str, spec: BackboneSpec) -> Any:
    if not spec.pretrained:
        return untrained_model(name, spec.weights)
    if spec.weights is None:
        return _create(name, pretrained=True)
    shared = pretrained_model(name, spec.weights, torch.get_default_dtype())
    return copy.deepcopy(shared).train().requires_grad_()
