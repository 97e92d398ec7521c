"""From the keys of a config to its backbones."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ...convs import Backbone, BackboneSpec, FrozenBackbone, create_backbone
from ...convs.checksums import record_checksums
from ...convs.pretrained import PREFIX, pretrained_model, timm_name
from ...convs.shared import SharedBackbone
from ...convs.weights import Weights
from ...models.core.state import BackboneSource
from ...utils.data.image_files import InputFormat
from ...utils.errors import InputError
from .settings import Settings


def with_located_weights(settings: Settings) -> Settings:
    """Make the path in `pretrained` absolute, and note the hash of what it holds."""
    if isinstance(settings.pretrained, bool):
        if settings.pretrained_hash:
            raise InputError("pretrained_hash: needs a file or folder as pretrained.")
        return settings
    weights = Weights.named(settings.pretrained, settings.pretrained_hash)
    name = settings.convnet_type
    if name.startswith(PREFIX) and (not weights.hash or Path(weights.source).is_dir()):
        name = name.partition(".")[0]  # The tag names weights of timm's, which are not in use.
    located = {"pretrained": weights.source, "pretrained_hash": weights.hash, "convnet_type": name}
    return settings.model_copy(update=located)


def backbone_source(
    settings: Settings,
    input_format: InputFormat,
    mean: Sequence[float],
    std: Sequence[float],
    pretrained: bool,
) -> BackboneSource:
    """Return a learner's `new_backbone`. Without `pretrained`, it fetches no weights for now."""
    name = settings.convnet_type
    spec = BackboneSpec(
        input_format.channels,
        input_format.height,
        input_format.width,
        tuple(mean),
        tuple(std),
        settings.stem,
        tuple(settings.hidden_sizes),
        bool(settings.pretrained),
        settings.timm_resize,
        settings.timm_normalize,
        _weights(settings),
        settings.timm_input_size,
        input_format.zoom > 1,
    )

    def chosen(fetch: bool) -> BackboneSpec:
        return spec if fetch else replace(spec, pretrained=False)

    def build(fetch: bool) -> Backbone:
        backbone = create_backbone(name, chosen(fetch))
        return in_precision(FrozenBackbone(backbone)) if settings.freeze_backbone else backbone

    def build_frozen(fetch: bool) -> FrozenBackbone:
        if spec.pretrained and name.startswith(PREFIX):
            return in_precision(SharedBackbone(timm_name(name), chosen(fetch)))
        record_checksums(backbone := create_backbone(name, chosen(fetch)))
        return in_precision(FrozenBackbone(backbone))

    def in_precision(frozen: FrozenBackbone) -> FrozenBackbone:
        frozen.bf16 = settings.bf16_inference
        return frozen

    return BackboneSource(build, build_frozen, pretrained)


def require_weights(settings: Settings, input_format: InputFormat) -> None:
    """Load the weights now, so that missing or unfit ones are named before any work."""
    if settings.pretrained and settings.convnet_type.startswith(PREFIX):
        name = timm_name(settings.convnet_type)
        weights, size = _weights(settings), settings.timm_input_size
        model = pretrained_model(name, weights, torch.get_default_dtype(), size)
        if "patch_embed.proj.weight" in getattr(model, "resampled", ()):
            raise InputError(
                f"pretrained: {settings.pretrained} has patches of another size than "
                f"{settings.convnet_type}. Set convnet_type to the model that it was saved from."
            )
    elif _weights(settings):
        with torch.random.fork_rng([]):
            backbone_source(settings, input_format, [0.0], [1.0], pretrained=True)()


def _weights(settings: Settings) -> Weights | None:
    if not isinstance(source := settings.pretrained, str):
        return None
    return Weights(source, settings.pretrained_hash, settings.pretrained_entry)
