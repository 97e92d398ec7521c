"""Leaving out the runs that files of records already hold."""

import zlib
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from ...utils.data import DATASETS
from ...utils.data.scenario import read_content
from ...utils.errors import FladError
from ...utils.files import Paths, digest
from ...utils.logs import log
from ...utils.options import parse
from ..config import Config
from ..store.code.running import running_code
from ..store.code.version import CodeVersion
from ..store.folder import RunFolder
from ..store.on_disk import DataOnDisk
from ..store.records import Record
from ..store.runs import Run, counted, recorded_runs, run_name
from ..store.validity import reopen_if_damaged, verify
from .cell import Cell

#: The bundled records' copy of CIFAR-100 has its publisher's images in another order. These are its
#: fingerprint, which depends on that order, and a hash of its images, which does not.
_BUNDLED_CIFAR100 = "0e5101e2d0d0fa68"
_CIFAR100_IMAGES = "924f683215fb95c0"


def recorded(cells: list[Cell], files: Paths, data_dir: Path) -> dict[Path, Record]:
    """Return, by folder, the records that today's code and data would only repeat."""
    known: dict[str, list[Run]] = {}
    for run in (run for run in recorded_runs(files) if run.results):
        known.setdefault(run.name, []).append(run)
    found, outdated = {}, 0
    on_disk = DataOnDisk(data_dir)
    for cell in cells:
        config = cell.config
        copies = known.get(run_name(config.identity(), (config.seed, config.train_seed)), [])
        data = on_disk.fingerprint(config.values()) if copies else None
        if data and any(_has_same_images(run.data, config, data_dir) for run in copies):
            copies = [_on_data(run, data) for run in copies]
        if valid := [run for run in copies if run.record and _repeats(run.record, config, data)]:
            found[cell.folder] = (counted(valid).record or {}) | {"labels": cell.labels}
        outdated += bool(copies) and cell.folder not in found
    if outdated:
        log.warning("%d recorded run(s) had other code or data, and count as not done.", outdated)
    if known:
        log.info("%d of %d runs are in the records already.", len(found), len(cells))
    return found


def _has_same_images(recorded: str | None, config: Config, data_dir: Path) -> bool:
    """Say whether the run would use all the images of the bundled records, in whatever order."""
    if recorded != _BUNDLED_CIFAR100 or config.split.train_per_class or config.split.test_per_class:
        return False
    return _unordered_hash(config.settings.dataset, data_dir) == _CIFAR100_IMAGES


@cache
def _unordered_hash(dataset: str, data_dir: Path) -> str:
    content, hashes = read_content(parse(DATASETS[dataset], {}), data_dir), []
    for images, labels in (content.train, content.test):
        if not isinstance(images, np.ndarray):
            return ""
        pairs = zip(labels.tolist(), images, strict=True)
        hashes.append(sorted((label, zlib.crc32(image.tobytes())) for label, image in pairs))
    return digest(hashes)


def _on_data(run: Run, data: str) -> Run:
    """Return the record as one of these data, so that a report sets it beside the sweep's runs."""
    same = run.record and run.data == _BUNDLED_CIFAR100
    return replace(run, data=data, record=(run.record or {}) | {"data": data}) if same else run


def _repeats(record: Record, config: Config, data: str | None) -> bool:
    changed = record["stale"] or CodeVersion.stored(record).changed_in(running_code(config))
    return not changed and data in (None, record["data"])


def finished(cells: list[Cell], output: Path, data_dir: Path) -> set[Path]:
    """Return the folders of the runs that are whole and current, and so need no process."""
    found, on_disk = set(), DataOnDisk(data_dir)
    for cell in cells:
        folder, config = RunFolder(output / cell.folder), cell.config
        if not folder.finished or folder.failure():
            continue
        if data := on_disk.fingerprint(config.values()):
            with suppress(FladError), folder.locked():  # Its own process will say what is wrong.
                # Another sweep may have reopened it before the lock was ours.
                current = folder.finished and not verify(folder, config, data, False)
                if current and not reopen_if_damaged(folder, True):
                    found.add(cell.folder)
    return found
