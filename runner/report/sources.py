"""What a report reads: folders of runs, files of records, sweep files and PyCIL's logs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...utils.config_files import SUFFIXES
from ...utils.errors import InputError
from ...utils.files import Paths, digest, own_or_bundled
from ...utils.options import parse
from ..store.manifest import read_manifest
from ..store.records import holds_records
from ..store.runs import Run, find_runs, run_name
from ..sweep.cell import RunSettings
from ..sweep.cluster import as_it_was_run
from ..sweep.conditions import meeting
from ..sweep.definition import Sweep, load_sweep
from ..sweep.file import Plot, Selection
from ..sweep.report_options import ReportOptions
from ..training.plan import plan_tasks
from .statistics import partition


@dataclass
class Study:
    """The runs of one sweep, and what its file says about reporting them."""

    name: str
    runs: list[Run]
    select: Selection | None = None
    plot: Plot | None = None
    report: ReportOptions | None = None
    #: Each run's `Cell.context`, by its path.
    contexts: dict[Path, str] = field(default_factory=dict)
    #: The study that this one is a slice of.
    whole: "Study | None" = None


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
    sweeps, runs = [load_sweep(file) for file in files], find_runs(stores, data_dir)
    if not sweeps:
        return slice_of(runs, studies_in(stores, runs), only)
    studies = [study_of(as_it_was_run(s, runs, data_dir), runs, data_dir) for s in sweeps]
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


def study_of(sweep: Sweep, found: list[Run], data_dir: Path) -> Study:
    """Fill a sweep's places with the runs that were found, of which one must be its own."""
    experiments = {run_name(run.identity, (0, 0)) for run in found}
    if experiments.isdisjoint(run_name(cell.config.identity(), (0, 0)) for cell in sweep.cells):
        raise InputError(
            f"None of the {len(found)} runs that were found belongs to the sweep {sweep.name}. "
            "Has it been run, and with the same keys?"
        )
    return filled(sweep, found, data_dir)


def filled(sweep: Sweep, found: list[Run], data_dir: Path) -> Study:
    """Fill a sweep's places with the runs that were found, whichever sweep made them."""
    copies = partition(found, lambda run: run.name)
    tasks, runs = {digest(run.identity): run.tasks for run in found}, []
    for cell in sweep.cells:
        config, identity = cell.config, cell.config.identity()
        if (key := digest(identity)) not in tasks:
            tasks[key] = len(plan_tasks(config, data_dir).tasks)
        planned = Run(cell.folder, identity, config.values(), tasks[key])
        same = copies.get(planned.name, [planned])
        best = [run for run in same if run.results] or [
            max(same, key=lambda run: (run.tasks_done, run.state != "missing"))
        ]
        runs += [replace(run, labels=cell.labels) for run in best]
    return Study(sweep.name, runs, sweep.file.select, sweep.file.plot, sweep.file.report)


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
