"""Finding the toolbox's files that someone has edited since hashes.json was written."""

import os
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from pathlib import Path

from .... import _sources
from ....utils.files import PROJECT_ROOT, read_json
from ...config.plugins import learner_files, source_hash
from .syntax import parsed, syntax_hash

HASHES = Path(__file__).with_name("hashes.json")
#: The first pattern that a file matches gives the name under which it counts, if any.
_COUNTS_UNDER = {
    "runner/store/checkpoints.py runner/store/progress.py runner/store/results.py": "core",
    "runner/run.py analysis/metrics.py analysis/class_groups.py analysis/sizes.py": "core",
    "runner/training/extension.py runner/store/memory.py": "continues",
    "runner/training/observers/accuracy.py analysis/stability.py": "step_eval",
    "runner/training/observers/anytime.py runner/training/observers/transfer.py": "core",
    "runner/training/observers/choice.py": "core",
    "analysis/figures.py analysis/health.py analysis/plots.py runner/config/*keys.py": None,
    "runner/training/observers/flatness.py analysis/*": "track_flatness",
    "runner/training/observers/* runner/config/labels.py": None,
    "runner/config/* runner/training/*": "core",
    "runner/* utils/errors.py utils/logs.py utils/plotting.py utils/spreadsheet.py": None,
    "*": "core",
}


@cache
def shipped() -> dict[str, list[str]]:
    """For each file, the hashes of its bytes and of its syntax."""
    return read_json(HASHES)


@cache
def counts_under(file: str) -> str | None:
    for patterns, name in _COUNTS_UNDER.items():
        if any(fnmatchcase(file, pattern) for pattern in patterns.split()):
            return name
    return None


def source(file: str, loaded: bool) -> bytes:
    """Return a file as this process imported it, or else as it is on disk."""
    if loaded and file in _sources:
        return _sources[file]
    try:
        status = os.stat(f"{PROJECT_ROOT}/{file}")  # Making a Path takes longer than this.
        return _read(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError:
        return b""


@lru_cache(maxsize=1024)
def _read(file: str, *state: int) -> bytes:
    return (PROJECT_ROOT / file).read_bytes()


def file_hash(file: str, loaded: bool) -> str:
    """Hash what a file does. Parsing is slow, so a file with the shipped bytes is spared it."""
    text, known = source(file, loaded), shipped().get(file)
    unchanged = known and known[0] == source_hash(text)
    return known[1] if known and unchanged else syntax_hash(text, file.endswith(".py"))


def _defining_files() -> dict[str, set[str]]:
    """Return each file that defines a learner, rule, data set or backbone, with their names."""
    from .parts import file_of, registered

    files = {file: set(names) for file, names in learner_files().items()}
    for name, part in registered():
        files.setdefault(file_of(part), set()).add(name)
    del files["optimizers/rule.py"]  # Every rule builds on it.
    return files


def edited_files(names: Collection[str], mentioned: Iterable[str], loaded: bool) -> dict[str, str]:
    """Hash the edited files among the `used_files`."""
    files = [file for file in shipped() | _sources if counts_under(file) in names]
    hashes = {file: file_hash(file, loaded) for file in files}
    edited = {file for file in files if [hashes[file]] != shipped().get(file, [])[1:]}
    if edited:
        edited &= used_files(names, mentioned, loaded, edited)
    return {file: hashes[file] for file in sorted(edited)}


def used_files(
    names: Collection[str], mentioned: Iterable[str], loaded: bool, edited: Collection[str] = ()
) -> set[str]:
    """Return the files that a run with these names uses.

    A file of some methods only, or one that was added, counts if the run's names lead to it, or the
    words `mentioned` in the user's code, or an `edited` file that every run uses.
    """
    files = {file for file in shipped() | _sources if counts_under(file) in names}
    defining = _defining_files()
    optional = {
        file
        for file in files
        if file in defining or file not in shipped() or _is_methods_part(file, loaded)
    }
    reached = {file for file in optional if not defining.get(file, set()).isdisjoint(names)}
    reached |= set(edited) - optional
    used, words = files - optional, set(mentioned)
    while reached:
        used |= reached
        words.update(*(module_words(source(file, loaded)) for file in reached))
        reached = {file for file in files - used if Path(file).stem in words}
    return used


def _is_methods_part(file: str, loaded: bool) -> bool:
    """What `flad.models` gives every learner is no part of one method."""
    common = module_words(source("models/__init__.py", loaded))
    return file.startswith("models/parts/") and Path(file).stem not in {*common, "__init__"}


@lru_cache(maxsize=1024)
def module_words(text: bytes) -> frozenset[str]:
    """Return the words by which code may name a module: in imports, and in dotted paths."""
    code, paths = parsed(text), []
    for node in code.imports if code else ():
        module = getattr(node, "module", None) or ""
        paths += [f"{module}.{alias.name}".strip(".").removeprefix("flad") for alias in node.names]
    paths += re.findall(r"\bflad\.([\w.]+)", text.decode(errors="replace"))
    return frozenset(word for path in paths for word in path.split("."))
