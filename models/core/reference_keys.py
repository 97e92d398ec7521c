"""Keys that mean something else in a reference config."""

from collections.abc import Mapping
from typing import Any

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
