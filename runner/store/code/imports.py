"""Following a file's imports, to the toolbox's files and the user's own that it relies on."""

import ast
import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

from .... import module_homes, name_homes
from ....utils.files import PROJECT_ROOT
from . import parts
from .syntax import Code, bound_name, parsed

#: Even in a build from source, which lies outside any folder of installed packages.
_NEVER_OWN = ("flad", "numpy", "torch", "torchvision", "__main__", "__mp_main__", "")


def project_file(module: str) -> str | None:
    """Return the file of a module of the toolbox."""
    package, _, inside = module_homes.get(module, module).partition(".")
    if package != "flad" or inside.partition(".")[0] not in parts.FOLDERS:
        return None
    stem = inside.replace(".", "/")
    names = (f"{stem}.py", f"{stem}/__init__.py")
    return next((name for name in names if (PROJECT_ROOT / name).is_file()), None)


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


def package_of(file: str) -> str:
    return ".".join(["flad", *file.split("/")[:-1]])


def _homes(module: str, name: str) -> Iterator[str]:
    """Yield the module that defines `module.name`, looking through packages that pass it on."""
    module = name_homes.get((module, name), module)
    if project_file(f"{module}.{name}"):
        yield f"{module}.{name}"
    elif file := project_file(module):
        yield module
        code = parsed(parts.source(file)) if file.endswith("__init__.py") else None
        for statement in code.imports if code else ():
            for alias in statement.names:
                if isinstance(statement, ast.ImportFrom) and bound_name(alias) == name:
                    yield from _homes(_absolute(statement, package_of(file)), alias.name)


def _offered(package: str) -> set[str]:
    """Return the names that may lead from a package to other modules."""
    names = {name for module, name in name_homes if module == package}
    names |= {old.rpartition(".")[2] for old in module_homes if old.startswith(f"{package}.")}
    if file := project_file(package):
        names |= {path.stem for path in (PROJECT_ROOT / file).parent.iterdir()}
        code = parsed(parts.source(file))
        names |= {bound_name(a) for s in (code.imports if code else ()) for a in s.names}
    return names


def reached_through(module: str, words: set[str]) -> set[str]:
    """Return the modules that code made of `words` may reach as attributes of `module`."""
    found, waiting = {module}, [module]
    while waiting:
        current = waiting.pop()
        if current == "flad" or (project_file(current) or "").endswith("__init__.py"):
            names = words & _offered(current)
            new = {home for name in names for home in _homes(current, name)} - found
            found |= new
            waiting += new
    return found


@lru_cache(maxsize=1024)
def imported_modules(code: Code, package: str) -> frozenset[str]:
    """Return the modules that the code imports, but of the toolbox's only those that it uses."""
    inner = [
        node
        for statement in code.statements
        for node in ast.walk(statement)
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    found: set[str] = set()
    for statement in [*code.imports, *inner]:
        for alias in statement.names:
            is_from = isinstance(statement, ast.ImportFrom)
            module = _absolute(statement, package) if is_from else alias.name  # type: ignore[arg-type]
            if module.partition(".")[0] != "flad":
                found |= {module, f"{module}.{alias.name}"} if is_from else {module}
            elif alias.name == "*" or bound_name(alias) in code.words:
                homes = _homes(module, alias.name) if is_from else [module, "flad"]
                for home in [module] if alias.name == "*" else homes:
                    found |= reached_through(home, code.words)
    return frozenset(found)
