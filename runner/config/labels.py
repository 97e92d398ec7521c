"""Naming runs by what sets them apart."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from ...utils.data import DATASETS
from ...utils.errors import letters
from ...utils.files import PROJECT_ROOT
from .layers import without
from .settings import Machine

MEMORY_KEYS = ("memory_size", "memory_per_class", "fixed_memory", "memory_bytes")
#: What the registries say too, for the commands that do without torch.
PERIODIC_RULES = ("flad", "gam")
UPPER_BOUNDS = ("joint",)


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        inside = flatten(value) if isinstance(value, dict) else {}
        nested = {f"{key}.{inner}": item for inner, item in inside.items()}
        flat |= nested or {key: value}
    return flat


def varying(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose value is not the same in all, counting absence as a value."""
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if any(m.get(key) != mappings[0].get(key) for m in mappings)]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def assignments(values: Mapping[str, Any], keys: Iterable[str]) -> str:
    shown = {key: values[key] for key in keys if key in values}
    return ", ".join(f"{k.removeprefix('optimizer.')}={as_text(v)}" for k, v in shown.items())


@cache
def _names() -> dict[str, dict[str, str]]:
    return tomllib.loads((PROJECT_ROOT / "utils" / "names.toml").read_text(encoding="utf-8"))


def proper(key: str, name: str) -> str:
    """Spell a learner, optimizer, data set or backbone as papers do, if it is one of ours."""
    if key == "convnet_type" and (depth := re.fullmatch(r"resnet(\d+)", name)):
        return f"ResNet-{depth[1]}"
    return _names()[key.removesuffix(".name")].get(name.lower(), name)


def listed_place(key: str, name: str) -> int:
    """Return where a learner or optimizer usually stands in a table. A user's own comes last."""
    return [*_names()[key], name].index(name)


def axis_name(key: str) -> str:
    option = key.removeprefix("optimizer.")
    return _names()["symbols"].get(option, option) if option != key else key


def in_words(key: str) -> str:
    """Write a key as the header of a column, such as "Learning rate" or "ρ"."""
    if (name := axis_name(key)) in _names()["headers"]:
        return _names()["headers"][name]
    words = name.replace("_", " ").replace(".", " ")
    return words[0].upper() + words[1:] if words[:1].isascii() and words else words


def setting_name(key: str, value: Any) -> str:
    """Write one key's value for a reader, as in "iCaRL" or "ρ=0.1"."""
    if isinstance(value, dict) and key == "optimizer":
        parts = sorted(value.items(), key=lambda item: item[0] != "name")
        return ", ".join(setting_name(f"optimizer.{inner}", v) for inner, v in parts)
    if key in ("model_name", "optimizer", "optimizer.name", "dataset", "convnet_type"):
        return proper(key, as_text(value))
    return f"{axis_name(key)}={as_text(value)}"


def learns_domains(values: Mapping[str, Any]) -> bool:
    """Say whether a stored config has a task for each domain."""
    kind = DATASETS.get(values["dataset"])
    return bool(kind and kind.has_domains and not values.get("pooled"))


def memory_budget(values: Mapping[str, Any]) -> str:
    """Write how many images a config stores, as "2000" or "20/class"."""
    if values.get("memory_bytes") and values.keys() & {"memory_size", "minibatch_size"}:
        return f"{values['memory_bytes'] / 2**20:.6g} MiB"
    if values.get("fixed_memory"):
        return f"{values['memory_per_class']}/class"
    reservoir = values.get("buffer_size", 0) if "minibatch_size" in values else 0
    return str(values.get("memory_size", reservoir))


def is_our_variant(optimizer: Mapping[str, Any]) -> bool:
    """Say whether a `period` takes this rule away from the algorithm that was published."""
    return optimizer["name"] in PERIODIC_RULES and optimizer.get("period", 1) != 1


def distinguish(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Label each config by its learner and optimizer, and by what differs between namesakes."""
    flat = [flatten(without(config, *Machine.model_fields)) for config in configs]
    names = ("model_name", "optimizer.name")
    labels = []
    for config, values in zip(configs, flat, strict=True):
        namesakes = [other for other in flat if all(other[key] == values[key] for key in names)]
        ours = is_our_variant(config["optimizer"])
        keys = dict.fromkeys([*names, *varying(namesakes), *(["optimizer.period"] if ours else [])])
        label = ", ".join(setting_name(key, values[key]) for key in keys if key in values)
        labels.append(label + (" (our variant)" if ours else ""))
    return labels


def is_named(text: str, key: str, name: str) -> bool:
    """Say whether a text spells this learner, optimizer, data set or backbone."""
    return letters(text) in (letters(name), letters(proper(key, name)))
