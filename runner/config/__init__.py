"""From the keys of a file to a checked config."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...models.core.base import LEARNERS, Learner
from ...models.core.options import LearnerOptions
from ...utils.config_files import Values, find_config, merge, read_config
from ...utils.data import DATASETS, Dataset, TaskOptions
from ...utils.errors import InputError
from ...utils.files import Paths, digest, read_json, user_path, user_paths
from ...utils.options import changed_values, identifying_values, parse
from ...utils.registry import canonical_name
from .backbones import with_located_weights
from .defaults import (
    with_backbone_defaults,
    with_image_defaults,
    with_memory_defaults,
    with_rate_defaults,
)
from .earlier import upgraded
from .idle_keys import idle_keys
from .keys import check_keys, part_name, required_name
from .optimizer_choice import OptimizerChoice
from .pilot import from_pilot
from .plugins import load_learners, load_plugin, plugins_at_hand
from .settings import Machine, Settings

Overrides = Mapping[str, Any] | Iterable[tuple[str, Any]] | None
SEED_KEYS = ("seed", "train_seed")
BACKBONE_KEYS = (
    "convnet_type",
    "stem",
    "hidden_sizes",
    "pretrained",
    "pretrained_hash",
    "pretrained_entry",
    "timm_input_size",
    "timm_resize",
    "timm_normalize",
    "freeze_backbone",
)
OBSERVER_KEYS = ("eval_every", "step_eval", "track_flatness", "snapshot_every", "anytime_every")
SPLIT_KEYS = ("init_cls", "increment", "task_sizes")


@dataclass(frozen=True)
class Config:
    """A checked config with every default filled in. `notes` are things the user should hear."""

    settings: Settings
    machine: Machine
    dataset: Dataset
    split: TaskOptions
    learner: type[Learner]
    options: LearnerOptions
    optimizer: OptimizerChoice
    notes: tuple[str, ...] = ()

    @property
    def seeds(self) -> list[int]:
        seed = self.settings.seed
        return seed if isinstance(seed, list) else [seed]

    @property
    def seed(self) -> int:
        return self.seeds[0]

    @property
    def train_seed(self) -> int:
        return self.seed if self.settings.train_seed is None else self.settings.train_seed

    def for_seed(self, seed: int) -> "Config":
        return replace(self, settings=self.settings.model_copy(update={"seed": seed}))

    def values(self) -> Values:
        """Every key, as a config file would hold it."""
        values: Values = {}
        for part in (self.settings, self.dataset, self.split, self.options):
            values |= part.model_dump(mode="json")
        values |= {"optimizer": self.optimizer.values()} | self.machine.model_dump(mode="json")
        return values | self.dataset.model_dump(mode="json") | self.options.model_dump(mode="json")

    def identity(self) -> Values:
        """The keys that make this experiment what it is, apart from its seeds.

        Keys at their first defaults are left out, so that a new key or default renames no run.
        """
        identity: Values = {}
        for part in (self.settings, self.dataset, self.split, self.options):
            identity |= identifying_values(part, self.settings.recipe)
        identity["optimizer"] = self.optimizer.changed()
        if self.machine.continues:
            parent = read_json(Path(self.machine.continues) / "run.json")
            identity["continues"] = digest(parent["identity"])
        if self.settings.pretrained_hash:
            del identity["pretrained"]  # What the file holds counts, and not where it lies.
        return without(identity, *SEED_KEYS, "data_path")


def as_pairs(overrides: Overrides, plugin: Paths = ()) -> list[tuple[str, Any]]:
    """Return overrides and further plugins as the pairs that `load_config` applies in order."""
    pairs = list(overrides.items() if isinstance(overrides, Mapping) else overrides or ())
    return pairs + [("plugins+", str(path)) for path in user_paths(plugin)]


def without(values: Mapping[str, Any], *keys: str) -> Values:
    return {key: value for key, value in values.items() if key not in keys}


def load_config(
    source: str | Path | Mapping[str, Any],
    overrides: Iterable[tuple[str, Any]] = (),
    trust_plugins: bool = False,
) -> Config:
    """Check a config file or mapping, after applying overrides in order."""
    return resolve(load_values(source, overrides, trust_plugins))


def load_values(
    source: str | Path | Mapping[str, Any],
    overrides: Iterable[tuple[str, Any]] = (),
    trust_plugins: bool = False,
) -> Values:
    if isinstance(source, Mapping):
        parent = load_values(source["extends"], (), trust_plugins) if "extends" in source else {}
        values = upgraded(merge(parent, without(source, "extends", "$schema")))
    else:
        path = find_config(source)
        values = upgraded(read_config(path))
        if values.get("plugins") and path.with_name("run.json").exists():
            if not trust_plugins:
                raise untrusted(path.parent, values["plugins"])
            if isinstance(values["plugins"], list):
                values["plugins"] = plugins_at_hand(path.parent, values["plugins"])
    for key, value in overrides:
        values = override(values, key, value)
    return values


def override(values: Values, key: str, value: Any) -> Values:
    """Set one key. "plugins+" adds to the plugins instead."""
    if key == "plugins+" and isinstance(listed := values.get("plugins", []), list):
        return values | {"plugins": [*listed, value]}
    kept = without(values, "pretrained_hash") if key == "pretrained" else values
    return merge(kept, {key: value})


def untrusted(folder: Path, plugins: object) -> InputError:
    return InputError(
        f"{folder} needs code from outside the toolbox: {plugins}. Read it, and if you trust it, "
        "pass --trust-plugins to let it run."
    )


def resolve(given: Mapping[str, Any]) -> Config:
    """Check every key, without touching any data."""
    values = dict(given)
    if {"axes", "base"} & values.keys():
        raise InputError("This is a sweep file. Run it with: python main.py sweep --config FILE")
    notes = _expand_shorthands(values)
    load_learners()
    listed = parse(Machine, {"plugins": values.get("plugins", [])}).plugins
    values["plugins"] = list(dict.fromkeys(str(load_plugin(name)) for name in listed))

    for key, registry in (("model_name", LEARNERS), ("dataset", DATASETS)):
        values[key] = required_name(key, values, list(registry))
    learner, dataset_type = LEARNERS[values["model_name"]], DATASETS[values["dataset"]]
    recipe = canonical_name("recipe", values.get("recipe", "pycil"), ("pycil", "cflat"))
    values["recipe"] = recipe
    phases = list(learner.cflat_phases) if recipe == "cflat" else "all"
    if "backbone_type" in values.keys() - learner.Options.model_fields:
        values = without(learner.translate_keys(from_pilot(values)), "backbone_type")
    else:
        values = learner.translate_keys(values)
    values = with_memory_defaults(values, learner)
    notes += check_keys(without(values, "optimizer"), learner, dataset_type)

    def part(model: Any) -> Any:
        """A key belongs to the learner if it has it, and otherwise to the data set if that has."""
        owners = [learner.Options, dataset_type, model]
        claimed = [key for owner in owners[: owners.index(model)] for key in owner.model_fields]
        keys = [key for key in model.model_fields if key in values and key not in claimed]
        return parse(model, {key: values[key] for key in keys}, recipe)

    def choice() -> OptimizerChoice:
        section = values.get("optimizer", {})
        return OptimizerChoice.parse(section, phases, learner.optimizer_defaults)

    machine, split = part(Machine), part(TaskOptions)
    if machine.continues:
        continues = str(user_path(machine.continues).resolve())
        machine = machine.model_copy(update={"continues": continues})
    if split.init_cls == split.increment:
        split = split.model_copy(update={"init_cls": 0})
    settings = _with_backbone(part(Settings), learner, split)
    values = with_image_defaults(values, dataset_type, settings)
    idle = part(learner.Options).switched_off()
    values = with_rate_defaults(values, learner, settings, choice(), idle)
    dataset, options, optimizer = part(dataset_type), part(learner.Options), choice()
    if dataset.has_domains:
        _check_domain_incremental(settings, learner, split)
    if settings.single_pass:
        _check_single_pass(settings, optimizer)
    notes += idle_keys(settings, split, dataset, options, optimizer)
    return Config(settings, machine, dataset, split, learner, options, optimizer, tuple(notes))


def _with_backbone(settings: Settings, learner: type[Learner], split: TaskOptions) -> Settings:
    backbone = part_name("convnet_type", settings.convnet_type or learner.default_backbone)
    derived = {"convnet_type": backbone}
    if settings.stem == "auto" and settings.dataset.startswith("imagenet") and split.init_cls:
        # PyCIL's rule: a large first task keeps more resolution.
        usual = backbone == "memo_resnet18" or settings.dataset in ("imageneta", "imagenetr")
        derived |= {} if usual else {"stem": "3x3_pooled"}
    return with_backbone_defaults(with_located_weights(settings.model_copy(update=derived)))


def _expand_shorthands(values: Values) -> list[str]:
    if not isinstance(switch := values.pop("cflat", False), bool):
        raise InputError("cflat: must be true or false.")
    if switch:
        values |= merge({"recipe": "cflat"} | values, {"optimizer.name": "cflat"})
    section, notes = values.get("optimizer", "sgd"), []
    name = section.get("name", "sgd") if isinstance(section, Mapping) else section
    for key in ("rho", "lamb"):
        if key in values and str(name).lower() == "sgd":
            notes.append(f"{key} = {values.pop(key)} has no effect under plain SGD.")
        elif key in values:
            values |= merge(values, {f"optimizer.{key}": values[key]})
            del values[key]
    return notes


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
