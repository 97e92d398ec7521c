"""Backbones and heads."""

from . import mlp, pretrained, rep_resnet, resnet, vit
from .backbone import (
    BACKBONES,
    Backbone,
    BackboneSpec,
    FrozenBackbone,
    StagedBackbone,
    register_backbone,
)
from .heads import CosineHead, LinearHead
from .plain import as_backbone
from .weights import load_file_into


def backbone_name(name: str) -> str:
    """Return the canonical spelling of a `convnet_type`."""
    return name if name.startswith(pretrained.PREFIX) else BACKBONES.resolve(name)


def create_backbone(name: str, spec: BackboneSpec | None = None) -> Backbone:
    """Build a backbone, by default for 32×32 colour images."""
    spec = spec or BackboneSpec()
    if name.startswith(pretrained.PREFIX):
        return pretrained.TimmBackbone(name.removeprefix(pretrained.PREFIX), spec)
    backbone = BACKBONES[BACKBONES.resolve(name)](spec)
    if spec.pretrained and spec.weights:
        is_timm = isinstance(backbone, pretrained.TimmBackbone)
        load_file_into(backbone.get_submodule("model" if is_timm else ""), name, spec.weights)
    return as_backbone(backbone, spec)
