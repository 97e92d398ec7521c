"""From the keys of a file to a checked config."""

from collections.abc import Iterable, Mapping
from typing import Any

from ...models.core.base import LEARNERS, Learner
from ...utils.config_files import Values
from ...utils.data import DATASETS, TaskOptions
from ...utils.errors import InputError
from ...utils.files import user_path
from ...utils.options import changed_values, parse
from ...utils.registry import canonical_name
from . import SPLIT_KEYS, Config
from .backbones import with_located_weights
from .defaults import (
    TrainingDefaults,
    with_backbone_defaults,
    with_image_defaults,
    with_memory_defaults,
)
from .idle_keys import idle_keys, idle_warnings
from .keys import check_keys, part_name, required_name
from .layers import (
    SHORTHANDS,
    Source,
    inherited_options,
    merged,
    read_layers,
    respelled,
    without,
)
from .optimizer_choice import OptimizerChoice, chosen_names
from .plugins import load_learner, load_plugin
from .references import is_pilots, is_pycils, translated, with_pilots_defaults
from .settings import Machine, Settings


def load_config(
    source: Source, overrides: Iterable[tuple[str, Any]] = (), trust_plugins: bool = False
) -> Config:
    """Check a config file or mapping, after applying overrides in order."""
    return resolve(*read_layers(source, trust_plugins), *({key: value} for key, value in overrides))


def resolve(*given: Mapping[str, Any]) -> Config:
    """Merge the layers, of which later ones win, and check every key without touching any data."""
    names = _part_names(merged(given))
    learner = LEARNERS[names["model_name"]]
    layers = [translated(respelled(layer, learner.Options.aliases), learner) for layer in given]
    # A reference's file may mean another data set by its name.
    names["dataset"] = part_name("dataset", merged(layers)["dataset"])
    dataset_type = DATASETS[names["dataset"]]
    values = merged([*layers, names])
    from_pilot = is_pilots(values, learner)
    if from_pilot:
        values = without(learner.translate_keys(with_pilots_defaults(values)), "backbone_type")
    else:
        values = learner.translate_keys(values)
    values = dataset_type.task_defaults | with_memory_defaults(values, layers, learner)
    section = respelled(values).get("optimizer", {})
    notes = check_keys(without(values, "optimizer"), learner, dataset_type)

    def part(model: Any) -> Any:
        """A key belongs to the learner if it has it, and otherwise to the data set if that has."""
        owners = [learner.Options, dataset_type, model]
        claimed = [key for owner in owners[: owners.index(model)] for key in owner.model_fields]
        keys = [key for key in model.model_fields if key in values and key not in claimed]
        return parse(model, {key: values[key] for key in keys}, names["recipe"])

    machine, split = part(Machine), part(TaskOptions)
    if machine.continues:
        continues = str(user_path(machine.continues).resolve())
        machine = machine.model_copy(update={"continues": continues})
    if split.init_cls == split.increment:
        split = split.model_copy(update={"init_cls": 0})
    settings = _with_backbone(part(Settings), learner, split)
    unread = part(learner.Options).switched_off()
    defaults = TrainingDefaults(learner, settings, unread, from_pilot, any(map(is_pycils, layers)))

    inherited = inherited_options(layers)
    rule, base = chosen_names(section, learner.optimizer_defaults, inherited)
    for key in SHORTHANDS if rule == base else ():
        # The C-Flat repository's baseline runs take these options too.
        if key in section and any(key in layer for layer in given):
            notes.append(f"{key} = {section.pop(key)} has no effect under plain {base}.")
    optimizer = OptimizerChoice.parse(section, defaults.optimizer(rule), inherited)

    rates = defaults.rates(base) if optimizer.options.lr is None else {}
    derived_rates = without(rates, *values)
    values = derived_rates | with_image_defaults(values, dataset_type, settings)
    if "pooled" in dataset_type.model_fields and changed_values(split).keys() & SPLIT_KEYS:
        values = {"pooled": True} | values
    dataset, options = part(dataset_type), part(learner.Options)
    if dataset.has_domains:
        _check_domain_incremental(settings, learner, split)
    if settings.single_pass:
        _check_single_pass(settings, optimizer)
    idle = idle_keys(settings, split, dataset, options, optimizer)
    typed = {key: reason for key, reason in idle.items() if key not in derived_rates}
    notes += idle_warnings(typed, [settings, split, dataset, options], optimizer, settings.recipe)
    parts = settings, machine, dataset, split, learner, options, optimizer
    return Config(*parts, tuple(notes), idle)


def _part_names(values: Values) -> Values:
    """Load the plugins, and return them with the names that decide which keys there are."""
    if {"axes", "base"} & values.keys():
        raise InputError("This is a sweep file. Run it with: python main.py sweep --config FILE")
    load_learner(values.get("model_name"))
    listed = parse(Machine, {"plugins": values.get("plugins", [])}).plugins
    return {
        "plugins": list(dict.fromkeys(str(load_plugin(name)) for name in listed)),
        "model_name": required_name("model_name", values, list(LEARNERS)),
        "dataset": required_name("dataset", values, list(DATASETS)),
        "recipe": canonical_name("recipe", values.get("recipe", "pycil"), ("pycil", "cflat")),
    }


def _with_backbone(settings: Settings, learner: type[Learner], split: TaskOptions) -> Settings:
    backbone = part_name("convnet_type", settings.convnet_type or learner.default_backbone)
    derived = {"convnet_type": backbone}
    if settings.stem == "auto" and settings.dataset.startswith("imagenet") and split.init_cls:
        # PyCIL's rule: a large first task keeps more resolution.
        usual = backbone == "memo_resnet18" or settings.dataset in ("imageneta", "imagenetr")
        derived |= {} if usual else {"stem": "3x3_pooled"}
    return with_backbone_defaults(with_located_weights(settings.model_copy(update=derived)))


def _check_domain_incremental(
    settings: Settings, learner: type[Learner], split: TaskOptions
) -> None:
    if learner.needs_new_classes:
        raise InputError(
            f"model_name: {settings.model_name} needs new classes in every task, because "
            f"{learner.needs_new_classes}. The tasks of this data set bring new domains instead. "
            "Most other learners can learn those, such as replay or icarl."
        )
    for key in changed_values(split).keys() & SPLIT_KEYS:
        raise InputError(f"{key}: every task of {settings.dataset} has all the classes.")


def _check_single_pass(settings: Settings, optimizer: OptimizerChoice) -> None:
    conflicts = {
        "steps gives a phase another length": settings.steps,
        "the balanced sampler shows some images twice": settings.sampler == "balanced",
        f"{optimizer.options.name} reads further batches": optimizer.rule.fresh_batches,
    }
    for conflict in filter(conflicts.get, conflicts):
        raise InputError(f"single_pass: each image comes once, but {conflict}.")
