"""Leaving out the runs that files of records already hold."""

from pathlib import Path

from ...utils.files import Paths, digest
from ...utils.logs import log
from ..store.code.stamp import Stamp
from ..store.records import Record
from ..store.runs import Run, current_data, recorded_runs
from .definition import Cell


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
        for record in (run.record for run in copies if run.record):
            data = current_data(config.values(), data_dir, fingerprints)
            changed = record["stale"] or Stamp.stored(record).changed_in(Stamp.of(config))
            if not changed and data in (None, record["data"]):
                found[cell.folder] = record | {"labels": cell.labels}
        outdated += bool(copies) and cell.folder not in found
    if outdated:
        log.warning("%d recorded run(s) had other code or data, and count as not done.", outdated)
    if known:
        log.info("%d of %d runs are in the records already.", len(found), len(cells))
    return found
