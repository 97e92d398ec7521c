"""Reading the config files of LAMDA-PILOT (Sun et al., 2023), which `backbone_type` marks."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ...utils.errors import InputError

#: The tags matter: since timm 0.9, the bare name means other weights than PILOT's.
IN1K = "timm:vit_base_patch16_224.augreg_in21k_ft_in1k"
IN21K = "timm:vit_base_patch16_224.augreg_in21k"
_BACKBONE = re.compile(r"(?:pretrained_vit_b16_224|vit_base_patch16_224)(_in21k)?(.*)")
#: What PILOT takes for a key that is null.
_FOR_NULL = {"weight_decay": 5e-4, "min_lr": 1e-8}


def is_pilots(values: Mapping[str, Any]) -> bool:
    return "backbone_type" in values


def pilots_backbone(name: str) -> str | None:
    """Return the `convnet_type` that one of PILOT's names stands for."""
    if found := _BACKBONE.fullmatch(name.lower()):
        return IN21K if found[1] else IN1K
    resnet = re.match(r"pretrained_(resnet\d+)", name.lower())
    return f"timm:{resnet[1]}.tv_in1k" if resnet else None


def from_pilot(
    values: Mapping[str, Any], suffix: str, implied: Mapping[str, Any]
) -> dict[str, Any]:
    """Spell out what PILOT does unasked, and what is `implied` for one method.

    `suffix` ends the names of that method's backbones. A key that is given keeps its value.
    """
    given = dict(values)
    name = given.pop("backbone_type")
    found = _BACKBONE.fullmatch(str(name).lower())
    if not found or found[2] != suffix:
        raise InputError(
            f"backbone_type: {given['model_name']} takes vit_base_patch16_224{suffix} or "
            f"vit_base_patch16_224_in21k{suffix}, not {name!r}. convnet_type names any other."
        )
    given |= {key: value for key, value in _FOR_NULL.items() if given.get(key, 0) is None}
    if isinstance(given.get("prefix"), str):
        given["prefix"] = given["prefix"].strip()
    usual = {
        "convnet_type": pilots_backbone(name),
        "timm_normalize": False,
        "timm_resize": "bilinear",
        "precision": "fp32",
    }
    return usual | dict(implied) | given


def without_fixed_keys(values: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keys of which only PILOT's shipped value is implemented, and refuse other values."""
    for key in fixed.keys() & values.keys():
        if values[key] != fixed[key]:
            raise InputError(
                f"{key}: {values['model_name']} is implemented for {json.dumps(fixed[key])} only."
            )
    return {key: value for key, value in values.items() if key not in fixed}
