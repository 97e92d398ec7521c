"""The flat table that every view of a report starts from.

It has a row for each group of runs, and a column for each axis along which they differ. The axes
are those of their sweep, or else the keys of their configs.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.files import digest
from ..config import BACKBONE_KEYS, labels, without
from ..config.labels import as_text, flatten, in_words, proper, setting_name, varying
from ..sweep.cell import ABSENT, describe
from .benchmarks import benchmark_keys
from .descriptions import descriptions
from .groups import INCIDENTAL, WHEN_KEYS, Group, data_keys
from .statistics import partition


class Kind(IntEnum):
    """What an axis changes. Unless told otherwise, a report compares the first kind that varies."""

    OPTIMIZER = 0
    LEARNER = 1
    OTHER = 2
    BACKBONE = 3
    BENCHMARK = 4


class AxisValue(NamedTuple):
    """A group's place on one axis: the value as the user wrote it, and as a reader sees it."""

    value: Any
    text: str
    #: Whether the value is the name of a group of keys.
    named: bool = False


def kind_of(keys: Iterable[str]) -> Kind:
    """Return the kind of an axis that changes these keys."""
    changed = {key.partition(".")[0] for key in keys}
    for kind, own in (
        (Kind.LEARNER, {"model_name"}),
        (Kind.BENCHMARK, benchmark_keys() - {*BACKBONE_KEYS}),
        (Kind.OPTIMIZER, {"optimizer"}),
        (Kind.BACKBONE, {*BACKBONE_KEYS}),
    ):
        if changed & own:
            return kind
    return Kind.OTHER


class RunTable:
    """Every group's value on every axis. No two groups of a benchmark have the same values.

    `contexts` says for each run of a sweep which launch made it.
    """

    def __init__(self, groups: list[Group], contexts: Mapping[Path, str] | None = None) -> None:
        self.groups, self._descriptions = groups, descriptions(groups)
        self.values: dict[Group, dict[str, AxisValue]] = {group: {} for group in groups}
        self.kinds: dict[str, Kind] = {}
        shared = len({frozenset(group.labels) for group in groups}) == 1
        #: The sweep's axes, if all groups have the same ones.
        self.swept = list(groups[0].labels) if shared else []
        #: The keys outside those axes that tell the sweep's launches apart.
        self.launch_keys: set[str] = set()
        if self.swept:
            self._read_axes()
            self._separate_launches(contexts or {})
        else:
            self._read_configs()
        self._separate_the_rest(bool(self.swept and contexts))
        self._separate_data()
        for group, own in self.values.items():
            for axis, level in own.items():
                if self.kinds[axis] == Kind.LEARNER and level.value == group.learner:
                    own[axis] = level._replace(text=group.title)

    def add_key(self, key: str, groups: Iterable[Group] | None = None) -> None:
        """Make a config key an axis, for the groups that have it."""
        self.kinds.setdefault(key, kind_of([key]))
        for group in self.groups if groups is None else groups:
            if key in group.values and key not in self.values[group]:
                value = group.values[key]
                self.values[group][key] = AxisValue(value, setting_name(key, value))

    def lines_along(self, axis: str) -> Iterable[list[Group]]:
        """Return each set of groups that only this axis of the sweep separates."""
        return partition(self.groups, lambda group: digest(without(group.labels, axis))).values()

    def changed_along(self, axis: str) -> set[str]:
        """Return the keys that differ within those sets."""
        changed: set[str] = set()
        for line in self.lines_along(axis):
            # The first group with a label is the latest launch's.
            steps = partition(line, lambda group: digest(group.labels[axis])).values()
            changed.update(varying([step[0].changed for step in steps]))
        return changed

    def title(self, group: Group, axes: Iterable[str], marked: bool = True) -> str:
        """Name a group by its places on these axes."""
        own, wanted = self.values[group], set(axes)
        order = sorted(own, key=lambda axis: self._rank(axis, own[axis]))
        texts = {axis: own[axis].text for axis in order}
        if marked and labels.is_our_variant(group.config["optimizer"]):
            bearers = [axis for axis in order if self.kinds[axis] == Kind.OPTIMIZER]
            bearer = "optimizer.period" if "optimizer.period" in own else (bearers or order)[0]
            aside = f" (with our variant of {proper('optimizer', group.rule)})"
            mark = " (our variant)" if bearers else aside
            texts[bearer] += "" if "our variant" in texts[bearer] else mark
        return ", ".join(filter(None, (text for axis, text in texts.items() if axis in wanted)))

    def describe_launch(self, group: Group) -> str:
        own = self.values[group]
        return describe({key: level.value for key, level in own.items() if key in self.launch_keys})

    def heading(self, axes: list[str]) -> str:
        """Say what these axes vary."""
        words = {Kind.LEARNER: "Learner", Kind.OPTIMIZER: "Optimizer", Kind.BACKBONE: "Backbone"}
        if {"optimizer", "optimizer.name"} & self.kinds.keys() - {*axes}:
            del words[Kind.OPTIMIZER]  # These are options of an optimizer that is named elsewhere.
        order = sorted(axes, key=lambda axis: (self.kinds[axis] != Kind.LEARNER, self.kinds[axis]))
        names = dict.fromkeys(words.get(self.kinds[axis], in_words(axis)) for axis in order)
        return ", ".join(names) if len(names) <= 2 else "Setting"

    def benchmark(self, group: Group) -> str:
        return self._descriptions[group].benchmark

    def _rank(self, axis: str, level: AxisValue) -> tuple[bool, bool]:
        """Learners come first, and names before options."""
        return self.kinds[axis] != Kind.LEARNER, "=" in level.text and not level.named

    def _read_axes(self) -> None:
        for axis in self.swept:
            named = any(_is_a_name(group, axis) for group in self.groups)
            self.kinds[axis] = kind_of(self.changed_along(axis) if named else [axis])
            for group in self.groups:
                value = group.labels[axis]
                if named:
                    self.values[group][axis] = AxisValue(value, _group_name(group, axis), True)
                elif not _lacks(group, axis):
                    self.values[group][axis] = AxisValue(value, setting_name(axis, value))
        for key, kind in (("model_name", Kind.LEARNER), ("optimizer.name", Kind.OPTIMIZER)):
            stated = key in self.swept or key.partition(".")[0] in self.swept
            spelled = any(
                self.kinds[axis] == kind and proper(key, g.values[key]) in level.text
                for g in self.groups
                for axis, level in self.values[g].items()
            )
            if len({g.values[key] for g in self.groups}) == 1 and not (stated or spelled):
                for group in self.groups:
                    self.values[group] = {key: self._name(group, key)} | self.values[group]
                self.kinds[key] = kind

    @staticmethod
    def _name(group: Group, key: str) -> AxisValue:
        return AxisValue(group.values[key], setting_name(key, group.values[key]))

    def _separate_launches(self, contexts: Mapping[Path, str]) -> None:
        """Add the keys in which launches differ, such as a smoke test's and the real one."""
        seen: Counter[str] = Counter()
        launches: dict[tuple[str, int], list[Group]] = {}
        for group in self.groups:
            context = contexts.get(group.runs[0].path, "")
            seen[place := digest([context, _as_written(group)])] += 1
            launches.setdefault((context, seen[place]), []).append(group)
        swept = {key: set(varying([g.changed for g in some])) for key, some in launches.items()}
        explained = set().union(*swept.values())
        launch_keys = [
            key for key in varying([g.changed for g in self.groups]) if key not in explained
        ]
        for namesakes in partition(self.groups, lambda group: digest(_as_written(group))).values():
            launch_keys += varying([group.changed for group in namesakes])
        stated = {key for group in self.groups for key in flatten(group.labels)}
        stated |= {"optimizer.name"} if "optimizer" in self.swept else set()
        for key in dict.fromkeys(launch_keys):
            if key not in stated:
                self.launch_keys.add(key)
                for launch, members in launches.items():
                    self.add_key(key, [] if key in swept[launch] else members)

    def _read_configs(self) -> None:
        self.add_key("model_name")
        self.add_key("optimizer.name")
        for group in self.groups:
            for key in self._descriptions[group].optimizer_keys:
                self.add_key(f"optimizer.{key}", [group])
        for same_learner in partition(
            self.groups, lambda g: (self.benchmark(g), g.learner)
        ).values():
            for key in varying([group.changed for group in same_learner]):
                if key.partition(".")[0] not in ("optimizer", *INCIDENTAL):
                    self.add_key(key)

    def _separate_the_rest(self, launched: bool) -> None:
        def twins() -> list[list[Group]]:
            places = partition(
                self.groups, lambda g: (self.benchmark(g), self.title(g, self.kinds))
            )
            return [alike for alike in places.values() if len(alike) > 1]

        for alike in twins():
            for key in varying([group.changed for group in alike]):
                self.launch_keys |= {key} - {*self.swept}
                # The latest launch's group is the one that the sweep's own name stands for.
                self.add_key(key, alike[1:] if launched else alike)
        for group in (group for alike in twins() for group in alike):
            self.kinds["variant"] = Kind.OTHER
            variant = self._descriptions[group].variant
            self.values[group]["variant"] = AxisValue(variant, variant)

    def _separate_data(self) -> None:
        """Keep a sweep's runs apart if its images changed between them."""
        keys = {*data_keys(), "prefix"}

        def dataset(group: Group) -> str:
            return digest({key: value for key, value in group.identity.items() if key in keys})

        for alike in partition(self.groups, dataset).values():
            if self.swept and len({group.data for group in alike if group.data}) > 1:
                self.launch_keys.add("data")
                self.kinds["data"] = Kind.BENCHMARK
                for group in (group for group in alike if group.data):
                    self.values[group]["data"] = AxisValue(
                        f"{group.data:.6}", f"data {group.data:.6}"
                    )


def _as_written(group: Group) -> dict[str, str]:
    """Return its labels, without the keys that a later layer has added to a group's name."""
    return {axis: re.sub(r" \(\S+=.*\)$", "", as_text(v)) for axis, v in group.labels.items()}


def _lacks(group: Group, axis: str) -> bool:
    """Say whether the sweep made this one run for all values of the axis."""
    return group.labels[axis] == ABSENT or (group.is_plain and axis in WHEN_KEYS)


def _is_a_name(group: Group, axis: str) -> bool:
    """Tell the name of a group of keys from a value of the key that the axis is called after."""
    label, key = group.labels[axis], "optimizer.name" if axis == "optimizer" else axis
    is_value = as_text(label).lower() == as_text(group.values.get(key)).lower()
    return isinstance(label, str) and not is_value and label not in (ABSENT, group.config.get(key))


def _group_name(group: Group, axis: str) -> str:
    name = as_text(group.labels[axis])
    for key in ("model_name", "optimizer.name", "dataset", "convnet_type"):
        if name == group.values[key]:
            return proper(key, name)
    return f"{axis}={name}" if name.replace(".", "").isdigit() else name
