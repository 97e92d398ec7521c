"""One run of a sweep: its config, and the labels that are read from that."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ...utils.config_files import Values, parse_value
from ...utils.errors import letters
from ..config import Config
from ..config.labels import flatten
from ..config.layers import full_key, respelled
from ..config.optimizer_options import PLAIN

#: The keys whose values are names, in which case and punctuation do not count.
_NAMES = ("model_name", "optimizer.name", "dataset")
#: The label of a run that lacks an axis's key, and so stands for all of its values.
ABSENT = "n/a"


@dataclass(frozen=True)
class Cell:
    """One run of a sweep."""

    #: What it runs with on each axis.
    labels: Values
    config: Config
    folder: Path
    #: Its place on each axis, as the file writes it.
    place: Values = field(default_factory=dict)
    #: Why a command-line override does not fit this run. That matters only if the run is chosen.
    problem: str | None = None
    #: The keys that it was given but does not have, each with the error that a lone run would get.
    dropped: Mapping[str, str] = field(default_factory=dict)
    #: The same for runs that were launched with the same keys outside the axes.
    context: str = ""

    @property
    def title(self) -> str:
        return describe(self.labels)

    @cached_property
    def settings(self) -> "RunSettings":
        return RunSettings.of(self.config, self.place)


class RunSettings:
    """The values of a run's keys and axes, under any of their spellings."""

    def __init__(self, values: Values, place: Values, aliases: Mapping[str, str] = {}) -> None:
        self.place, self._aliases = place, aliases
        self.values = values | flatten(values) | {"cflat": values["optimizer"]["name"] == "cflat"}

    @classmethod
    def of(cls, config: Config, place: Values) -> "RunSettings":
        return cls(config.values(), place, config.learner.Options.aliases)

    def full_key(self, key: str) -> str:
        return full_key(key, "", self._aliases)[0]

    def has(self, key: str) -> bool:
        return key in self.place or self.full_key(key) in self.values

    def get(self, key: str) -> Any:
        return self.values.get(self.full_key(key), self.place.get(key))

    def matches(self, key: str, wanted: Any) -> bool:
        """Say whether the run has this value, or stands at it on the axis of that name."""
        placed = key in self.place and same_value(self.place[key], wanted)
        return placed or (self.full_key(key) in self.values and self.runs_with(key, wanted))

    def runs_with(self, key: str, wanted: Any) -> bool:
        if self.full_key(key) == "optimizer.name" and same_value(wanted, PLAIN):
            return bool(self.values["optimizer.name"] == self.values["optimizer.base"])
        return same_value(self.get(key), wanted)

    def label(self, key: str, written: Any) -> Any:
        """Return the run's value of an axis's key, in the form in which the axis has it."""
        if isinstance(written, dict):
            inner = {name: self.label(f"{key}.{name}", value) for name, value in written.items()}
            return {name: value for name, value in inner.items() if self.has(f"{key}.{name}")}
        if self.full_key(key) not in self.values:
            return ABSENT
        if written == PLAIN and self.runs_with(key, PLAIN):
            return PLAIN
        return written if self.get(key) == written else self.get(key)

    def group_label(self, name: str, given: Mapping[str, Any], beaten: list[str]) -> str:
        """Return the name of a group of keys, mended where later layers have set `beaten` keys."""
        own = flatten(respelled(given))
        changed = [key for key in beaten if key in self.values and (key in own or key in _NAMES)]
        changed = [key for key in changed if key not in own or not self.runs_with(key, own[key])]
        if set(changed) & set(_NAMES):
            keys = dict.fromkeys([*changed, *own])
            return describe({key: self.values[key] for key in keys if key in self.values})
        return (
            f"{name} ({describe({key: self.values[key] for key in changed})})" if changed else name
        )


def same_value(one: Any, other: Any) -> bool:
    """Compare as a config does: "C-Flat" is cflat, "0.1" is 0.1, and an object has its name."""

    def plain(value: Any) -> Any:
        if isinstance(value, str) and value[:1] not in '[{"':
            value = parse_value(value)
        return letters(value) if isinstance(value, str) else value

    if isinstance(one, dict) and not isinstance(other, dict):
        one = one.get("name")
    return bool(plain(one) == plain(other))


def describe(labels: Values) -> str:
    known = {key: value for key, value in labels.items() if value != ABSENT}
    return " ".join(f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in known.items())
