"""Naming runs by what sets them apart."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import without
from .settings import Machine


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = (
            {f"{key}.{inner}": v for inner, v in value.items()} if isinstance(value, dict) else None
        )
        flat |= nested or {key: value}
    return flat


def varying(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose value is not the same in all, counting absence as a value."""
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if any(m.get(key) != mappings[0].get(key) for m in mappings)]


def assignments(values: Mapping[str, Any], keys: Iterable[str]) -> str:
    shown = {key: values[key] for key in keys if key in values}
    return ", ".join(
        f"{key.removeprefix('optimizer.')}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in shown.items()
    )


def distinguish(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Label each config by its learner and optimizer, and by what differs between namesakes."""
    flat = [flatten(without(config, *Machine.model_fields)) for config in configs]
    names = [f"{values['model_name']}, {values['optimizer.name']}" for values in flat]
    labels = []
    for name, values in zip(names, flat, strict=True):
        namesakes = [
            other for other_name, other in zip(names, flat, strict=True) if other_name == name
        ]
        labels.append(", ".join(filter(None, [name, assignments(values, varying(namesakes))])))
    return labels
