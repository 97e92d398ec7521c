"""Defaults that depend on other keys. Each is spelled out, so that a stored config keeps it."""

from collections.abc import Collection, Mapping
from typing import Any

from ...convs.pretrained import PREFIX, own_input_size
from ...models.core.base import Learner
from ...models.core.options import MemoryOptions, rate_keys
from ...utils.config_files import Values, merge
from ...utils.data import Dataset
from ...utils.data.dataset import Resizable
from ...utils.data.sets.folder import Folder
from ...utils.options import default_values
from .optimizer_choice import OptimizerChoice
from .settings import Settings

#: The largest first rate of each base, where the learner's rates were meant for something else.
_SUITABLE_RATE = {"sgd": 0.01, "adam": 0.001}
#: The share of that rate at which a pretrained backbone keeps what it knows.
_BACKBONE_SHARE = 0.1


def with_memory_defaults(values: Values, learner: type[Learner]) -> Values:
    """Whichever of the two budgets is given counts. With both, it is the shared one as in PyCIL."""
    budgets = values.keys() & {"memory_size", "memory_per_class"}
    if not budgets or not issubclass(learner.Options, MemoryOptions):
        return values
    return {"fixed_memory": "memory_size" not in budgets} | values


def with_image_defaults(values: Values, dataset: type[Dataset], settings: Settings) -> Values:
    """Own images get the size of a timm backbone, and the random crop follows a changed size."""
    if issubclass(dataset, Folder) and settings.convnet_type.startswith(PREFIX):
        if "image_size" not in values:
            size = settings.timm_input_size or own_input_size(settings.convnet_type)
            return {"image_size": size} | values
    elif issubclass(dataset, Resizable) and values.get("image_size"):
        return ({"crop_padding": None} if default_values(dataset)["crop_padding"] else {}) | values
    return values


def with_backbone_defaults(settings: Settings) -> Settings:
    implied: Values = {"bf16_inference": settings.precision == "bf16"}
    if not (settings.pretrained and settings.convnet_type.startswith(PREFIX)):
        implied["timm_resize"] = "bilinear"  # No model card says otherwise.
    unset = implied.keys() - settings.model_fields_set
    return settings.model_copy(update={key: implied[key] for key in unset})


def with_rate_defaults(
    values: Values,
    learner: type[Learner],
    settings: Settings,
    optimizer: OptimizerChoice,
    idle: Collection[str],
) -> Values:
    """Scale the rates that are not given, if they were meant for another base or backbone."""
    defaults = default_values(learner.Options, settings.recipe)
    used = [key for key in rate_keys(learner.Options) if key not in idle]
    rates = {key: defaults[key] for key in used if defaults.get(key)}
    if not rates or optimizer.options.lr is not None:
        return values
    base = _family(optimizer.options.base)
    section: Any = values.get("optimizer")
    scaled = isinstance(section, Mapping) and "backbone_lr_scale" in section
    given = scaled or rates.keys() & values.keys()
    tunes = not given and _tunes_pretrained_weights(learner, settings)
    to_suitable = _SUITABLE_RATE[base] / max(rates.values())
    if base != _family(learner.optimizer_defaults.get("base", "sgd")):
        factor = (max if base == "sgd" else min)(1.0, to_suitable)
    else:
        factor = min(1.0, to_suitable) if tunes else 1.0
    values = {key: _rounded(rate * factor) for key, rate in rates.items() if factor != 1} | values
    return merge(values, {"optimizer.backbone_lr_scale": _BACKBONE_SHARE}) if tunes else values


def _tunes_pretrained_weights(learner: type[Learner], settings: Settings) -> bool:
    published = settings.pretrained and settings.convnet_type.startswith(PREFIX)
    pretrained = published or isinstance(settings.pretrained, str)
    made_for_them = learner.default_backbone.startswith(PREFIX)
    return pretrained and not (made_for_them or settings.freeze_backbone)


def _family(base: str) -> str:
    return "sgd" if base == "sgd" else "adam"


def _rounded(rate: float) -> float:
    return float(f"{rate:.6g}")
