"""Hashes of the code that a result came from."""

import marshal
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ...convs import BACKBONES
from ...models import LEARNERS
from ...utils.files import PROJECT_ROOT
from ..config import Config
from ..config.plugins import loaded_sources, source_hash

_FOLDERS = ("analysis", "convs", "models", "optimizers", "runner", "utils")
_ONLY_PRESENTATION = (
    "analysis/plots.py",
    "runner/commands/",
    "analysis/figures.py",
    "runner/report/",
    "runner/sweep/",
    "utils/plotting.py",
)


def _read_project() -> dict[str, str]:
    found = (path for folder in _FOLDERS for path in (PROJECT_ROOT / folder).rglob("[!.]*"))
    paths = [path for path in found if path.suffix in (".py", ".cpp", ".h")]
    return {
        p.relative_to(PROJECT_ROOT).as_posix(): source_hash(p.read_bytes()) for p in sorted(paths)
    }


# Read on import: a file edited later is not the code that this process runs.
PROJECT_HASHES = _read_project()


def _files(parts: Iterable[Any]) -> set[str]:
    """Return the project files in which these classes, functions or modules are defined."""
    names = (
        p.__name__ if isinstance(p, ModuleType) else getattr(p, "__module__", "") for p in parts
    )
    return {f"{str(name).removeprefix('flad.').replace('.', '/')}.py" for name in names}


def _files_used_by(learner: type) -> set[str]:
    """Return the files of the learner and its parents, and of whatever those import by name."""
    modules = [sys.modules.get(parent.__module__, sys) for parent in learner.__mro__]
    return _files([*learner.__mro__, *(part for m in modules for part in list(vars(m).values()))])


def code_fingerprint(config: Config, with_learner: bool = True) -> dict[str, str]:
    """Hash each file that can shape this run's numbers. Other learners' files cannot."""
    own = _files_used_by(config.learner) if with_learner else set()
    skipped = (*_ONLY_PRESENTATION, *(_files(LEARNERS.values()) - own))
    skipped += () if config.settings.track_flatness else ("analysis/",)
    hashes = {name: value for name, value in PROJECT_HASHES.items() if not name.startswith(skipped)}
    plugins = [path for path in map(Path, config.machine.plugins) if path in loaded_sources]
    hashes |= {
        f"plugin {n} {p.name}": source_hash(loaded_sources[p]) for n, p in enumerate(plugins)
    }
    parts = [
        *config.learner.__mro__,
        *type(config.optimizer.rule).__mro__,
        *type(config.dataset).__mro__,
    ]
    for part in [*parts, BACKBONES.get(config.settings.convnet_type, object)]:
        if not part.__module__.startswith(
            ("flad.", "flad_plugin_", "torch.", "pydantic.", "builtins")
        ):
            hashes[f"class {part.__qualname__}"] = source_hash(marshal.dumps(_behaviour(part), 2))
    return hashes


def _behaviour(value: Any) -> Any:
    """Reduce a class from a script or notebook to its code and constants, wherever it stands."""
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


def code_changes(recorded: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Say which of the recorded code is no longer as it was."""
    changed = [name for name, value in recorded.items() if current.get(name) != value]
    more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
    return [f"the code has changed ({', '.join(changed[:3])}{more})"] if changed else []
