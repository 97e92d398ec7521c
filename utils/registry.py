"""Tables of named parts: learners, backbones and data sets."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from .errors import InputError, letters, sentences, suggestion
from .logs import tell_of_input

Part = TypeVar("Part")
Registered = TypeVar("Registered")


def canonical_name(key: str, name: object, valid: Iterable[str]) -> str:
    """Return the valid name that `name` spells, ignoring case and punctuation ("C-Flat")."""
    names = sorted(valid)
    for candidate in names:
        if isinstance(name, str) and letters(candidate) == letters(name):
            return candidate
    hint = sentences(suggestion(name, names), f"Choose from: {', '.join(names)}.")
    raise InputError(f"{key}: unknown name {name!r}. {hint}")


class Registry(dict[str, Part], Generic[Part]):
    """The parts that one config key chooses between. A user's part replaces a built-in namesake."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key

    def register(self, name: str) -> Callable[[Registered], Registered]:
        """Decorator that makes a class or function available under `name`."""

        def add(part: Any) -> Any:
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise InputError(f"{self.key}: {name!r} must consist of letters, digits and _.-")
            for other, taken in list(self.items()):
                # Running a notebook cell again redefines the same object.
                if letters(other) != letters(name) or _origin(taken) == _origin(part):
                    continue
                if is_built_in(part) == is_built_in(taken):
                    owner = getattr(inspect.getmodule(taken), "__file__", _origin(taken))
                    raise InputError(f"{self.key}: the name {name!r} is already taken by {owner}.")
                tell_of_input(f"{self.key}: your own {other} takes the place of the built-in one.")
                if is_built_in(part):
                    return part
                del self[other]
            self[name] = part
            return part

        return add

    def resolve(self, name: object) -> str:
        return canonical_name(self.key, name, self)


def is_built_in(part: Any) -> bool:
    return bool(part.__module__.startswith("flad."))


def _origin(part: Any) -> str:
    return f"{part.__module__}.{getattr(part, '__qualname__', type(part).__name__)}"
