"""Backbones from the timm library, named `timm:NAME`."""

import copy
import math
from functools import lru_cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..utils.errors import InputError, first_line
from ..utils.extras import import_extra
from ..utils.logs import tell_of_input
from . import hub_vit
from .backbone import Backbone, BackboneSpec
from .checksums import changed_weights, record_checksums
from .weight_files import backbone_tensors
from .weights import Weights, misfit

PREFIX = "timm:"


def timm_name(name: str) -> str:
    """Return a `convnet_type` as timm spells it."""
    name = name.removeprefix(PREFIX).removeprefix("timm/")
    # Other sources ("hf-hub:", "local-dir:") would let a run folder choose what is loaded.
    if ":" in name or not import_extra("timm", "timm").is_model(name):
        raise InputError(f"timm has no model {name!r}; see timm.list_models().")
    return name


def own_input_size(name: str) -> int:
    """Return the side of the images that a timm model was made for."""
    timm, name = import_extra("timm", "timm"), timm_name(name)
    try:
        card = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(f"timm could not load {name!r}: {error}") from None
    return max(card.input_size[1:]) if card else 224


def untrained_model(name: str, weights: Weights | None = None, size: int | None = None) -> Any:
    """Return timm's model without its classifier, ready for `weights` and images of this `size`."""
    model = _create(name, False, size)
    if weights and weights.in_hub_format:
        hub_vit.adopt_settings(model, PREFIX + name, weights)
    return model


def pretrained_model(
    name: str, weights: Weights | None, dtype: torch.dtype, size: int | None
) -> Any:
    """Return the model with `weights`, or its published ones. All callers get the same object."""
    if changed_weights(_loaded(name, weights, dtype, size)):
        _loaded.cache_clear()
    return _loaded(name, weights, dtype, size)


@lru_cache(maxsize=1)
def _loaded(name: str, weights: Weights | None, dtype: torch.dtype, size: int | None) -> Any:
    with torch.random.fork_rng([]):
        try:
            model = _with_weights(name, weights, size) if weights else _create(name, True, size)
        except InputError:
            raise
        except (RuntimeError, KeyError, ValueError, BadZipFile) as error:
            raise misfit(weights, PREFIX + name, error) if weights else error from None
    record_checksums(model.to(dtype))
    return model


def _with_weights(name: str, weights: Weights, size: int | None) -> Any:
    with torch.device("meta"):
        outline = untrained_model(name, weights, size)
    if Path(weights.source).suffix == ".npz":
        source, shapes = _in_googles_format(name, weights, outline)
    else:
        state = _tensors(weights, outline)
        source = {"state_dict": state, "custom_load": False}
        shapes = {key: tensor.shape for key, tensor in state.items()}
    # Told that the weights have no classifier either, timm insists on every other tensor.
    overlay = source | {"num_classes": 0} | _input_size(size)
    timm = import_extra("timm", "timm")
    model = timm.create_model(name, True, pretrained_cfg_overlay=overlay, num_classes=0)
    model.pretrained_cfg.pop("state_dict", None)
    if weights.in_hub_format:
        hub_vit.adopt_settings(model, PREFIX + name, weights)
    own = outline.state_dict()
    #: The tensors that timm has interpolated to another size.
    model.resampled = [key for key in own if key in shapes and shapes[key] != own[key].shape]
    if "pos_embed" in model.resampled:
        counts = shapes["pos_embed"][1], own["pos_embed"].shape[1]
        tell_of_input("Resampling the position embeddings from {} tokens to {}.".format(*counts))
    return model


def _tensors(weights: Weights, outline: Any) -> dict[str, Tensor]:
    if weights.in_hub_format and not hub_vit.saved_by_timm(weights):
        return hub_vit.timm_tensors(weights)
    path = hub_vit.tensor_file(weights) if weights.in_hub_format else weights.verified_path()
    expected, heads = outline.state_dict(), outline.pretrained_cfg.get("classifier") or ()
    heads = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    found = backbone_tensors(path, expected, weights.entry)
    state = {key: tensor for key, tensor in found.items() if not key.startswith(heads)}
    if not state:
        raise RuntimeError("It holds no tensors of a backbone.")
    if any("encoder.layer.0.attention" in key for key in state):
        raise InputError(f"pretrained: the transformers library saved {path}. Name its folder.")
    if "fc_norm.weight" in state.keys() - expected:
        raise InputError(
            f"pretrained: {path} has fc_norm, so it was fine-tuned on the mean of the patch "
            "tokens, as MAE's are. This model's feature is its class token, which that did not "
            "train. Use the weights from before fine-tuning."
        )
    return state


def _in_googles_format(name: str, weights: Weights, outline: Any) -> tuple[dict[str, Any], Any]:
    """Return how timm finds an .npz file, and the shapes of the tensors that it may resample."""
    if not hasattr(outline, "load_pretrained"):
        raise InputError(
            f"pretrained: .npz is Google's format for ViTs and BiTs, and {PREFIX}{name} cannot "
            "read it. Give a file in .safetensors, or as torch.save writes it."
        )
    path, shapes = weights.verified_path(), {}
    with np.load(path) as arrays:
        for key in arrays:
            if key.endswith("pos_embedding"):
                shapes["pos_embed"] = arrays[key].shape
            elif key.endswith("embedding/kernel"):
                shapes["patch_embed.proj.weight"] = arrays[key].transpose(3, 2, 0, 1).shape
    return {"file": str(path), "custom_load": True}, shapes


def _input_size(size: int | None) -> dict[str, Any]:
    return {"input_size": (3, size, size)} if size else {}


def _create(name: str, pretrained: bool, size: int | None) -> Any:
    timm, overlay = import_extra("timm", "timm"), _input_size(size)
    try:
        return timm.create_model(name, pretrained, pretrained_cfg_overlay=overlay, num_classes=0)
    except MemoryError:
        raise
    except Exception as error:  # The hub passes on the errors of whichever HTTP library it uses.
        hint = " Try again, or set pretrained to a file of its weights." if pretrained else ""
        raise InputError(f"timm could not load {name!r}: {first_line(error)}.{hint}") from error


class TimmBackbone(Backbone):
    """A timm model without its classifier, fed at its own input size and normalisation."""

    scale: Tensor
    shift: Tensor
    black: Tensor
    white: Tensor
    mean_colour: Tensor

    def __init__(self, name: str, spec: BackboneSpec, model: Any = None) -> None:
        super().__init__()
        self.model = _own_model(timm_name(name), spec) if model is None else model
        settings = self.model.pretrained_cfg
        self.input_size = tuple(settings["input_size"][1:])
        fits = (spec.height, spec.width) == self.input_size
        self._published = None if spec.timm_resize == "bilinear" else settings
        if spec.timm_resize == "auto" and (fits or spec.cropped):
            self._published = None if fits else settings | {"crop_pct": 1.0, "crop_mode": "center"}
        self.feature_size = getattr(self.model, "head_hidden_size", self.model.num_features)
        # One affine map undoes the data set's normalisation and applies the model's.
        mean, std = (torch.tensor(settings[key]).view(1, -1, 1, 1) for key in ("mean", "std"))
        colour = (255 * mean).round() / 255
        if not spec.timm_normalize:
            mean, std = torch.zeros_like(mean), torch.ones_like(std)
        self.register_buffer("scale", torch.tensor(spec.std).view(1, -1, 1, 1) / std)
        self.register_buffer("shift", (torch.tensor(spec.mean).view(1, -1, 1, 1) - mean) / std)
        self.register_buffer("black", -mean / std, persistent=False)
        self.register_buffer("white", (1 - mean) / std, persistent=False)
        self.register_buffer("mean_colour", (colour - mean) / std, persistent=False)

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
        ratios = [wanted / side for wanted, side in zip(size, x.shape[2:], strict=True)]
        border = settings.get("crop_mode") == "border"
        if border:
            size = [round(side * min(ratios)) for side in x.shape[2:]]
        elif settings.get("crop_mode") != "squash":
            size = [int(side * max(ratios) + 1e-6) for side in x.shape[2:]]
        mode = "bilinear" if settings.get("interpolation") == "bilinear" else "bicubic"
        x = F.interpolate(x, size, mode=mode, align_corners=False, antialias=True)
        # A bicubic filter overshoots, which an 8-bit image cannot.
        x = x.clamp(self.black, self.white)
        margins = []
        for side, wanted in zip(size[::-1], self.input_size[::-1], strict=True):
            before = (wanted - side) // 2 if wanted > side else -round((side - wanted) / 2)
            margins += [before, wanted - side - before]
        if max(margins) <= 0:
            return F.pad(x, margins)
        ground = self.mean_colour if border else self.black
        return F.pad(x - ground, margins) + ground


def _own_model(name: str, spec: BackboneSpec) -> Any:
    if not spec.pretrained:
        return untrained_model(name, spec.weights, spec.input_size)
    if spec.weights is None:
        return _create(name, True, spec.input_size)
    shared = pretrained_model(name, spec.weights, torch.get_default_dtype(), spec.input_size)
    return copy.deepcopy(shared).train().requires_grad_()
