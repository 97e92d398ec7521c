"""Telling what a notebook's code changes as it runs, such as a log, from its constants."""

import dis
from collections import deque
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

_CONTAINERS = (list, dict, set, deque)
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "clear", "remove"}
_STORES = {"STORE_SUBSCR", "STORE_ATTR", "DELETE_SUBSCR"}


class Variables:
    """The globals, cells, attributes and entries that some functions assign to or fill."""

    def __init__(self) -> None:
        #: Each as the id of what holds it, and its name there.
        self._places: set[tuple[int, Any]] = set()
        #: Attributes that are changed through `self`, and may be the class's own.
        self._filled: set[str] = set()

    def find_in(self, function: FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for (root, *path), by_method in _targets(function.__code__):
            if root in cells:
                self._follow(cells[root], "", cell_value(cells[root]), path, by_method)
            elif root in function.__globals__:
                self._follow(
                    function.__globals__, root, function.__globals__[root], path, by_method
                )
            elif path:
                self._filled.add(path[0])

    def _follow(self, holder: Any, name: str, value: Any, path: list[str], by_method: bool) -> None:
        for step in path:
            members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            holder, name = value if isinstance(value, type) else members, step
            value = members.get(step)
        # A tensor's `add` changes nothing.
        if not by_method or value is None or isinstance(value, _CONTAINERS):
            self._places.add((id(holder), name))

    def has(self, holder: Any, name: Any = "") -> bool:
        return (id(holder), name) in self._places

    def without(self, holder: Any, members: Mapping[Any, Any]) -> dict[Any, Any]:
        """Return those of the holder's members that are constants."""
        filled = self._filled if isinstance(holder, type) else ()
        return {
            name: value
            for name, value in members.items()
            if not (self.has(holder, name) or (name in filled and isinstance(value, _CONTAINERS)))
        }


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _targets(code: CodeType) -> Iterator[tuple[list[str], bool]]:
    """Yield the names that lead to each thing that is changed, and whether a method changes it.

    For `a.b["c"].append(x)` those are a, b and c.
    """
    steps = list(dis.get_instructions(code))
    for index, step in enumerate(steps):
        calls = step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _MUTATORS
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            yield [step.argval], False
        elif calls or step.opname in _STORES:
            path = _path(steps, index)
            if step.opname == "STORE_ATTR" and path[-1:] != [step.argval]:
                path.append(step.argval)
            if path:
                yield path, calls
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _targets(constant)


def _path(steps: list[dis.Instruction], last: int) -> list[str]:
    """All steps that load a target begin at its place in the source."""
    path = []
    for index, step in enumerate(steps[: last + 1]):
        if _start(step) != _start(steps[last]):
            continue
        if _has_text_key(steps, index):
            path.append(steps[index - 1].argval)
        elif index < last and step.opname.startswith("LOAD_") and isinstance(step.argval, str):
            path.append(step.argval)
    return path


def _has_text_key(steps: list[dis.Instruction], index: int) -> bool:
    """Say whether a step reads or writes an entry such as x["name"], also as in `+=`."""
    step, before = steps[index], steps[index - 1]
    is_text = before.opname == "LOAD_CONST" and isinstance(before.argval, str)
    return is_text and step.opname in ("BINARY_SUBSCR", "BINARY_OP", "STORE_SUBSCR", "COPY")


def _start(step: dis.Instruction) -> Any:
    return step.positions and (step.positions.lineno, step.positions.col_offset)
