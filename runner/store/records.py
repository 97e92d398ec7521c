"""Files of records: one line of JSON for each run, without its weights."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...utils.errors import InputError
from ...utils.files import read_text, without_paths, write_atomically
from ..config.earlier import upgraded
from .code.version import CodeVersion
from .files import FORMAT_VERSION, require_readable_version
from .folder import RunFolder
from .later_figures import with_later_figures
from .migrate import run_record, wrong_figures
from .record_schema import problem_of

Record = dict[str, Any]
_FORMAT = "flad-record"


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
        **vars(folder.code_version()),
        "stale": folder.last_seen() + stored["mixed"],
        **{"results": None, kind: folder.figures()},
    }


def _without_paths(record: Record) -> Record:
    """Records are sent to others, and a path names its user and machine."""
    config = record["config"] | ({"data_path": None} if "data_path" in record["config"] else {})
    return without_paths(record | {"config": config})


def holds_records(path: Path) -> bool:
    """Tell a file of records, even a damaged one, from other JSON lines that a folder may hold."""
    with path.open("rb") as file:
        start = file.read(2**22).replace(b"\0", b"")  # as UTF-16 puts between these letters
    return f'"{_FORMAT}"'.encode() in start or (b'"hardware":' in start and b'"phases":' in start)


def read_records(path: Path) -> list[Record]:
    records = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if not isinstance(record, dict) or record.get("format") != _FORMAT:
            raise InputError(
                f"{path}, line {number}: not a whole record. The file must be as `report --save` "
                "wrote it. Remove that line, or save the runs again."
            )
        require_readable_version(record, path)
        if problem := problem_of(record):
            raise InputError(f"{path}, line {number}: {problem}")
        config = upgraded(record["config"])
        stale = dict.fromkeys(record["stale"] + wrong_figures(config, record["results"]))
        results = record["results"] and with_later_figures(config, record["results"])
        current = {"config": config, "stale": list(stale), "results": results}
        records.append(run_record(record, config, path) | current)
    return records


def figures_of(record: Record) -> dict[str, Any]:
    return record["results"] or record["unfinished"]


def disagree(one: dict[str, Any] | None, other: dict[str, Any] | None) -> bool:
    """Say whether two finished results of one run have different accuracies."""
    return bool(one and other and any(one[key] != other[key] for key in ("top1", "aaa", "acc")))


def _worth(record: Record) -> tuple[bool, bool, int]:
    current = not (record["stale"] or CodeVersion.stored(record).changed_on_disk())
    return bool(record["results"]), current, len(figures_of(record)["top1"])


def save_records(path: Path, records: Iterable[Record], overwrite: bool = False) -> int:
    """Add records to a file, and return how many it then holds.

    A run's new record replaces its old one, unless that is further on or alone is current. If
    their results disagree, both stay, unless `overwrite` lets the new one take the other's place.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        kept: dict[tuple[str, str], list[Record]] = {}
        for record in read_records(path) if path.exists() else ():
            _merge(record, kept.setdefault((record["folder"], record["data"]), []))
        records = list(records)
        for record in records if overwrite else ():
            if record["results"]:
                kept.pop((record["folder"], record["data"]), None)
        for record in records:
            _merge(record, kept.setdefault((record["folder"], record["data"]), []))
        lines = [
            json.dumps(_without_paths(record), separators=(",", ":")) + "\n"
            for key in sorted(kept)
            for record in kept[key]
        ]
        write_atomically(path, "".join(lines))
    return len(lines)


def _merge(record: Record, copies: list[Record]) -> None:
    for index, old in enumerate(copies):
        if not disagree(old["results"], record["results"]):
            copies[index] = max(record, old, key=_worth)
            return
    copies.append(record)
