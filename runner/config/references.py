"""Reading the config files of PyCIL, of the C-Flat repository and of LAMDA-PILOT.

Such a file trains as it does there, so it implies keys that a config of ours would have to give.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from ...models.core.base import Learner
from ...utils.config_files import Values
from ...utils.errors import InputError
from ...utils.logs import tell_of_input

#: The tags matter: since timm 0.9, the bare name means other weights than PILOT's.
IN1K = "timm:vit_base_patch16_224.augreg_in21k_ft_in1k"
IN21K = "timm:vit_base_patch16_224.augreg_in21k"
_BACKBONE = re.compile(
    r"(?:pretrained_vit_b16_224|vit_base_patch16_224)(_in21k)?(_[a-z][a-z0-9_]*)?"
)
#: PyCIL and its offspring have no default for any of these, so each of their files gives them all.
_PYCIL_KEYS = {"prefix", "shuffle", "init_cls", "increment", "convnet_type", "device"}
#: PyCIL keeps these in its code, and the C-Flat repository in its files.
_CFLAT_KEYS = {"init_epoch", "init_lr", "init_milestones", "epochs", "lrate", "milestones"}
#: What PILOT takes for a key that is null.
_FOR_NULL = {"weight_decay": 5e-4, "min_lr": 1e-8}


def pilots_backbone(name: str) -> str | None:
    """Return the `convnet_type` that one of PILOT's names stands for."""
    if found := _BACKBONE.fullmatch(name.lower()):
        return IN21K if found[1] else IN1K
    resnet = re.match(r"pretrained_(resnet\d+)", name.lower())
    return f"timm:{resnet[1]}.tv_in1k" if resnet else None


def is_pycils(layer: Mapping[str, Any]) -> bool:
    """Say whether this is a file of PyCIL's, or of a repository that grew out of it."""
    return layer.keys() >= _PYCIL_KEYS and isinstance(layer["device"], list)


def is_pilots(layer: Mapping[str, Any], learner: type[Learner]) -> bool:
    return "backbone_type" in layer and "backbone_type" not in learner.Options.model_fields


def translated(layer: Values, learner: type[Learner]) -> Values:
    """Spell out what a reference's file means there. Any other layer stays as it is."""
    if is_pilots(layer, learner):
        spelled_out = {"convnet_type": _backbone(layer["backbone_type"])} | layer
    elif is_pycils(layer) and layer.keys() >= _CFLAT_KEYS:
        spelled_out = learner.Options.cflat_defaults | layer
    elif is_pycils(layer) or learner.reference_key in layer:
        spelled_out = layer
    else:
        return layer
    spelled_out = learner.translate_reference(spelled_out)
    if implied := sorted(spelled_out.keys() - layer.keys() - {"convnet_type"}):
        settings = ", ".join(f"{key}={json.dumps(spelled_out[key])}" for key in implied)
        tell_of_input(f"This is a file of the reference code, so it implies: {settings}.")
    return spelled_out


def _backbone(name: object) -> str:
    if backbone := pilots_backbone(str(name)):
        return backbone
    raise InputError(
        f"backbone_type: {name!r} is no name of PILOT's, such as vit_base_patch16_224. "
        "convnet_type names any other backbone."
    )


def with_pilots_defaults(values: Values) -> Values:
    """Add what PILOT does unasked for any method. A key that is given keeps its value."""
    given: Values = values | {
        key: value for key, value in _FOR_NULL.items() if values.get(key, 0) is None
    }
    if isinstance(given.get("prefix"), str):
        given["prefix"] = given["prefix"].strip()
    return {"timm_normalize": False, "timm_resize": "bilinear", "precision": "fp32"} | given
