"""A checked config. `resolution` makes one from the keys of a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...utils.config_files import Values
from ...utils.data import Dataset, TaskOptions
from ...utils.files import digest, read_json
from ...utils.options import identifying_values
from .layers import Overrides, as_pairs, read_layers, without
from .settings import Machine, Settings

if TYPE_CHECKING:
    from ...models.core.base import Learner
    from ...models.core.options import LearnerOptions
    from .optimizer_choice import OptimizerChoice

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
    #: Each dotted key that the others leave without effect, and why.
    idle: Mapping[str, str] = field(default_factory=dict)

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

    def for_seed(self, seed: int) -> Config:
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
