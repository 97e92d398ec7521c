"""The keys of ACIL and DS-AL, and how to read them from PyCIL's nested files."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field, PositiveFloat

from ...utils.errors import InputError, suggestion
from ...utils.logs import warn_of_input
from ...utils.options import scale_half_up
from ..core.options import LearnerOptions, LearningRate, Milestones, Weight
from ..core.phase import Schedule

#: The keys of PyCIL's `scheduler` object, with their names here.
_SCHEDULER = {
    "type": "init_schedule",
    "init_lr": "init_lr",
    "init_epochs": "init_epochs",
    "milestones": "init_milestones",
    "decay": "init_lr_decay",
    "warmup": "init_warmup",
}


@dataclass(frozen=True)
class DelayedSchedule(Schedule):
    """A schedule that begins after `delay` epochs, in which the rate rises from 0.001·η₀."""

    delay: int = 0

    def factor(self, epoch: float) -> float:
        if epoch < self.delay:
            return 0.001 + 0.999 * epoch / self.delay
        return super().factor(epoch - self.delay)

    def scaled(self, factor: float) -> Schedule:
        return Schedule.scaled(replace(self, delay=scale_half_up(self.delay, factor)), factor)


class AnalyticOptions(LearnerOptions):
    """The backbone's training in the first task, and the regression."""

    aliases = {"init_batch_size": "batch_size"}

    init_epochs: int = Field(160, ge=0, description="Epochs of the first task; 0 skips them.")
    init_lr: LearningRate = Field(0.1, description="Their learning rate.")
    init_schedule: Literal["MultiStep", "CosineAnnealing"] = Field(
        "MultiStep", description="Whether it drops in steps, or along a cosine to 1e-6."
    )
    init_milestones: Milestones = [120, 140]
    init_lr_decay: PositiveFloat = Field(0.1, description="The factor of each drop.")
    init_warmup: int = Field(0, ge=0, description="Epochs of warm-up, which delay that schedule.")
    init_weight_decay: Weight = Field(5e-4, description="Weight decay of the first task.")
    buffer_size: int = Field(8192, ge=1, description="D, the number of random features.")
    gamma: PositiveFloat = Field(0.1, description="γ, the ridge penalty.")
    IL_batch_size: int = Field(4096, ge=1, description="Images that join the regression at once.")
    inplace_repeat: int = Field(1, ge=1, description="How many times each image counts in it.")

    def initial_schedule(self) -> Schedule:
        basics = self.init_epochs, self.init_lr, self.init_weight_decay, self.batch_size
        if self.init_schedule == "CosineAnnealing":
            return DelayedSchedule(*basics, "cosine", min_lr=1e-6, delay=self.init_warmup)
        drops = tuple(self.init_milestones), self.init_lr_decay
        return DelayedSchedule(*basics, "steps", *drops, delay=self.init_warmup)

    def switched_off(self) -> dict[str, str]:
        if not self.init_epochs:
            keys = [key for key in type(self).model_fields if key.startswith("init_")]
            return dict.fromkeys({*keys, "batch_size"} - {"init_epochs"}, "init_epochs is 0")
        if self.init_schedule == "CosineAnnealing":
            return dict.fromkeys(("init_milestones", "init_lr_decay"), "init_schedule is a cosine")
        return {}


def flat_keys(given: Mapping[str, Any], own: Collection[str]) -> dict[str, Any]:
    """Unpack the data set's block of `configurations`, which may hold the learner's `own` keys.

    A key outside the block beats it, so that an override is never lost.
    """
    values, dataset = dict(given), given["dataset"]
    if values.pop("base_weight", None) is not None:
        raise InputError(
            "base_weight: PyCIL's backbone files cannot be read. To start from trained weights, "
            "choose a pretrained convnet_type or register your own, and set init_epochs to 0."
        )
    if "configurations" not in values:
        return _renamed(values)
    blocks = _object("configurations", values.pop("configurations"))
    if dataset not in blocks:
        warn_of_input(f"configurations has no effect, because it has no block for {dataset}.")
    place = f"configurations.{dataset}"
    block = _renamed(_object(place, blocks.get(dataset, {})))
    for key in block.keys() - own:
        hint = suggestion(key, own) or "Only the learner's own keys can stand there."
        raise InputError(f"{place}.{key}: unknown key. {hint}")
    return _laid_over(block, _renamed(values), place)


def _renamed(values: dict[str, Any]) -> dict[str, Any]:
    scheduler = _object("scheduler", values.pop("scheduler", {}))
    for key in scheduler.keys() - _SCHEDULER.keys():
        raise InputError(f"scheduler.{key}: unknown key. Choose from: {', '.join(_SCHEDULER)}.")
    values = _laid_over({_SCHEDULER[key]: v for key, v in scheduler.items()}, values, "scheduler")
    if "init_batch_size" in values:
        size = values.pop("init_batch_size")
        values = _laid_over({"batch_size": size}, values, "init_batch_size")
    return values


def _laid_over(weaker: dict[str, Any], values: dict[str, Any], place: str) -> dict[str, Any]:
    for key, value in weaker.items():
        if values.get(key, value) != value:
            warn_of_input(f"{key} is set twice: {values[key]} is used, not {value} from {place}.")
    return weaker | values


def _object(key: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{key}: must be an object, not {value!r}.")
    return dict(value)
