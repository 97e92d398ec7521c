"""A model that timm, or a ViT that the transformers library saved in a folder or on the hub."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.errors import InputError, first_line
from ..utils.extras import import_extra
from ..utils.files import read_json
from .weight_files import read_file
from .weights import SETTINGS_FILES, TENSOR_FILES, Weights

#: From that library's names of the tensors to timm's.
_RENAMED = {
    r"^vit\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer": "blocks",
    r"^layernorm": "norm",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}
_BEYOND_THE_FEATURES = ("classifier.", "pooler.", "decoder.", "embeddings.mask_token")
_PREPROCESSING = ("mean", "std", "interpolation", "crop_pct", "crop_mode")
_BICUBIC = 3  # Pillow's number for it


def adopt_settings(model: Any, name: str, weights: Weights) -> None:
    """Check that timm's `model` has the saved one's shape, and give it its ε and preprocessing."""
    config, preprocessing = _settings(weights)
    if saved_by_timm(weights):
        if name != (own := f"timm:{config['architecture']}"):
            raise InputError(f"pretrained: {weights.source} was saved from {own}, not {name}.")
        card = config.get("pretrained_cfg", config)
        model.pretrained_cfg |= {key: card[key] for key in _PREPROCESSING if key in card}
        return
    if (kind := config.get("model_type")) != "vit" or config.get("hidden_act", "gelu") != "gelu":
        raise InputError(
            f"pretrained: {weights.source} is no plain ViT of the transformers library (its "
            f"model_type is {kind!r}). A model of the timm library is named as convnet_type, "
            "timm:NAME."
        )
    keys = ("hidden_size", "num_hidden_layers", "num_attention_heads", "patch_size")
    if (saved := tuple(map(config.get, keys))) != _shape(model):
        raise InputError(
            "pretrained: {} is a ViT of width {} with {} blocks, {} heads and patches of {} "
            "pixels, which {} is not. Set convnet_type to timm's model of that "
            "shape, such as timm:vit_base_patch16_224.".format(weights.source, *saved, name)
        )
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = config.get("layer_norm_eps", 1e-12)
    normalised = preprocessing.get("do_normalize", True)
    model.pretrained_cfg |= {
        "mean": preprocessing.get("image_mean", [0.5] * 3) if normalised else [0.0] * 3,
        "std": preprocessing.get("image_std", [0.5] * 3) if normalised else [1.0] * 3,
        "interpolation": "bicubic" if preprocessing.get("resample") == _BICUBIC else "bilinear",
        "crop_mode": "squash",
        "crop_pct": 1.0,
    }


def saved_by_timm(weights: Weights) -> bool:
    return "architecture" in _settings(weights)[0]


def tensor_file(weights: Weights) -> Path:
    failure = InputError(f"pretrained: {weights.source} has no {' or '.join(TENSOR_FILES)}.")
    for name in TENSOR_FILES:
        try:
            if path := _file(weights, name):
                return path
        except InputError as error:  # Offline, the other one may be in the cache.
            failure = error
    raise failure


def timm_tensors(weights: Weights) -> dict[str, Tensor]:
    """Return the tensors under timm's names, which has one matrix for queries, keys and values."""
    state = {}
    for name, tensor in read_file(tensor_file(weights)).items():
        for theirs, ours in _RENAMED.items():
            name = re.sub(theirs, ours, name)
        if not name.startswith(_BEYOND_THE_FEATURES):
            state[name] = tensor
    for name in [name for name in state if ".attn.query." in name]:
        parts = [state.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        state[name.replace("query", "qkv")] = torch.cat(parts)
    return state


def _shape(model: Any) -> tuple[int, ...] | None:
    if not isinstance(model, import_extra("timm.models", "timm").VisionTransformer):
        return None
    heads, patch = model.blocks[0].attn.num_heads, model.patch_embed.patch_size[0]
    return model.embed_dim, len(model.blocks), heads, patch


@cache
def _settings(weights: Weights) -> tuple[dict[str, Any], dict[str, Any]]:
    config, preprocessing = (_file(weights, name) for name in SETTINGS_FILES)
    if config is None:
        raise InputError(
            f"pretrained: {weights.source} has no config.json. Name a file of weights, or a "
            "folder that timm or the transformers library has saved."
        )
    return read_json(config), read_json(preprocessing) if preprocessing else {}


def _file(weights: Weights, name: str) -> Path | None:
    if weights.hash:
        path = weights.verified_path() / name
        return path if path.is_file() else None
    hub = import_extra("huggingface_hub", "timm")
    try:
        return Path(hub.hf_hub_download(weights.source, name))
    except Exception as error:  # The hub passes on the errors of whichever HTTP library it uses.
        absent = isinstance(error, hub.errors.EntryNotFoundError)
        if absent and not isinstance(error, hub.errors.LocalEntryNotFoundError):
            return None
        if absent and hub.try_to_load_from_cache(weights.source, name) is not None:
            return None  # The cache knows that the repository has no such file.
        raise InputError(
            f"pretrained: {weights.source} is no file or folder, and its {name} could not be "
            f"fetched from the Hugging Face hub: {first_line(error)}."
        ) from None
