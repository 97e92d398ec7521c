"""Failures that the user can act on. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class FladError(Exception):
    """A run or command could not go on."""

    exit_code = 1


class InputError(FladError, ValueError):
    """A config, argument, plugin or data set is wrong. Nothing was trained."""

    exit_code = 2


class StaleRunError(FladError):
    """A run folder was made by other code or from other data."""

    exit_code = 3


def suggestion(wrong: object, valid: Iterable[str]) -> str:
    """Return "Did you mean ...?" with the nearest valid name."""
    names = {name.lower(): name for name in valid}
    nearest = difflib.get_close_matches(str(wrong).lower(), names, n=1, cutoff=0)
    return f"Did you mean {names[nearest[0]]!r}?" if nearest else ""
