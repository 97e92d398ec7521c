"""A pretrained backbone that never learns, held once in a process and never in a checkpoint."""

import copy
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..utils.errors import InputError
from .backbone import Backbone, BackboneSpec, FrozenBackbone
from .checksums import changed_weights, record_checksums
from .pretrained import TimmBackbone, pretrained_model, untrained_model
from .weights import tensor_hash

_Key = tuple[str, BackboneSpec, torch.device, torch.dtype]
_in_use: WeakValueDictionary[_Key, TimmBackbone] = WeakValueDictionary()


class _Reference:
    """Keeps a backbone alive where `nn.Module` does not look, and where copying does not reach."""

    def __init__(self, key: _Key | None = None, backbone: TimmBackbone | None = None) -> None:
        self.key, self.backbone = key, backbone

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Reference":
        return self


class SharedBackbone(FrozenBackbone):
    """A timm model with its pretrained weights, which are no parameters of this module.

    So optimizers, averages and checkpoints never see them, and all copies of this module share
    them. Its state is their hash, and loading a state loads the weights and compares. Until then,
    unless `spec.pretrained`, it knows the model's `outline`, and runs on random weights if it must.
    """

    weights_hash: Tensor
    #: Follows the module from device to device.
    place: Tensor

    def __init__(self, name: str, spec: BackboneSpec) -> None:
        Backbone.__init__(self)
        self._name, self._spec, self._latest, self._reference = name, spec, None, _Reference()
        with torch.device("meta"):
            self._outline = _Reference(None, TimmBackbone(name, spec, _untrained(name, spec)))
        self.feature_size = self.outline.feature_size
        self.register_buffer("weights_hash", torch.zeros(8, dtype=torch.uint8))
        self.register_buffer("place", torch.zeros(()), persistent=False)
        if spec.pretrained:
            self.weights_hash.copy_(torch.tensor(list(self._load())))

    @property
    def outline(self) -> TimmBackbone:
        """The backbone's layers and sizes, without any numbers."""
        assert self._outline.backbone
        return self._outline.backbone

    @property
    def inner(self) -> TimmBackbone:  # type: ignore[override]
        key = self._name, self._spec, self.place.device, self.place.dtype
        if self._reference.key != key:
            if not (found := _in_use.get(key)) or changed_weights(found.model):
                found = _in_use[key] = _placed(*key)
            self._reference = _Reference(key, found)
        assert self._reference.backbone
        return self._reference.backbone

    @property
    def hash(self) -> str:
        return bytes(self.weights_hash.tolist()).hex()

    def changed_weights(self) -> list[str]:
        return changed_weights(self._reference.backbone.model) if self._reference.backbone else []

    def include_weights(self) -> None:
        """Make the weights part of this module, for a file that must stand alone."""
        self.included = self.inner

    def _load(self) -> bytes:
        self._spec = replace(self._spec, pretrained=True)
        model = _pretrained(self._name, self._spec)
        if not hasattr(model, "tensor_hash"):
            model.tensor_hash = tensor_hash(model)
        return bytes(model.tensor_hash)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, *rest)
        if f"{prefix}weights_hash" in state and (found := self._load().hex()) != self.hash:
            source = self._spec.weights.source if self._spec.weights else f"timm:{self._name}"
            raise InputError(
                f"This run needs the frozen weights with the hash {self.hash}, but {source} now "
                f"has others ({found})."
            )


def _untrained(name: str, spec: BackboneSpec) -> Any:
    return untrained_model(name, size=spec.input_size)


def _pretrained(name: str, spec: BackboneSpec) -> Any:
    return pretrained_model(name, spec.weights, torch.get_default_dtype(), spec.input_size)


def _placed(
    name: str, spec: BackboneSpec, device: torch.device, dtype: torch.dtype
) -> TimmBackbone:
    if not spec.pretrained:
        with torch.random.fork_rng([]):
            record_checksums(model := _untrained(name, spec))
    else:
        model = _pretrained(name, spec)
        if (device.type, dtype) != ("cpu", torch.get_default_dtype()):
            model = copy.deepcopy(model)
    return TimmBackbone(name, spec, model).to(device, dtype).eval().requires_grad_(False)
