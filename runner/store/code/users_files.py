"""Following a plugin's imports to the user's other files, as far as a run uses them."""

import ast
import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from .syntax import Code, parsed, syntax_hash

#: Even in a build from source, which lies outside any folder of installed packages.
_NEVER_OWN = ("flad", "numpy", "torch", "torchvision", "__main__", "__mp_main__", "")
#: A user's modules as they were when a run first used them: (the module's spec, its source).
_first_seen: dict[Path, tuple[Any, bytes]] = {}


@cache
def _library_folders() -> tuple[Path, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(Path(folder).resolve() for folder in folders)


@cache
def is_library(file: str) -> bool:
    """Say whether a file is Python's or an installed package's."""
    path = Path(file).resolve()
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return (
        bool(installed)
        or any(path.is_relative_to(folder) for folder in _library_folders())
        or any(path.relative_to(p).parts[0] in _installed_in(p) for p in path.parents)
    )


@cache
def _installed_in(folder: Path) -> set[str]:
    """Name what pip has put into a folder, as `pip install --target` and clusters' modules do."""
    records = folder.glob("*.dist-info/RECORD") if os.access(folder, os.R_OK) else ()
    lines = (line for record in records for line in record.read_text("utf-8").splitlines())
    return {re.split("[/,]", line)[0] for line in lines}


def users_file(module: str) -> Path | None:
    """Return the file of a module that the user wrote, without running it."""
    if module.partition(".")[0] in _NEVER_OWN:
        return None
    if module in sys.modules:
        file = vars(sys.modules[module]).get("__file__")
    else:  # An import inside a function may not have run yet.
        parent = module.rpartition(".")[0]
        searchable = not parent or "__path__" in vars(sys.modules.get(parent, sys))
        spec = importlib.util.find_spec(module) if searchable else None
        file = spec.origin if spec else None
    own = isinstance(file, str) and file.endswith(".py") and Path(file).is_file()
    return Path(str(file)).resolve() if own and not is_library(str(file)) else None


def _absolute(statement: ast.ImportFrom, package: str) -> str:
    steps = package.split(".")[: len(package.split(".")) + 1 - statement.level]
    return ".".join(filter(None, [*(steps if statement.level else ()), statement.module]))


def _imported_modules(code: Code, package: str) -> Iterator[str]:
    inner = (node for statement in code.statements for node in ast.walk(statement))
    for node in (*code.imports, *inner):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (module := _absolute(node, package))
            yield from (f"{module}.{alias.name}" for alias in node.names)


class UsersFile(NamedTuple):
    """A plugin or a module of the user's, and the names in it that the run uses."""

    source: bytes
    roots: frozenset[str]


class UsersFiles(dict[Path, UsersFile]):
    """The files that `plugins` and the `chosen` names and classes lead to. It runs none of them."""

    def __init__(self, plugins: Mapping[Path, bytes], chosen: Mapping[str, list[Any]]) -> None:
        self._names = frozenset(chosen)
        for path, source in plugins.items():
            self._add_file(path, source, self._names, "")
        for part in (part for family in chosen.values() for part in family):
            module = str(getattr(part, "__module__", ""))
            if not module.startswith("flad_plugin_"):
                own_name = getattr(part, "__qualname__", "").partition(".")[0]
                self._add_modules([module], self._names | {own_name})

    def described(self) -> tuple[dict[str, str], dict[str, Any]]:
        """Return the hash of each file that the run uses, and where it is."""
        hashes, places = {}, {}
        for path, (source, roots) in self.items():
            if (code := parsed(source, roots)) is None or code.statements or code.roots:
                name = f"file {path if f'file {path.name}' in hashes else path.name}"
                hashes[name] = syntax_hash(source, roots=roots)
                places[name] = {"path": str(path), "roots": sorted(roots)}
        return hashes, places

    def _add_modules(self, modules: Iterable[str], words: frozenset[str]) -> None:
        for module in dict.fromkeys(modules):
            if path := users_file(module):
                spec = getattr(sys.modules.get(module), "__spec__", None)
                if path not in _first_seen or _first_seen[path][0] is not spec or spec is None:
                    _first_seen[path] = spec, path.read_bytes()
                package = module if path.stem == "__init__" else module.rpartition(".")[0]
                self._add_file(path, _first_seen[path][1], words, package)

    def _add_file(self, path: Path, source: bytes, words: frozenset[str], package: str) -> None:
        earlier = self.get(path)
        code = parsed(source, words | self._names | (earlier.roots if earlier else frozenset()))
        found = UsersFile(source, frozenset(code.roots if code else ()))
        if found != earlier:
            self[path] = found
            if code:
                aliases = (alias for statement in code.imports for alias in statement.names)
                renamed = {alias.name for alias in aliases if alias.asname in code.words}
                self._add_modules(_imported_modules(code, package), words | code.words | renamed)
