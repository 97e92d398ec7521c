"""The toolbox's files, in parts that each have a revision.

A revision rises when its part's arithmetic changes. revisions.json holds the syntax that each part
was shipped with, so that a local edit shows.
"""

from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from .... import imported_sources
from ....utils.files import PROJECT_ROOT, digest, read_json
from .syntax import syntax_hash

TABLE = Path(__file__).with_name("revisions.json")
CORE = "core"
FOLDERS = ("analysis", "convs", "models", "optimizers", "runner", "utils")
_ITS_OWN = "a part of its own"
#: The first pattern that a file matches gives its part. None marks files that shape no number.
_PATTERNS: list[tuple[str | None, str]] = [
    (CORE, "runner/run.py runner/assembly.py"),
    (CORE, "runner/store/checkpoints.py runner/store/progress.py"),
    (CORE, "runner/store/results.py analysis/metrics.py runner/training/observers/__init__.py"),
    (
        CORE,
        "optimizers/__init__.py optimizers/closure.py optimizers/optimizer.py optimizers/rule.py",
    ),
    (CORE, "optimizers/peers.py optimizers/shares.py"),
    (CORE, "optimizers/vectors.py models/__init__.py convs/__init__.py convs/backbone.py"),
    (_ITS_OWN, "runner/extension.py runner/store/memory.py runner/training/averaged.py"),
    (_ITS_OWN, "analysis/stability.py"),
    (_ITS_OWN, "runner/training/observers/accuracy.py runner/training/observers/flatness.py"),
    (CORE, "models/core/__init__.py models/core/base.py models/core/network.py"),
    (CORE, "models/core/options.py models/core/phase.py models/core/state.py"),
    (CORE, "models/core/step.py convs/heads.py"),
    (None, "runner/config/labels.py runner/training/observers/* runner/training/signals.py"),
    (None, "runner/config/keys.py runner/config/idle_keys.py runner/training/curvature.py"),
    (None, "runner/training/joining.py runner/training/watch.py utils/imports.py"),
    (CORE, "runner/config/* runner/training/*"),
    (None, "runner/* analysis/figures.py analysis/health.py analysis/plots.py"),
    (None, "utils/data/sets/download.py optimizers/habits.py"),
    (None, "utils/data/workers.py"),
    (None, "utils/config_files.py utils/errors.py utils/extras.py utils/logs.py utils/plotting.py"),
    (None, "utils/spreadsheet.py utils/own_files.py"),
    ("analysis/", "analysis/*"),
    ("convs/kernels/", "convs/kernels/*"),
    (_ITS_OWN, "utils/data/decoding.py utils/data/image_files.py utils/data/listing.py"),
    (_ITS_OWN, "convs/* models/* optimizers/* utils/data/sets/*"),
]


def project_files() -> list[str]:
    found = (path for folder in FOLDERS for path in (PROJECT_ROOT / folder).rglob("*"))
    names = (
        p.relative_to(PROJECT_ROOT).as_posix() for p in found if p.suffix in (".py", ".cpp", ".h")
    )
    return sorted(name for name in names if "/." not in name)


@cache
def intended_part(file: str) -> str | None:
    """Return the part that a file belongs to once it is in the table."""
    for part, patterns in _PATTERNS:
        if any(fnmatchcase(file, pattern) for pattern in patterns.split()):
            return file if part == _ITS_OWN else part
    return CORE


@cache
def table() -> dict[str, Any]:
    """For each part, its `revision` and the syntax hashes of its `files`."""
    return read_json(TABLE)


def part_of(file: str) -> str | None:
    """Return a file's part. A file that the user added counts only for runs that import it."""
    part = intended_part(file)
    return part if part is None or file in files_of(part) else file


def files_of(part: str) -> list[str]:
    return list(table()[part]["files"]) if part in table() else [part]


def source(file: str, loaded: bool = True) -> bytes:
    """Return a file as this process imported it, or else as it is on disk."""
    path = _resolved(PROJECT_ROOT, file)
    if loaded and (imported := imported_sources.get(path)) is not None:
        return imported
    return path.read_bytes() if path.is_file() else b""


@cache
def _resolved(root: Path, file: str) -> Path:
    return (root / file).resolve()


def file_hashes(files: list[str], loaded: bool = True) -> dict[str, str]:
    return {file: syntax_hash(source(file, loaded), file.endswith(".py")) for file in files}


def state(part: str, loaded: bool = True) -> str:
    """Return the part's revision, as in "2", with a hash added if it was edited: "2+5f3a…"."""
    shipped = table().get(part, {"revision": 0, "files": None})
    hashes = file_hashes(files_of(part), loaded)
    return str(shipped["revision"]) + ("" if hashes == shipped["files"] else f"+{digest(hashes)}")


def is_unchanged(part: str, recorded: str, loaded: bool = True) -> bool:
    """Compare with a recorded state. An edit that has since been shipped is still that edit."""
    revision, _, edit = recorded.partition("+")
    if edit:
        return edit == digest(file_hashes(files_of(part), loaded))
    return revision == state(part, loaded)
