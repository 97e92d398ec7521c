"""Keeping the runs that meet the KEY=VALUE texts of `--only`."""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any, TypeVar

from ...utils.config_files import parse_value
from ...utils.errors import InputError, suggestion
from ..config.labels import as_text
from .cell import RunSettings

Item = TypeVar("Item")


def meeting(
    conditions: Sequence[str], items: Sequence[Item], runs: Sequence[RunSettings]
) -> list[Item]:
    """Keep the items whose run matches every key, in any of the values given for it."""
    wanted = _parsed([conditions] if isinstance(conditions, str) else conditions)
    for key, values in wanted.items():
        for value in values:
            if not any(run.matches(key, value) for run in runs):
                raise InputError(f"--only: {no_run_has(key, value, runs)}")
    met = [all(any(run.matches(key, v) for v in wanted[key]) for key in wanted) for run in runs]
    if not any(met):
        raise InputError("--only: no run meets all of these conditions.")
    return list(compress(items, met))


def _parsed(conditions: Sequence[str]) -> dict[str, list[Any]]:
    wanted: dict[str, list[Any]] = {}
    for condition in conditions:
        key, equals, text = condition.partition("=")
        if not equals:
            raise InputError(f"--only: expected KEY=VALUE, not {condition!r}.")
        parts = [text] if text.startswith(("[", "{")) else text.split(",")
        wanted.setdefault(key, []).extend(map(parse_value, parts))
    return wanted


def no_run_has(key: str, value: Any, runs: Sequence[RunSettings]) -> str:
    if not any(run.has(key) for run in runs):
        known = {name for run in runs for name in (*run.place, *run.values)}
        return f"{key!r} is neither an axis nor a key. {suggestion(key, known)}"
    found = {as_text(run.get(key)) for run in runs if run.has(key)}
    return f"no run has {key}={as_text(value)}. {hint(value, found)}"


def hint(word: Any, choices: Collection[str]) -> str:
    return suggestion(word, choices) or f"Choose from: {', '.join(sorted(choices))}."
