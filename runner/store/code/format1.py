"""Reading the record of format 1, which held a hash of the bytes of every file."""

import marshal
import sys
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from ....utils.files import read_json
from ...config.plugins import source_hash
from . import parts
from .imports import project_file
from .usage import Usage

_NEVER_HASHED = (
    "analysis/plots.py",
    "runner/commands/",
    "runner/figures.py",
    "runner/report/",
    "runner/sweep/",
    "utils/plotting.py",
)
_LEARNERS = "bic der ewc finetune foster icarl joint lwf memo podnet replay wa"


@cache
def released() -> dict[str, list[str]]:
    """For each file of release 0.1, its hash and any earlier one with the same arithmetic."""
    return read_json(Path(__file__).with_name("format1.json"))


def _new_place(file: str) -> str:
    if not file.endswith(".py"):
        return file.replace("convs/cpu/", "convs/kernels/cpu/")
    module = "flad." + file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    return project_file(module) or file


def part_states(recorded: Mapping[str, str], usage: Usage) -> dict[str, str]:
    """Return the states that a run of format 1 would have recorded for the parts that it uses."""
    states = dict.fromkeys(sorted(usage.parts), "1")
    for file, value in recorded.items():
        if file.startswith(("plugin ", "class ")) or value in released().get(file, ()):
            continue
        # The user had edited or added this file. Only its bytes are known.
        place = _new_place(file)
        if (part := parts.part_of(place)) and part in states:
            intact = value == source_hash(parts.source(place, loaded=False))
            alone = parts.files_of(part) == [place]
            states[part] = parts.state(part, loaded=False) if intact and alone else "1+unknown"
    return states


def shared_code(
    used: Collection[str], plugins: Mapping[Path, bytes], tracks: bool
) -> dict[str, str]:
    """Return the hashes by which release 0.1 named a shared phase of this run."""
    others = {f"models/{name}.py" for name in _LEARNERS.split()} - set(used)
    skipped = (*_NEVER_HASHED, *others, *(() if tracks else ("analysis/",)))
    hashes = {file: known[0] for file, known in released().items() if not file.startswith(skipped)}
    for number, (path, source) in enumerate(plugins.items()):
        hashes[f"plugin {number} {path.name}"] = source_hash(source)
    return hashes


def class_hash(kind: Any) -> str:
    """Hash a notebook's class as release 0.1 did, which missed some edits."""
    return source_hash(marshal.dumps(_behaviour(kind), 2))


def _behaviour(value: Any) -> Any:
    if isinstance(value, type):
        members = {k: v for k, v in vars(value).items() if not k.startswith("_abc")}
        fields = {k: repr(f.default) for k, f in getattr(value, "model_fields", {}).items()}
        return [(k, _behaviour(v)) for k, v in (members | fields).items() if k != "__firstlineno__"]
    if isinstance(value, FunctionType):
        code, module = value.__code__, vars(sys.modules.get(value.__module__, sys))
        used = [module.get(name) for name in code.co_names]
        own = [f for f in used if getattr(f, "__module__", value.__module__) == value.__module__]
        return [
            _behaviour(code),
            [_behaviour(getattr(f, "__code__", f)) for f in own if not isinstance(f, type)],
        ]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, [_behaviour(c) for c in value.co_consts]]
    return value if isinstance(value, int | float | str) else None
