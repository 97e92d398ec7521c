"""Helpers for `translate_keys` and `translate_reference`, which read other toolboxes' files."""

import json
from collections.abc import Mapping
from typing import Any

from ...utils.errors import InputError
from ...utils.logs import tell_of_input, warn_of_input


def adam_as_adamw(values: dict[str, Any]) -> dict[str, Any]:
    """Read the optimizer's name "adam" as AdamW, as some references do."""
    section = values.get("optimizer") or {}
    if str(section.get("name")).lower() != "adam" or "base" in section:
        return values
    tell_of_input('optimizer: in this file of the reference code, "adam" means AdamW.')
    return values | {"optimizer": section | {"name": "adamw"}}


def is_pilots(values: Mapping[str, Any]) -> bool:
    return "backbone_type" in values


def as_in_pilot(values: dict[str, Any], **implied: Any) -> dict[str, Any]:
    """Add to a file of PILOT's the keys that make a method behave as it does there."""
    return implied | values if is_pilots(values) else values


def without_keys(
    values: dict[str, Any], *unused: str, fixed: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """Drop the `unused` keys with a warning, and those of which only one value is implemented."""
    for key in fixed.keys() & values.keys():
        if values[key] != fixed[key]:
            only = json.dumps(fixed[key])
            raise InputError(f"{key}: {values['model_name']} is implemented for {only} only.")
    if given := [key for key in values if key in unused]:
        warn_of_input(f"{values['model_name']} has no use for: {', '.join(given)}.")
    return {key: value for key, value in values.items() if key not in (*unused, *fixed)}
