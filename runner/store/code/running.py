"""Describing the code that this process would run for a config."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...config import Config
from ...config.plugins import loaded_sources
from .edits import edited_files, module_words, used_files
from .live import LiveCodeHash
from .parts import chosen, names_in_use
from .patches import patches
from .revisions import revision
from .syntax import parsed
from .users_files import UsersFiles, users_file
from .version import PATCHED, CodeVersion

_NO_OWN_CODE = ("flad.", "flad_plugin_", "torch.", "pydantic.", "builtins")


def running_code(config: Config, learner: bool = True, rule: bool = True) -> CodeVersion:
    """Describe the code that this process would run, or would with any learner or no rule."""
    values, paths = config.values(), map(Path, config.machine.plugins)
    parts = chosen(values, learner, rule)
    files = UsersFiles({p: loaded_sources[p] for p in paths if p in loaded_sources}, parts)
    live = {name: LiveCodeHash(part) for name, part in _live_code(parts, files).items()}
    words = [
        *(module_words(f.source) for f in files.values()),
        *(b.words for b in live.values()),
    ]
    names, (hashes, places) = names_in_use(values, parts), files.described()
    live |= _patched(used_files(names, set().union(*words), loaded=True), files)
    return CodeVersion(
        {name: revision(name) for name in names},
        edited_files(names, set().union(*words), loaded=True),
        hashes | {name: behaviour.hash for name, behaviour in live.items()},
        places,
    )


def _patched(used: Iterable[str], files: UsersFiles) -> dict[str, LiveCodeHash]:
    """Describe what was assigned to the methods' code. A plugin's is part of its file."""
    codes = [code for file in files.values() if (code := parsed(file.source))]
    methods = [file for file in sorted(used) if file.startswith(("models/", "optimizers/"))]
    return {
        f"class {name}{PATCHED}": LiveCodeHash(value)
        for name, value in patches(methods).items()
        if not any(set(name.split(".")) <= code.words for code in codes)
    }


def _live_code(parts: Mapping[str, list[Any]], files: UsersFiles) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for part in (part for family in parts.values() for part in family):
        module = getattr(part, "__module__", "")
        if not module.startswith(_NO_OWN_CODE) or _is_another_configs_plugin(module, files):
            label = f"class {getattr(part, '__qualname__', type(part).__name__)}"
            # Two augmentations may both be a Compose, or a lambda.
            shared = not isinstance(part, type) and found.get(label, part) is not part
            found[f"{label} {len(found)}" if shared else label] = part
    return found


def _is_another_configs_plugin(module: str, files: UsersFiles) -> bool:
    if not module.startswith("flad_plugin_") or users_file(module) in files:
        return False
    source = loaded_sources.get(Path(vars(sys.modules[module])["__file__"]))
    return all(source != file.source for file in files.values())
