"""Files of records: one line of JSON for each run, without its weights."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...utils.errors import InputError
from ...utils.files import without_paths, write_atomically
from ..config.earlier import upgraded
from .code.stamp import Stamp
from .files import FORMAT_VERSION, require_readable_version
from .folder import RunFolder
from .migrate import run_record, wrong_figures

Record = dict[str, Any]
_FORMAT = "flad-record"
_KEYS = {"folder", "labels", "identity", "config", "data", "code", "sources", "stale", "results"}


def record_of(folder: RunFolder, labels: dict[str, Any]) -> Record:
    """Describe a run. One that is unfinished has no `results`, but figures under `unfinished`."""
    stored, kind = folder.read("run.json"), "results" if folder.finished else "unfinished"
    return {
        "format": _FORMAT,
        "format_version": FORMAT_VERSION,
        "folder": "/".join(folder.path.parts[-2:]),
        "labels": labels,
        "identity": stored["identity"],
        "config": folder.config_values(),
        "data": stored["data"],
        **vars(folder.stamp()),
        "stale": folder.last_seen() + stored["mixed"],
        **{"results": None, kind: folder.figures()},
    }


def _without_paths(record: Record) -> Record:
    """Records are sent to others, and a path names its user and machine."""
    config = record["config"] | ({"data_path": None} if "data_path" in record["config"] else {})
    return without_paths(record | {"config": config})


def holds_records(path: Path) -> bool:
    """Tell a file of records from other JSON lines that a folder may hold."""
    with path.open("rb") as file:
        return f'"{_FORMAT}"'.encode() in file.read(200)


def read_records(path: Path) -> list[Record]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    records = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if not isinstance(record, dict) or record.get("format") != _FORMAT:
            raise InputError(
                f"{path}, line {number}: not a whole record. The file must be as `report --save` "
                "wrote it, in UTF-8. Remove that line, or save the runs again."
            )
        require_readable_version(record, path)
        if missing := sorted(_KEYS - record.keys()):
            raise InputError(f"{path}, line {number}: the record lacks {', '.join(missing)}.")
        config = upgraded(record["config"])
        stale = dict.fromkeys(record["stale"] + wrong_figures(config, record["results"]))
        records.append(run_record(record, config, path) | {"config": config, "stale": list(stale)})
    return records


def figures_of(record: Record) -> dict[str, Any]:
    return record["results"] or record["unfinished"]


def _worth(record: Record) -> tuple[bool, bool, int]:
    current = not (record["stale"] or Stamp.stored(record).changed_on_disk())
    return bool(record["results"]), current, len(figures_of(record)["top1"])


def save_records(path: Path, records: Iterable[Record]) -> int:
    """Add records to a file, and return how many it then holds.

    A run's new record replaces its old one, unless that is further on or alone is current.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        kept: dict[tuple[str, str], Record] = {}
        for record in [*(read_records(path) if path.exists() else ()), *records]:
            old = kept.setdefault(key := (record["folder"], record["data"]), record)
            if old is not record and _worth(record) >= _worth(old):
                kept[key] = record
        lines = (
            json.dumps(_without_paths(kept[key]), separators=(",", ":")) + "\n"
            for key in sorted(kept)
        )
        write_atomically(path, "".join(lines))
    return len(kept)
