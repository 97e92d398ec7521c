"""Keys that another key leaves without effect."""

from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from ...convs import BACKBONES, mlp, pretrained, rep_resnet, resnet, vit
from ...models.core.options import LearnerOptions, MemoryOptions, rate_keys
from ...utils.data import Dataset, TaskOptions
from ...utils.options import changed_values, identifying_values
from .optimizer_choice import OptimizerChoice
from .optimizer_options import WHEN_KEYS, OptimizerOptions
from .settings import Settings

Reasons = dict[str, str]  # a key → why it has no effect
#: The keys that only some of the built-in backbones read, and the files of those.
_BACKBONE_KEYS = {
    "stem": (resnet.__name__, rep_resnet.__name__),
    "hidden_sizes": (mlp.__name__,),
    "timm_input_size": (pretrained.__name__,),
    "timm_resize": (pretrained.__name__, vit.__name__),
    "timm_normalize": (pretrained.__name__, vit.__name__),
}


def idle_keys(
    settings: Settings,
    split: TaskOptions,
    dataset: Dataset,
    options: LearnerOptions,
    optimizer: OptimizerChoice,
) -> Reasons:
    """Return the reason for each such key, by its dotted name."""
    reasons = _of_other_backbones(settings) | _of_weights(settings)
    reasons |= _of_memory(options, settings) | _of_schedules(options, optimizer.options)
    if not options.memory_keys(0):
        reasons["memory_bytes"] = "the learner keeps no images"
    if optimizer.is_plain:
        reason = f"{optimizer.options.name} is a plain optimizer"
        reasons |= {f"optimizer.{key}": reason for key in WHEN_KEYS}
    for group in (settings, split, dataset, options):
        reasons |= _switched_off("", group)
    return reasons | _switched_off("optimizer.", optimizer.rule)


def _switched_off(prefix: str, group: BaseModel) -> Reasons:
    # Rules are plain pydantic models, which need not have the method.
    own: Reasons = getattr(group, "switched_off", dict)()
    reasons = {prefix + key: reason for key, reason in own.items()}
    for key, inner in group:
        if isinstance(inner, BaseModel):
            reasons |= _switched_off(f"{prefix}{key}.", inner)
    return reasons


def idle_warnings(
    idle: Reasons, groups: Sequence[BaseModel], optimizer: OptimizerChoice, recipe: str
) -> list[str]:
    """Warn of the idle keys that the user changed. No warning names a value, so none repeats."""
    changed = [key for group in groups for key in _changed_keys("", group, recipe)]
    changed += _changed_keys("optimizer.", optimizer.rule, recipe)
    return [f"{key} has no effect, because {idle[key]}." for key in changed if key in idle]


def _changed_keys(prefix: str, group: BaseModel, recipe: str) -> Iterator[str]:
    identifying = identifying_values(group, recipe)
    for key in changed_values(group, recipe):
        if key in identifying:
            yield prefix + key
            if isinstance(inner := getattr(group, key), BaseModel):
                yield from _changed_keys(f"{prefix}{key}.", inner, recipe)


def _of_memory(options: LearnerOptions, settings: Settings) -> Reasons:
    if settings.memory_bytes and (keys := options.memory_keys(0)):
        return dict.fromkeys([*keys, "memory_per_class"], "memory_bytes sets the budget")
    if not isinstance(options, MemoryOptions):
        return {}
    if options.fixed_memory:
        return {"memory_size": "fixed_memory is true, so each class keeps memory_per_class images"}
    return {"memory_per_class": "fixed_memory is false, so all classes share memory_size images"}


def _of_schedules(options: LearnerOptions, optimizer: OptimizerOptions) -> Reasons:
    reasons: Reasons = {}
    for milestones, decay in (("milestones", "lrate_decay"), ("init_milestones", "init_lr_decay")):
        if optimizer.lr_schedule != "learner":
            reasons |= dict.fromkeys((milestones, decay), "optimizer.lr_schedule is set")
        elif getattr(options, milestones, None) == []:
            reasons[decay] = f"{milestones} is empty"
    for key in type(options).model_fields:
        if optimizer.lr is not None and key in rate_keys(type(options)):
            reasons[key] = "optimizer.lr replaces every phase's rate"
        if optimizer.weight_decay is not None and key.endswith("weight_decay"):
            reasons[key] = "optimizer.weight_decay replaces every phase's decay"
    return reasons


def _of_weights(settings: Settings) -> Reasons:
    return {} if settings.pretrained_hash else {"pretrained_entry": "pretrained names no file"}


def _of_other_backbones(settings: Settings) -> Reasons:
    name = settings.convnet_type
    home = pretrained.__name__ if name.startswith(pretrained.PREFIX) else BACKBONES[name].__module__
    if not any(home in readers for readers in _BACKBONE_KEYS.values()):
        return {}  # The user's own backbone may read any of them.
    idle = {key for key, readers in _BACKBONE_KEYS.items() if home not in readers}
    if settings.dataset.startswith("imagenet"):
        idle -= {"stem"}  # There the toolbox may have set it.
    return dict.fromkeys(idle, f"convnet_type is {name}")
