"""Optional dependencies."""

import importlib
from typing import Any

from .errors import InputError


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or say how to install the extra that provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the {extra!r} extra ({error}). "
            f'In the flad-cil checkout, run: pip install ".[{extra}]"'
        ) from error
