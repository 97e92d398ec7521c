"""Leaving out the runs that files of records already hold."""

from contextlib import suppress
from pathlib import Path

from ...utils.errors import FladError
from ...utils.files import Paths, digest
from ...utils.logs import log
from ..config import Config
from ..store.code.stamp import Stamp
from ..store.folder import RunFolder
from ..store.records import Record
from ..store.runs import Run, counted, current_data, recorded_runs
from ..store.validity import reopen_if_damaged, verify
from .cell import Cell


def recorded(cells: list[Cell], files: Paths, data_dir: Path) -> dict[Path, Record]:
    """Return, by folder, the records that today's code and data would only repeat."""
    known: dict[str, list[Run]] = {}
    for run in (run for run in recorded_runs(files) if run.results):
        known.setdefault(run.name, []).append(run)
    found, outdated = {}, 0
    fingerprints: dict[str, str | None] = {}
    for cell in cells:
        config = cell.config
        copies = known.get(digest([config.identity(), (config.seed, config.train_seed)]), [])
        data = current_data(config.values(), data_dir, fingerprints) if copies else None
        if valid := [run for run in copies if run.record and _repeats(run.record, config, data)]:
            found[cell.folder] = (counted(valid).record or {}) | {"labels": cell.labels}
        outdated += bool(copies) and cell.folder not in found
    if outdated:
        log.warning("%d recorded run(s) had other code or data, and count as not done.", outdated)
    if known:
        log.info("%d of %d runs are in the records already.", len(found), len(cells))
    return found


def _repeats(record: Record, config: Config, data: str | None) -> bool:
    changed = record["stale"] or Stamp.stored(record).changed_in(Stamp.of(config))
    return not changed and data in (None, record["data"])


def finished(cells: list[Cell], output: Path, data_dir: Path) -> set[Path]:
    """Return the folders of the runs that are whole and current, and so need no process."""
    found, fingerprints = set(), dict[str, str | None]()
    for cell in cells:
        folder, config = RunFolder(output / cell.folder), cell.config
        if not folder.finished or folder.failure():
            continue
        if data := current_data(config.values(), data_dir, fingerprints):
            with suppress(FladError), folder.locked():  # Its own process will say what is wrong.
                # Another sweep may have reopened it before the lock was ours.
                current = folder.finished and not verify(folder, config, data, False)
                if current and not reopen_if_damaged(folder, True):
                    found.add(cell.folder)
    return found
