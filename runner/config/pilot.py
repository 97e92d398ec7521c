"""Reading the config files of LAMDA-PILOT (Sun et al., 2023), which `backbone_type` marks."""

import re
from collections.abc import Mapping
from typing import Any

from ...utils.errors import InputError

#: The tags matter: since timm 0.9, the bare name means other weights than PILOT's.
IN1K = "timm:vit_base_patch16_224.augreg_in21k_ft_in1k"
IN21K = "timm:vit_base_patch16_224.augreg_in21k"
_BACKBONE = re.compile(
    r"(?:pretrained_vit_b16_224|vit_base_patch16_224)(_in21k)?(_[a-z][a-z0-9_]*)?"
)
#: What PILOT takes for a key that is null.
_FOR_NULL = {"weight_decay": 5e-4, "min_lr": 1e-8}


def pilots_backbone(name: str) -> str | None:
    """Return the `convnet_type` that one of PILOT's names stands for."""
    if found := _BACKBONE.fullmatch(name.lower()):
        return IN21K if found[1] else IN1K
    resnet = re.match(r"pretrained_(resnet\d+)", name.lower())
    return f"timm:{resnet[1]}.tv_in1k" if resnet else None


def from_pilot(values: Mapping[str, Any]) -> dict[str, Any]:
    """Spell out what PILOT does unasked for any method. A key that is given keeps its value."""
    given, name = dict(values), values["backbone_type"]
    if not (backbone := pilots_backbone(str(name))):
        raise InputError(
            f"backbone_type: {name!r} is no name of PILOT's, such as vit_base_patch16_224. "
            "convnet_type names any other backbone."
        )
    given |= {key: value for key, value in _FOR_NULL.items() if given.get(key, 0) is None}
    if isinstance(given.get("prefix"), str):
        given["prefix"] = given["prefix"].strip()
    usual = {"timm_normalize": False, "timm_resize": "bilinear", "precision": "fp32"}
    return {"convnet_type": backbone} | usual | given
