"""Naming every setting in which a run departs from a published one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from ..config import OBSERVER_KEYS, SEED_KEYS, SPLIT_KEYS
from ..config.labels import (
    MEMORY_KEYS,
    as_text,
    flatten,
    is_named,
    learns_domains,
    memory_budget,
)
from ..config.optimizer_options import WHEN_KEYS
from ..config.settings import Machine
from .figures import Published, bundled
from .settings import published_settings

#: Keys that leave accuracy as it is, or that are compared by their effect.
_NOT_COMPARED = {
    *("model_name", "dataset", "convnet_type", "recipe", "prefix", "compile", "data_path"),
    *(
        "precision",
        "bf16_inference",
        "pretrained_hash",
        *SEED_KEYS,
        *SPLIT_KEYS,
        *MEMORY_KEYS,
        *OBSERVER_KEYS,
    ),
    *Machine.model_fields.keys() - {"continues"},
}
#: A partial copy of one of these data sets has the same keys as the whole.
_IMAGES_A_CLASS = {"cifar10": 5000, "cifar100": 500, "cifar224": 500, "tinyimagenet": 500}


@dataclass(frozen=True)
class Setting:
    """How one or more runs were made."""

    values: Mapping[str, Any]
    identity: Mapping[str, Any]
    seeds: Sequence[int]
    #: The number of classes after each task.
    classes: Sequence[int]
    #: The number of training images in the first phase, if it has begun.
    first_images: int | None

    @cached_property
    def dotted_values(self) -> dict[str, Any]:
        return flatten(self.values)


@dataclass(frozen=True)
class Match:
    row: Published
    #: Each setting in which the run is known to differ, and each that the source leaves open.
    departures: list[str]
    unstated: list[str]
    #: Which of the source's readings the run follows best.
    reading: int = 0


def counterparts(setting: Setting, rows: Iterable[Published]) -> list[Match]:
    """Return the rows that were made as this run was, or else those that come nearest."""
    values = setting.values
    matches = [
        min(_matches(setting, row), key=lambda match: len(match.departures))
        for row in rows
        if is_named(row.method, "model_name", values["model_name"])
        and is_named(
            row.dataset or row.benchmark or values["dataset"], "dataset", values["dataset"]
        )
    ]

    def distance(match: Match) -> tuple[int, bool]:
        return len(match.departures), any(d.startswith("the optimizer") for d in match.departures)

    least = min(map(distance, matches), default=None)
    return [match for match in matches if distance(match) == least]


def _matches(setting: Setting, row: Published) -> Iterator[Match]:
    values = setting.values
    findings = [
        *_split(setting, row),
        *_partial_copy(setting),
        *_class_order(setting, row),
        *_stated("the memory", memory_budget(values), row.memory),
        *_backbone(values["convnet_type"], row.backbone),
    ]
    if row.differs:
        findings.append((True, row.differs))
    if values["precision"] == "bf16" and "precision=bf16" not in row.settings:
        findings.append((True, "precision is bf16 here"))
    if values["plugins"] and row in bundled():
        findings.append((True, "it loads plugins here"))
    if not (row.dataset or row.benchmark):
        findings.append((False, f"the data set ({values['dataset']} here)"))
    if not row.classifier:
        findings.append((False, "the classifier (the head here)"))
    if "training" in row.unstated or not row.settings:
        findings.append((False, "most settings of training"))
    for reading in range(len(row.readings())):
        found = [*findings, *_other_keys(setting, row, reading)]
        departures = [text for departs, text in found if departs]
        yield Match(row, departures, [text for departs, text in found if not departs], reading)


#: Whether the run departs in a setting (or else the source does not state it), and the words.
Findings = Iterator[tuple[bool, str]]


def _stated(what: str, ours: str, theirs: str) -> Findings:
    if not theirs:
        yield False, f"{what} ({ours} here)"
    elif ours != theirs:
        yield True, f"{what} is {ours} here and {theirs} there"


def _split(setting: Setting, row: Published) -> Findings:
    if learns_domains(setting.values):
        # Its own keys say which domains they are.
        if row.task_count not in (None, tasks := len(setting.classes)):
            yield True, f"the split is {tasks} domains here and {row.task_count} tasks there"
        return
    sizes = _task_sizes(setting.classes)
    if not row.fits_split(sizes):
        yield True, f"the split is {_describe(sizes)} here and {_stated_split(row, sizes)} there"
    elif row.increment is None:
        yield False, f"the split ({_describe(sizes)} here)"


def _task_sizes(classes: Sequence[int]) -> list[int]:
    """Return each task's new classes, from the number of classes after each."""
    return [total - known for known, total in pairwise([0, *classes])]


def _describe(sizes: Sequence[int]) -> str:
    if len(set(sizes)) == 1:
        return f"{len(sizes)} × {sizes[0]} classes"
    if len(set(sizes[1:])) == 1:
        return f"{sizes[0]} + {_describe(sizes[1:])}"
    return f"{list(sizes)} classes"


def _stated_split(row: Published, ours: Sequence[int]) -> str:
    if row.increment:
        later = [row.increment] * ((row.task_count or len(ours)) - 1)
        return _describe([row.init_cls or row.increment, *later])
    stated = [
        f"{row.task_count} tasks" if row.task_count else "",
        f"{row.init_cls} classes first" if row.init_cls else "",
    ]
    return " with ".join(filter(None, stated))


def _class_order(setting: Setting, row: Published) -> Findings:
    seeds = [row.seed] if row.seed in setting.seeds else setting.seeds
    theirs = "" if row.seed is None else str(row.seed)
    return _stated("the seed", ", ".join(map(str, seeds)), theirs)


def _backbone(ours: str, theirs: str) -> Findings:
    (model, _, tag), (their_model, _, their_tag) = ours.partition("."), theirs.partition(".")
    if not is_named(their_model, "convnet_type", model):
        yield from _stated("the backbone", ours, theirs)
    elif model.startswith("timm:"):
        yield from _stated("the weights' tag", tag or "timm's default", their_tag)


def _other_keys(setting: Setting, row: Published, reading: int) -> Findings:
    learner, dataset = setting.values["model_name"], setting.values["dataset"]
    ours = setting.dotted_values
    theirs, idle = published_settings(row, reading, learner, dataset)
    names = ours["optimizer.name"], theirs["optimizer.name"]
    if names[0] != names[1]:
        yield True, f"the optimizer is {names[0]} here and {names[1]} there"
    if names[0] != names[1] or names[0] == ours["optimizer.base"]:
        idle |= {"optimizer.name", *(f"optimizer.{key}" for key in WHEN_KEYS)}
    changed = flatten(setting.identity).keys() | flatten(row.readings()[reading]).keys()
    # A key that only one of the two has counts where somebody has set it.
    for key in ours.keys() & theirs.keys() | changed:
        here, there = ours.get(key), theirs.get(key)
        rules_own = key.startswith("optimizer.") and names[0] != names[1] and None in (here, there)
        if key.partition(".")[0] in _NOT_COMPARED or key in idle or rules_own:
            continue
        if key in row.unstated:
            yield False, f"{key} ({as_text(here)} here)"
        elif here != there:
            yield True, f"{key} is {as_text(here)} here and {as_text(there)} there"


def _partial_copy(setting: Setting) -> Findings:
    ours = setting.first_images
    whole = _IMAGES_A_CLASS.get(setting.values["dataset"], 0) * setting.classes[0]
    if (
        ours is not None
        and ours < whole
        and not (setting.values["train_per_class"] or setting.values["val_fraction"])
    ):
        yield True, f"the first task has {ours} training images here and {whole} there"
