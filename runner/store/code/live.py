"""Classes from a notebook or script, which have no file to read, reduced to what they do."""

import dis
import enum
import functools
import hashlib
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from ....utils.files import digest
from .users_files import is_library
from .variables import Variables, cell_value

_NOT_WORK = {"NOP", "RESUME", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}
_BOOKKEEPING = ("_abc_", "model_fields", "model_computed_fields", "model_config")
_PLAIN = (type(None), int, float, complex, str, bytes, range, slice, enum.Enum, PurePath)


def is_users(module: str | None) -> bool:
    if module in ("__main__", "__mp_main__") or module not in sys.modules:
        return True
    file = vars(sys.modules[str(module)]).get("__file__")
    return bool(file) and str(module).partition(".")[0] != "flad" and not is_library(str(file))


class LiveCodeHash:
    """The code and constants that a class or function can reach, as plain data.

    What that code itself changes, such as a list that it logs to, is no constant.
    """

    def __init__(self, value: Any) -> None:
        #: The words by which it may name a module.
        self.words: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._variables = Variables()
        self._reduce(value, is_root=True)  # This finds them.
        self._seen = {}
        self.hash = digest(self._reduce(value, is_root=True))

    def _reduce(self, value: Any, is_root: bool = False) -> Any:
        if isinstance(value, (*_PLAIN, np.generic, torch.dtype, torch.device)):
            return ascii(value)
        if isinstance(value, tuple):
            return [self._reduce(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted((self._reduce(item) for item in value), key=str)
        if isinstance(value, CodeType):
            return self._code(value)
        if id(value) in self._seen:
            return ["seen", list(self._seen).index(id(value))]
        self._seen[id(value)] = value
        if isinstance(value, type | FunctionType):
            if not is_root and not is_users(value.__module__):
                self.words.update(value.__module__.split(".")[1:])
                # A library's decorator may hold the user's function.
                return [value.__qualname__, self._reduce(vars(value).get("__wrapped__"))]
            return self._class(value) if isinstance(value, type) else self._function(value)
        constant = self._variables.without(value, value) if isinstance(value, dict) else value
        return self._reduce(_contents(constant))

    def _class(self, kind: type) -> Any:
        members = {
            name: member
            for name, member in vars(kind).items()
            if not name.startswith(_BOOKKEEPING) and (name[:2] != "__" or function_in(member))
        }
        for name, field in (kind.model_fields if issubclass(kind, BaseModel) else {}).items():
            members[name] = (field.default, field.default_factory)
        return self._reduce(
            (kind.__bases__, *sorted(self._variables.without(kind, members).items()))
        )

    def _function(self, function: FunctionType) -> Any:
        self._variables.find_in(function)
        names, scope = set(_names(function.__code__)), function.__globals__
        used = self._variables.without(scope, {name: scope[name] for name in names & scope.keys()})
        for name, module in list(used.items()):
            if isinstance(module, ModuleType) and is_users(module.__name__):
                own = {key: vars(module)[key] for key in sorted(names & vars(module).keys())}
                used[name] = self._variables.without(vars(module), own)
        self.words |= names - {"flad"}
        constant = (cell for cell in function.__closure__ or () if not self._variables.has(cell))
        cells = tuple(map(cell_value, constant))
        defaults = function.__defaults__, function.__kwdefaults__
        return self._reduce((function.__code__, defaults, cells, *sorted(used.items())))

    def _code(self, code: CodeType) -> Any:
        """Leave out line numbers, the docstring, and the fillers that formatting adds."""
        steps = [step for step in dis.get_instructions(code) if step.opname not in _NOT_WORK]
        listed = []
        for step in steps:
            jumps = step.opcode in dis.hasjrel
            argument = sum(s.offset < step.argval for s in steps) if jumps else step.argval
            # Which of the two loads Python picks depends on the cell that holds an import.
            listed.append([step.opname.replace("_METHOD", "_ATTR"), self._reduce(argument)])
        return [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], listed]


def _contents(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to(torch.promote_types(value.dtype, torch.float32)).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, list | dict):
        return tuple(value.items() if isinstance(value, dict) else value)
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if function := function_in(value):
        return type(value), function
    # Other libraries' objects, such as loggers and progress bars, hold state that is no setting.
    library = type(value).__module__.partition(".")[0]
    settings = is_users(library) or library in ("argparse", "types", "torch", "torchvision")
    name = getattr(value, "__name__", None) if callable(value) else None
    held = settings or isinstance(value, BaseModel) or is_users(type(value).__module__)
    return type(value), name, getattr(value, "__dict__", None) if held else None


def function_in(member: Any) -> FunctionType | None:
    """Return the function that a method, property or decorator holds."""
    if isinstance(member, property | functools.cached_property):
        member = member.fget if isinstance(member, property) else member.func
    elif isinstance(member, staticmethod | classmethod | functools._lru_cache_wrapper):
        member = member.__wrapped__
    return member if isinstance(member, FunctionType) else None


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
