"""What a report reads: folders of runs, files of records, sweep files and PyCIL's logs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ...utils.config_files import SUFFIXES
from ...utils.errors import InputError
from ...utils.files import Paths, own_or_bundled
from ...utils.options import parse
from ..store.manifest import read_manifest
from ..store.records import holds_records
from ..store.runs import Run, find_runs
from ..sweep.cell import RunSettings
from ..sweep.conditions import meeting
from ..sweep.file import Plot, Selection
from ..sweep.report_options import ReportOptions
from .statistics import partition
from .study import Study


def is_sweep_file(path: Path) -> bool:
    if path.is_dir() or (path.is_file() and holds_records(path)):
        return False
    return path.suffix.lower() in SUFFIXES


def read_sources(
    sources: Paths, data_dir: Path, only: Sequence[str] = ()
) -> tuple[list[Run], list[Study]]:
    """Return the runs, and the sweeps that they belong to.

    A sweep file stands for exactly its own runs, and the other sources then only supply results,
    and the runs in logs.
    `only` has the KEY=VALUE texts that every run must meet.
    """
    paths = own_or_bundled(sources)
    files = list(dict.fromkeys(path for path in paths if is_sweep_file(path)))
    stores = [path for path in paths if path not in files] or [Path("runs")]
    if not files:
        runs = find_runs(stores, data_dir)
        return slice_of(runs, studies_in(stores, runs), only)
    from .sweep_files import read_studies

    runs, studies = read_studies(files, stores, data_dir)
    logged = [run for run in runs if run.log]
    return slice_of([run for study in studies for run in study.runs] + logged, studies, only)


def slice_of(
    runs: list[Run], studies: list[Study], only: Sequence[str]
) -> tuple[list[Run], list[Study]]:
    if not only:
        return runs, studies
    runs = meeting(only, runs, [RunSettings(run.config, run.labels) for run in runs])
    kept = set(map(id, runs))
    studies = [
        replace(s, runs=[run for run in s.runs if id(run) in kept], whole=s) for s in studies
    ]
    return runs, [study for study in studies if study.runs]


def studies_in(folders: Iterable[Path], runs: list[Run]) -> list[Study]:
    """Return the sweeps in and below these folders."""
    by_path, studies = partition(runs, lambda run: run.path), []
    files = (file for folder in folders for file in sorted(folder.resolve().rglob("sweep.json")))
    for folder in dict.fromkeys(file.parent for file in files):
        try:
            manifest = read_manifest(folder)
        except InputError:
            continue  # Finding the runs has already told the user.
        contexts = {folder / cell["folder"]: cell.get("context", "") for cell in manifest["cells"]}
        select, plot, report = manifest["select"], manifest["plot"], manifest.get("report")
        own = (run for path in contexts for run in by_path.get(path, []))
        studies.append(
            Study(
                folder.name,
                # An earlier launch, without `select`, may have had no validation images.
                [run for run in own if not select or run.config.get("val_fraction")],
                select and parse(Selection, select),
                plot and parse(Plot, plot),
                parse(ReportOptions, report) if report else None,
                contexts,
            )
        )
    return [study for study in studies if study.runs]
