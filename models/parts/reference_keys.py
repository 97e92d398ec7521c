"""Helpers for `translate_keys`, which reads the files of other toolboxes."""

import json
from collections.abc import Mapping
from typing import Any

from ...utils.errors import InputError
from ...utils.logs import warn_of_input


def adam_as_adamw(values: dict[str, Any]) -> dict[str, Any]:
    """Read the optimizer's name "adam" as AdamW, unless its `base` is given too."""
    section = values.get("optimizer")
    section = dict(section) if isinstance(section, Mapping) else {"name": section}
    if str(section.get("name")).lower() != "adam" or "base" in section:
        return values
    warn_of_input(
        f'optimizer: for {values["model_name"]}, "adam" means AdamW, as in its reference code. '
        'Write "adamw" to say so, or set optimizer.base to "adam" for Adam itself.'
    )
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
