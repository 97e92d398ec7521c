"""Which code a run uses."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ....convs import BACKBONES
from ....convs.pretrained import PREFIX, TimmBackbone
from ....models import LEARNERS
from ....optimizers import BASES, RULES
from ....utils.data import AUGMENTATIONS, DATASETS
from ...config.plugins import load_learners
from . import parts
from .imports import imported_modules, package_of, project_file, users_file
from .syntax import parsed

#: The modules that a run uses only when one of these keys is set.
_SWITCHED = {
    "average_decay": "flad.runner.training.averaged flad.optimizers.averaging",
    "continues": "flad.runner.extension",
    "eval_every": "flad.runner.training.observers.accuracy",
    "image_size": "flad.utils.data.image_files",
    "pretrained_hash": "flad.convs.weights",
    "snapshot_every": "flad.runner.training.observers.flatness",
    "step_eval": "flad.runner.training.observers.accuracy",
    "track_flatness": "flad.runner.training.observers.flatness",
}
#: A user's modules as they were when a run first used them: (the module's spec, its source).
_first_seen: dict[Path, tuple[Any, bytes]] = {}


class UsersFile(NamedTuple):
    """A plugin or a module of the user's, and the names in it that the run uses."""

    source: bytes
    roots: frozenset[str]


def chosen(values: Mapping[str, Any], learner: bool = True, rule: bool = True) -> dict[str, Any]:
    """Return the names that a config chooses, with their classes if this process knows them."""
    load_learners()
    names = [
        *([(values["model_name"], LEARNERS)] if learner else []),
        *([(values["optimizer"]["name"], RULES)] if rule else []),
        (values["dataset"], DATASETS),
        (values["convnet_type"], BACKBONES),
    ]
    if isinstance(listed := values.get("augmentations"), list):  # It may be a plugin's own key.
        names += [(name, AUGMENTATIONS) for name in map(str, listed) if name in AUGMENTATIONS]
    found: dict[str, Any] = {}
    for name, registry in names:
        known = TimmBackbone if name.startswith(PREFIX) else registry.get(name)  # type: ignore[attr-defined]
        found.setdefault(name, []).extend([known] if known else [])
    return found


def ancestry(chosen_parts: Mapping[str, list[Any]]) -> list[Any]:
    """Return the chosen classes and functions, and all that they inherit from."""
    listed = [part for same_name in chosen_parts.values() for part in same_name]
    return [parent for part in listed for parent in getattr(part, "__mro__", [part])]


class Usage:
    """The toolbox's parts and the user's files that a config's values lead to. It runs no plugin.

    Without `learner` or `rule`, it is what the run would use with any learner, or with plain steps.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        plugins: Mapping[Path, bytes],
        learner: bool = True,
        rule: bool = True,
    ) -> None:
        self.parts: set[str] = set()
        self.files: dict[Path, UsersFile] = {}
        self.chosen = chosen(values, learner, rule)
        self._names = frozenset(self.chosen)
        self._add_part(parts.CORE)
        classes = ancestry(self.chosen)
        settings = {**values, **values["optimizer"]}
        modules = [
            m for key, listed in _SWITCHED.items() if settings.get(key) for m in listed.split()
        ]
        in_shares = any(settings.get(key, 1) != 1 for key in ("accumulate", "processes"))
        if in_shares or (rule and settings["name"] not in BASES):
            modules.append("flad.optimizers.probe")
        if any(getattr(part, "follows_momentum", False) for part in classes):
            modules.append("flad.optimizers.averaging")
        self.add_modules(modules)
        for path, source in plugins.items():
            self._add_file(path, source, self._names, "")
        for part in classes:
            own_name = getattr(part, "__qualname__", "").partition(".")[0]
            if not _module_of(part).startswith("flad_plugin_"):
                self.add_modules([_module_of(part)], self._names | {own_name})

    def add_modules(self, modules: Iterable[str], words: Iterable[str] = ()) -> None:
        for module in modules:
            if file := project_file(module):
                self._add_part(parts.part_of(file))
            elif path := users_file(module):
                spec = getattr(sys.modules.get(module), "__spec__", None)
                if path not in _first_seen or _first_seen[path][0] is not spec or spec is None:
                    _first_seen[path] = spec, path.read_bytes()
                package = module if path.stem == "__init__" else module.rpartition(".")[0]
                self._add_file(path, _first_seen[path][1], frozenset(words), package)

    def _add_part(self, part: str | None) -> None:
        if part is None or part in self.parts:
            return
        self.parts.add(part)
        if part == parts.CORE and "+" not in parts.state(part):
            return
        for file in parts.files_of(part):
            if file.endswith(".py") and (code := parsed(parts.source(file))):
                modules = imported_modules(code, package_of(file))
                # The core imports every part, and calls only the chosen ones.
                shipped = {m for m in modules if _is_shipped(m)} if part == parts.CORE else set()
                self.add_modules(modules - shipped, code.words)

    def _add_file(self, path: Path, source: bytes, words: frozenset[str], package: str) -> None:
        earlier = self.files.get(path)
        code = parsed(source, words | self._names | (earlier.roots if earlier else frozenset()))
        found = UsersFile(source, frozenset(code.roots if code else ()))
        if found != earlier:
            self.files[path] = found
            if code:
                renamed = {
                    alias.name
                    for statement in code.imports
                    for alias in statement.names
                    if alias.asname in code.words
                }
                self.add_modules(imported_modules(code, package), code.words | renamed | words)


def _module_of(part: Any) -> str:
    return str(getattr(part, "__module__", ""))


def _is_shipped(module: str) -> bool:
    file = project_file(module)
    return file is not None and parts.part_of(file) in parts.table()
