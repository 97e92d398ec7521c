"""Finding what a notebook or script has assigned to the toolbox's own classes and modules."""

import ast
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from .... import _sources
from .live import function_in, is_users


def patches(files: Iterable[str]) -> dict[str, Any]:
    """Return each value in these loaded files that their source did not put there, by its name."""
    found: dict[str, Any] = {}
    for file in files:
        name = f"flad.{file.removesuffix('.py').replace('/', '.')}"
        if not (module := sys.modules.get(name)):
            continue
        constants = _constants(file)
        found |= _changed(name.rpartition(".")[2], vars(module), constants[""])
        for title, kind in vars(module).items():
            own = isinstance(kind, type) and kind.__module__ == name and title in constants
            if own and not issubclass(kind, tuple):  # Python fills a NamedTuple's class itself.
                found |= _changed(title, vars(kind), constants[title])
                found |= _borrowed_methods(kind)
    return found


def _changed(owner: str, members: Mapping[str, Any], constants: dict[str, Any]) -> dict[str, Any]:
    def is_changed(name: str, value: Any) -> bool:
        if name.startswith("_") and not callable(value):
            return False  # Such as a cache.
        if name not in constants and type(value) in (bool, int, float, str, tuple):
            return owner[0].isupper()  # A new attribute of a class hides its parent's.
        if constants.get(name, ...) is not ...:
            return bool(type(value) is not type(constants[name]) or value != constants[name])
        code = function_in(value) or value
        return callable(code) and is_users(getattr(code, "__module__", None) or "builtins")

    return {f"{owner}.{name}": value for name, value in members.items() if is_changed(name, value)}


def _borrowed_methods(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the methods that belong to another of the toolbox's classes."""
    for name, member in vars(kind).items():
        if (function := function_in(member)) and function.__module__.startswith("flad."):
            home = function.__qualname__.rpartition(".")[0]
            if home not in ("", kind.__qualname__) and name[:2] != "__":
                yield f"{kind.__name__}.{name}", member


@cache
def _constants(file: str) -> dict[str, dict[str, Any]]:
    """Return what a file and each of its classes assign. What is no literal is an Ellipsis."""
    tree = ast.parse(_sources[file])
    bodies = {node.name: node.body for node in tree.body if isinstance(node, ast.ClassDef)}
    return {name: dict(_assigned(body)) for name, body in {"": tree.body, **bodies}.items()}


def _assigned(body: list[ast.stmt]) -> Iterator[tuple[str, Any]]:
    for statement in body:
        if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            continue
        target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        names = [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]
        yield from dict.fromkeys(names, ...).items()
        if statement.value and not isinstance(statement, ast.AugAssign):
            with suppress(ValueError, TypeError):
                value = ast.literal_eval(statement.value)
                yield from zip(names, value if len(names) > 1 else [value], strict=True)
