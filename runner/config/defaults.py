"""Defaults that depend on what the run is. A stored config spells each of them out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ...convs.pretrained import PREFIX, own_input_size
from ...models.core.base import Learner
from ...models.core.options import MemoryOptions, rate_keys
from ...optimizers import RULES, USUAL_BASES
from ...optimizers.bases import base_arguments
from ...optimizers.rule import IS_LENGTH
from ...utils.config_files import Values
from ...utils.data import Dataset
from ...utils.data.dataset import Resizable
from ...utils.data.sets.folder import Folder
from ...utils.options import default_values
from .settings import Settings

#: The largest first rate of each base, where the learner's rates were meant for something else.
_SUITABLE_RATE = {"sgd": 0.01, "adam": 0.001}
#: The share of that rate at which a pretrained backbone keeps what it knows.
_BACKBONE_SHARE = 0.01
#: The share of a rule's usual radius that suits pretrained weights.
_RADIUS_SHARE = 0.1


def with_memory_defaults(
    values: Values, layers: Sequence[Values], learner: type[Learner]
) -> Values:
    """The budget that is given last counts. Of two in one layer, that is the shared one."""
    given = [layer for layer in layers if layer.keys() & {"memory_size", "memory_per_class"}]
    if not given or not issubclass(learner.Options, MemoryOptions):
        return values
    return {"fixed_memory": "memory_size" not in given[-1]} | values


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


@dataclass(frozen=True)
class TrainingDefaults:
    """The rates and radii that suit a learner on its backbone."""

    learner: type[Learner]
    settings: Settings
    #: The learner's keys that have no effect in this run.
    idle: Collection[str]
    from_pilot: bool
    from_pycil: bool

    def optimizer(self, rule: str) -> Values:
        """Return the defaults of the `optimizer` section that differ from the general ones."""
        defaults: Values = {}
        own = dict(self.learner.optimizer_defaults)
        if self._is_pretrained():
            for key, field in RULES[rule].model_fields.items():
                if IS_LENGTH in field.metadata:
                    defaults[key] = _rounded(_RADIUS_SHARE * field.default)
        if self._tunes_pretrained_weights():
            defaults["backbone_lr_scale"] = _BACKBONE_SHARE
        as_in_cflat = rule == "cflat" and (self.from_pycil or self.from_pilot)
        if as_in_cflat or self.settings.recipe == "cflat":
            defaults["apply_to"] = list(self.learner.cflat_phases)
        if as_in_cflat:  # That repository gives every learner the same radius.
            own.pop("rho", None)
        return defaults | own

    def rates(self, base: str) -> Values:
        """Return the default rates, if they were meant for another base optimizer or backbone."""
        if not (rates := self._usual_rates()):
            return {}
        to_suitable = _suitable_rate(base) / max(rates.values())
        other_base = _family(base) != _family(self.learner.optimizer_defaults.get("base", "sgd"))
        if other_base and base not in USUAL_BASES:
            factor = to_suitable
        elif other_base and base == "sgd":
            factor = max(1.0, to_suitable)
        elif other_base or self._tunes_pretrained_weights():
            factor = min(1.0, to_suitable)
        else:
            factor = 1.0
        return {key: _rounded(rate * factor) for key, rate in rates.items() if factor != 1}

    def _usual_rates(self) -> Values:
        defaults = default_values(self.learner.Options, self.settings.recipe)
        used = [key for key in rate_keys(self.learner.Options) if key not in self.idle]
        return {key: defaults[key] for key in used if defaults.get(key)}

    def _is_pretrained(self) -> bool:
        weights = self.settings.pretrained
        return isinstance(weights, str) or (
            weights and self.settings.convnet_type.startswith(PREFIX)
        )

    def _tunes_pretrained_weights(self) -> bool:
        """Say whether rates that were meant for training from scratch meet pretrained weights."""
        meant_for_them = self.from_pilot or self.learner.default_backbone.startswith(PREFIX)
        trains = bool(self._usual_rates()) and not self.settings.freeze_backbone
        return self._is_pretrained() and trains and not meant_for_them


def _family(base: str) -> str:
    return "adam" if base == "adamw" else base


def _suitable_rate(base: str) -> float:
    """For the other bases, that is their own default."""
    return _SUITABLE_RATE.get(_family(base)) or base_arguments(base).get("lr") or 0.001


def _rounded(rate: float) -> float:
    return float(f"{rate:.6g}")
