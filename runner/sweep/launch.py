"""Running a sweep file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...utils.data import Dataset
from ...utils.errors import InputError
from ...utils.extras import import_extra
from ...utils.files import Paths, digest, read_json, user_path, write_json
from ...utils.logs import log, to_console
from ...utils.own_files import not_ours
from ..admission import admit
from ..config import Overrides, as_pairs, without
from ..config.settings import Machine
from ..run import Launch, locate
from ..store.folder import RunFolder
from ..store.records import save_records
from ..store.warning_file import collected_warnings
from ..training.devices import device_warning
from ..training.joining import launched_processes
from ..training.plan import PlannedPhase
from ..training.sharing import Sharing
from .cluster import on_cluster
from .cost import first_users, planned, shareable_keys
from .definition import Cell, load_sweep
from .done import recorded
from .jobs import Job, run_locally
from .manifest import write_manifest
from .origin import Origin
from .relay import Relay
from .runs import Run, find_runs
from .slurm import run_on_slurm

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
    jobs: int = 1,
    executor: str = "local",
    share: bool = True,
    fresh: bool = False,
    allow_stale: bool = False,
    redo_stale: bool = False,
    quiet: bool = False,
) -> Outcome:
    """Run every combination in a sweep file, or those that meet the KEY=VALUE texts in `only`.

    Runs that the files of records in `done` hold are left out, and their records are copied into
    the sweep's folder. Each run has a process of its own, so a script calls this under
    `if __name__ == "__main__"`.
    """
    if jobs < 1:
        raise InputError("--jobs: must be at least 1.")
    if executor not in EXECUTORS:
        raise InputError(f"executor: must be one of {', '.join(EXECUTORS)}, not {executor!r}.")
    if launched_processes() > 1:
        raise InputError(
            "A sweep starts its own processes, so start it without torchrun. On Slurm, "
            "slurm.gpus and slurm.nodes give each of its runs several."
        )
    if redo_stale and allow_stale:
        raise InputError("--redo-stale repeats the runs that --allow-stale accepts. Choose one.")
    with to_console(quiet), collected_warnings() as shown:
        definition, data = load_sweep(config, as_pairs(overrides)), user_path(data_dir).resolve()
        if executor != "local":
            definition = on_cluster(definition, data)
        folder = (user_path(output) / definition.name).resolve()
        launch = Launch(folder, data, fresh, allow_stale, True, redo_stale=redo_stale)
        cells = definition.only([only] if isinstance(only, str) else only)
        placed = {cell.folder: _placed(cell, launch) for cell in cells}
        definition = replace(definition, cells=[placed.get(c.folder, c) for c in definition.cells])
        asked = list(placed.values())
        elsewhere = recorded(asked, done, data)
        cells = [cell for cell in asked if cell.folder not in elsewhere]
        plans = planned(cells, data)
        for name in {name for cell in cells for name in cell.config.machine.loggers}:
            import_extra(name, name)
        if executor != "slurm":
            for text in sorted(
                {device_warning(c.config.machine.device) or "" for c in cells} - {""}
            ):
                log.warning(text)
        _admit(cells, plans, launch)
        write_manifest(folder, definition, data)
        if elsewhere:
            save_records(folder / "done.jsonl", elsewhere.values())
        work = _jobs(cells, plans, launch, share and not fresh)
        log.info("%d runs in %s", len(work), folder)
        lacking = _fetch_data(cells, data)
        relay = Relay(shown.lines)
        if executor == "slurm":  # Its nodes may have the data that this machine cannot get.
            lacking = {}
        for job in (job for job in work if job.folder in lacking):
            job.fail(lacking[job.folder])
        ready = [job for job in work if job.folder not in lacking]
        if executor == "local":
            run_locally(ready, jobs, relay)
        elif ready:
            run_on_slurm(ready, definition, executor != "slurm", relay)
        relay.sum_up()
        failures = {job.title: reason for job in work if (reason := job.problem())}
        paths = {folder / cell.folder for cell in asked}
        return Outcome(folder, [run for run in find_runs(folder) if run.path in paths], failures)


def _placed(cell: Cell, launch: Launch) -> Cell:
    """Give a run on other images than its folder's the folder that it will really use."""
    return replace(cell, folder=locate(cell.config, launch)[0].path.relative_to(launch.output))


def _admit(cells: list[Cell], plans: list[list[PlannedPhase]], launch: Launch) -> None:
    """Check the runs that are new, and fetch each backbone's pretrained weights once."""
    fetched = set()
    for cell, plan in zip(cells, plans, strict=True):
        if launch.fresh or not RunFolder(launch.output / cell.folder).started:
            weights = cell.config.settings.convnet_type, cell.config.settings.pretrained
            admit(cell.config, plan, launch.data_dir, fetch=weights not in fetched)
            fetched.add(weights)


def _jobs(
    cells: list[Cell], plans: list[list[PlannedPhase]], launch: Launch, share: bool
) -> list[Job]:
    """Return the jobs. Those that train a shared phase come first, so that no other need wait."""
    leaders, wanted = first_users(cells, plans)
    if share:
        launch = replace(launch, sharing=Sharing(launch.output / "shared-phases", wanted))
    origins: dict[str, Origin] = {}
    work = []
    for cell, plan, leads in zip(cells, plans, leaders, strict=True):
        config, values = cell.config, cell.config.values()
        names = [values[key] for key in ("model_name", "dataset", "convnet_type")]
        if (code := digest([names, config.optimizer.options.name])) not in origins:
            origins[code] = Origin.of(config)
        shared = tuple(key for key in shareable_keys(config, plan) if share and key in wanted)
        job = Job(cell.title, values, cell.folder, launch, origins[code], shared)
        work.append((not leads[0], job))
    return [job for _, job in sorted(work, key=lambda pair: pair[0])]


def _fetch_data(cells: list[Cell], data_dir: Path) -> dict[Path, str]:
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
                dataset.download(data_dir)
            except InputError as error:
                log.warning("%s", error)
                problems[key] = str(error)
        if key in problems:
            lacking[cell.folder] = problems[key]
    return lacking


def write_configs(cells: list[Cell], folder: Path, overwrite: bool = False) -> None:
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
