"""The code of a run in format 1 or 2, as format 3 describes it."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ....utils.files import digest, read_json
from ...config.plugins import load_learners, source_hash
from .edits import edited_files, file_hash, source
from .parts import chosen, file_of, names_in_use, registered
from .users_files import UsersFiles
from .version import UNKNOWN, is_live

Stored = dict[str, Any]


def code_version(record: Stored, config: Mapping[str, Any], folder: Path) -> Stored:
    parts = chosen(config)
    names = names_in_use(config, parts)
    if not parts[config["model_name"]]:  # A plugin that is not loaded shows its parents by file.
        names += [name for name in _files_by_name() if f"models/{name}.py" in record["code"]]
    own = {k: v for k, v in record["code"].items() if k.startswith(("file ", "class "))}
    if record["format_version"] == 1:
        hashes, sources = UsersFiles(_plugin_copies(config, folder), parts).described()
        own = {k: f"{UNKNOWN} {v}" if is_live(k) else v for k, v in own.items()}
        own, edited = own | hashes, _edits_of_format_1(record["code"], names)
    else:
        sources, edited = record["sources"], _edits_of_format_2(record["code"])
    return {
        "revisions": dict.fromkeys(sorted(names), 1),
        "edited": edited,
        "code": own,
        "sources": sources,
    }


def _plugin_copies(config: Mapping[str, Any], folder: Path) -> dict[Path, bytes]:
    paths = map(Path, config["plugins"])
    copies = {path: folder / "plugins" / f"{n}-{path.name}" for n, path in enumerate(paths)}
    return {path: copy.read_bytes() for path, copy in copies.items() if copy.exists()}


@cache
def _released_hashes() -> dict[str, list[str]]:
    return read_json(Path(__file__).with_name("format1.json"))


def _files_by_name() -> dict[str, set[str]]:
    """Return the files that define each registered name, with those of its parents."""
    load_learners()
    found: dict[str, set[str]] = {}
    for name, part in registered():
        found.setdefault(name, set()).update(map(file_of, getattr(part, "__mro__", [part])))
    return found


def _edits_of_format_1(code: Mapping[str, str], names: list[str]) -> dict[str, str]:
    defining, released = _files_by_name(), _released_hashes()
    used = {file for name in names for file in defining.get(name, ())}
    used |= edited_files(names, (), loaded=False).keys()
    others = {file for files in defining.values() for file in files} - used
    edited = {}
    for file, value in code.items():
        counts = file in used or (file in released and file not in others)
        if counts and value not in released.get(file, ()):
            intact = value == source_hash(source(file, loaded=False))
            edited[file] = file_hash(file, loaded=False) if intact else UNKNOWN
    return edited


def _edits_of_format_2(code: Mapping[str, str]) -> dict[str, str]:
    edited = {}
    for part, state in code.items():
        if edit := state.partition("+")[2]:
            today = file_hash(part, loaded=False) if part.endswith(".py") else UNKNOWN
            edited[part] = today if digest({part: today}) == edit else UNKNOWN
        elif part.startswith("patch ") and not any(name.startswith("file ") for name in code):
            edited[part] = UNKNOWN  # A plugin's patch is part of its file.
    return edited
