"""Running a sweep file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.data import Dataset
from ...utils.errors import InputError, plural
from ...utils.extras import import_extra
from ...utils.files import WINDOWS, Paths, digest, read_json, user_path, write_json
from ...utils.logs import log, to_console
from ...utils.own_files import not_ours
from ..config import Overrides, as_pairs, without
from ..config.settings import Machine
from ..run import locate
from ..store.folder import RunFolder
from ..store.manifest import write_manifest
from ..store.records import save_records
from ..store.runs import Run, find_runs
from ..store.warning_file import Warnings, collected_warnings
from ..training.device.setup import device_warning
from ..training.distributed.launch import launched_world_size
from ..training.plan import PlannedPhase, plan_tasks
from ..training.preflight import preflight
from ..training.sharing import Sharing, phase_keys
from ..training.trainer import Launch
from .cell import Cell
from .cluster import on_cluster
from .cost import first_users, planned
from .definition import Sweep, load_sweep
from .done import finished, recorded
from .estimate import estimate_cost
from .jobs import Job, run_locally
from .sbatch import job_script
from .slurm import run_on_slurm
from .warning_printer import WarningPrinter

EXECUTORS = ("local", "slurm", "submitit-local")


class Outcome(NamedTuple):
    """A sweep's folder, the runs that were asked for, and each failed one's title and reason."""

    folder: Path
    runs: list[Run]
    failures: dict[str, str]


def sweep(
    config: str | Path,
    overrides: Overrides = None,
    *,
    only: Sequence[str] = (),
    done: Paths = (),
    output: str | Path = "runs",
    data_dir: str | Path = "data",
    plugin: Paths = (),
    jobs: int = 1,
    executor: str = "local",
    no_share: bool = False,
    fresh: bool = False,
    allow_stale: bool = False,
    redo_stale: bool = False,
    quiet: bool = False,
    dry_run: bool = False,
    estimate: bool = False,
    write_configs: str | Path | None = None,
    overwrite: bool = False,
) -> Any:
    """Run every combination in a sweep file, or those that meet the KEY=VALUE texts in `only`.

    Runs that the files of records in `done` hold are left out, and their records are copied into
    the sweep's folder. Each run has a process of its own, so a script calls this under
    `if __name__ == "__main__"`. It returns an `Outcome`. A `dry_run` returns an `Estimate` in
    operations instead, `estimate` one in seconds, and `write_configs` the paths of its files.
    """
    if isinstance(config, dict):
        raise InputError("config: a sweep is named after its file, so save the dict as JSON first.")
    if jobs < 1:
        raise InputError("--jobs: must be at least 1.")
    if executor not in EXECUTORS:
        raise InputError(f"executor: must be one of {', '.join(EXECUTORS)}, not {executor!r}.")
    if WINDOWS and executor != "local" and not dry_run:
        raise InputError(f"executor: {executor} needs signals that Windows lacks. Use --jobs.")
    if launched_world_size() > 1:
        raise InputError(
            "A sweep starts its own processes, so start it without torchrun. On Slurm, "
            "slurm.gpus and slurm.nodes give each of its runs several."
        )
    if redo_stale and allow_stale:
        raise InputError("--redo-stale repeats the runs that --allow-stale accepts. Choose one.")
    with to_console(quiet), collected_warnings() as shown:
        definition = load_sweep(config, as_pairs(overrides, plugin))
        data = user_path(data_dir).resolve()
        if executor != "local":
            definition = on_cluster(definition, data)
        folder = (user_path(output) / definition.name).resolve()
        launch = Launch(folder, data, fresh, allow_stale, True, redo_stale=redo_stale)
        cells = definition.only(only)
        placed = {cell.folder: _placed(cell, launch) for cell in cells}
        definition = replace(definition, cells=[placed.get(c.folder, c) for c in definition.cells])
        asked = list(placed.values())
        elsewhere = recorded(asked, done, data)
        cells = [cell for cell in asked if cell.folder not in elsewhere]
        share = not (no_share or fresh)
        if write_configs:
            return _write_configs(cells, user_path(write_configs), overwrite)
        if dry_run or estimate:
            _fetch_data(cells, data, download=False)
            slurm, local = definition.file.slurm, executor == "local"
            found = estimate_cost(
                cells, data, estimate, share, jobs if local else slurm.parallel, local
            )
            if executor == "slurm" and cells:
                return replace(found, script=job_script(slurm, folder / "slurm", len(cells)))
            return found
        work = _jobs(cells, launch, share)
        _list_runs(folder, definition, data, {job.folder: job.work for job in work})
        if elsewhere:
            save_records(folder / "done.jsonl", elsewhere.values())
        log.info("%s in %s", plural(len(work), "run"), folder)
        if settled := set() if fresh else finished(cells, folder, data):
            log.info("%d of them are finished already.", len(settled))
        work = [job for job in work if job.folder not in settled]
        cells = [cell for cell in cells if cell.folder not in settled]
        _carry_out(work, cells, definition, executor, jobs, shown)
        failures = {job.title: reason for job in work if (reason := job.problem())}
        paths = {folder / cell.folder for cell in asked}
        return Outcome(folder, [run for run in find_runs(folder) if run.path in paths], failures)


def _carry_out(
    work: list[Job], cells: list[Cell], sweep: Sweep, executor: str, slots: int, shown: Warnings
) -> None:
    lacking = _fetch_data(cells, work[0].launch.data_dir) if work else {}
    if executor == "slurm":  # Its nodes may have the data that this machine cannot get.
        lacking = {}
    else:
        for text in sorted({device_warning(c.config.machine.device) or "" for c in cells} - {""}):
            log.warning(text)
    for job in (job for job in work if job.folder in lacking):
        job.fail(lacking[job.folder])
    ready, printer = [job for job in work if job.folder not in lacking], WarningPrinter(shown.lines)
    if executor == "local":
        run_locally(ready, slots, printer)
    elif ready:
        run_on_slurm(ready, sweep, executor != "slurm", printer)
    printer.sum_up()


def _list_runs(folder: Path, sweep: Sweep, data_dir: Path, work: Mapping[Path, float] = {}) -> None:
    """List the whole sweep, even if only a slice runs now, so that a report can show the gaps."""
    cells = [
        {
            "folder": cell.folder.as_posix(),
            "labels": cell.labels,
            "context": cell.context,
            "tasks": len(plan_tasks(cell.config, data_dir).tasks),
            "identity": cell.config.identity(),
            "config": cell.config.values(),
            **({"work": work[cell.folder]} if cell.folder in work else {}),
        }
        for cell in sweep.cells
    ]
    sections = sweep.file.model_dump(mode="json", exclude={"base", "axes", "overrides", "slurm"})
    write_manifest(folder, sections, cells)


def _placed(cell: Cell, launch: Launch) -> Cell:
    """Give a run on other images than its folder's the folder that it will really use."""
    return replace(cell, folder=locate(cell.config, launch)[0].path.relative_to(launch.output))


def _preflight(cells: list[Cell], plans: list[list[PlannedPhase]], launch: Launch) -> None:
    """Check the runs that are new, and fetch each backbone's pretrained weights once."""
    fetched = set()
    for name in {name for cell in cells for name in cell.config.machine.loggers}:
        import_extra(name, name)
    for cell, plan in zip(cells, plans, strict=True):
        if launch.fresh or not RunFolder(launch.output / cell.folder).started:
            weights = cell.config.settings.convnet_type, cell.config.settings.pretrained
            preflight(cell.config, plan, launch.data_dir, fetch=weights not in fetched)
            fetched.add(weights)


def _jobs(cells: list[Cell], launch: Launch, share: bool) -> list[Job]:
    """Return the jobs. Those that train a shared phase come first, so that no other need wait."""
    plans = planned(cells, launch.data_dir)
    _preflight(cells, plans, launch)
    leaders, wanted = first_users(cells, plans)
    if share:
        launch = replace(launch, sharing=Sharing(launch.output / "shared-phases", wanted))
    work = []
    for cell, plan, leads in zip(cells, plans, leaders, strict=True):
        shared = tuple(key for key in phase_keys(cell.config, plan) if share and key in wanted)
        images = sum(phase.work(cell.config.optimizer.rule.passes) for phase in plan)
        job = Job(cell.title, cell.config.values(), cell.folder, launch, shared, images)
        work.append((not leads[0], job))
    return [job for _, job in sorted(work, key=lambda pair: pair[0])]


def _fetch_data(cells: list[Cell], data_dir: Path, download: bool = True) -> dict[Path, str]:
    """Download each data set once, and return the reason for each run whose set is not there."""
    problems: dict[str, str] = {}
    tried, lacking = set(), {}
    for cell in cells:
        name, dataset = cell.config.settings.dataset, cell.config.dataset
        # Keys that every data set has, such as `flip`, do not choose files.
        key = digest([name, dataset.model_dump(mode="json", exclude=set(Dataset.model_fields))])
        if key not in tried:
            tried.add(key)
            try:
                (dataset.download if download else dataset.require_data)(data_dir)
            except InputError as error:
                log.warning("%s", error)
                problems[key] = str(error)
        if key in problems:
            lacking[cell.folder] = problems[key]
    return lacking


def _write_configs(cells: list[Cell], folder: Path, overwrite: bool) -> list[Path]:
    """Write each run as a plain config."""
    configs = {folder / f"{'-'.join(c.folder.parts)}.json": c.config.values() for c in cells}

    def is_edited(path: Path) -> bool:
        try:
            return without(read_json(path), *Machine.model_fields) != without(
                configs[path], *Machine.model_fields
            )
        except InputError:
            return True

    if edited := [path for path in configs if path.exists() and is_edited(path) and not overwrite]:
        raise not_ours(edited)
    for path, values in configs.items():
        write_json(path, values)
    return list(configs)
