"""Loading the files in `models/`, and users' files from anywhere."""

import ast
import hashlib
import importlib
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from pathlib import Path

from ...utils.errors import InputError, letters
from ...utils.files import PROJECT_ROOT, Paths, digest, user_path, user_paths

_PYCIL_MODULES = r"models\.base|convs\.linears|utils\.(inc_net|toolkit|data_manager|factory)"
_REGISTRATION = re.compile(r"register_(learner|(base_)?optimizer|dataset|backbone|augmentation)\(")
#: The source of each plugin as it was when it ran.
loaded_sources: dict[Path, bytes] = {}


@lru_cache(maxsize=1024)
def source_hash(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:16]


@cache
def learner_files() -> dict[str, list[str]]:
    """Return each file in `models/` with the names of its learners, without importing it.

    A file that registers anything else, or does not spell its names out, has no names.
    """
    files = {}
    for path in sorted((PROJECT_ROOT / "models").glob("[!._]*.py")):
        text = path.read_bytes().decode(errors="replace")
        names = re.findall(r'register_learner\("([\w.-]+)"\)', text)
        only_these = len(names) == len(_REGISTRATION.findall(text))
        files[f"models/{path.name}"] = names if only_these else []
    return files


def load_learners() -> None:
    """Import every file in `models/`."""
    for file in learner_files():
        _import(file)


def load_learner(name: object) -> None:
    """Import the files in `models/` that may define this learner, or all if it is unknown."""
    from ...models.core.base import LEARNERS

    wanted = letters(str(name))
    for file, names in learner_files().items():
        if not names or wanted in map(letters, names):
            _import(file)
    if wanted not in map(letters, LEARNERS):
        load_learners()


def _import(file: str) -> None:
    module = f"flad.{file.removesuffix('.py').replace('/', '.')}"
    if module not in sys.modules:
        path = PROJECT_ROOT / file
        _run(path, path.read_bytes(), lambda: importlib.import_module(module))


def load_plugins(paths: Paths) -> None:
    for path in user_paths(paths):
        load_plugin(str(path))


def plugins_at_hand(run: Path, names: list[str]) -> list[str]:
    """Replace each plugin that has gone by the copy in the run's folder."""
    found = []
    for number, name in enumerate(names):
        original = user_path(str(name))
        copy = run / "plugins" / f"{number}-{original.name}"
        found.append(str(copy) if copy.is_file() and not original.is_file() else name)
    return found


def untrusted(folder: Path, plugins: object) -> InputError:
    return InputError(
        f"{folder} needs code from outside the toolbox: {plugins}. Read it, and if you trust it, "
        "pass --trust-plugins to let it run."
    )


def loaded_twins(copies: Iterable[str]) -> list[str]:
    """Return the plugins that have been loaded, and that a run's copies were or are made from."""
    twins = []
    for copy in map(Path, copies):
        content, name = copy.read_bytes(), copy.name.partition("-")[2]
        same = [path for path, source in loaded_sources.items() if source == content]
        found = [*same, *(path for path in loaded_sources if path.name == name)]
        twins += [str(path) for path in found if path.is_file()][:1]
    return twins


def load_plugin(name: str) -> Path:
    """Run a plugin, unless this very text has run already, and return its full path."""
    path = user_path(name).resolve()
    load_learners()  # It may build on any of them.
    if path.parent == PROJECT_ROOT / "models" and path.is_file():
        return path
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"plugins: cannot read {path}: {error.strerror}.") from None
    if source not in loaded_sources.values() or loaded_sources.get(path, source) != source:
        module = types.ModuleType(f"flad_plugin_{digest(str(path))}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        _run(path, source, lambda: exec(compile(source, path, "exec"), vars(module)))
    loaded_sources[path] = source
    return path


def _run(path: Path, source: bytes, execute: Callable[[], object]) -> None:
    try:
        tree = ast.parse(source, path)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", 1)
        raise InputError(f"{path}, line {line}: SyntaxError: {error.args[0]}") from None
    for node in ast.walk(tree):
        absolute = node.module if isinstance(node, ast.ImportFrom) and not node.level else None
        if re.fullmatch(_PYCIL_MODULES, absolute or ""):
            raise InputError(
                f"{path}, line {vars(node)['lineno']}: {absolute} is PyCIL's. Here, write: "
                "from flad import ExemplarLearner, Learner, register_learner. "
                "docs/extending.md maps PyCIL's methods to these."
            )
    try:
        execute()
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        line = frames[-1].lineno if frames else 1
        raise InputError(f"{path}, line {line}: {kind}{error}") from None
