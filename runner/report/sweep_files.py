"""Filling the places of a sweep file with the runs that were found."""

from dataclasses import replace
from pathlib import Path

from ...utils.errors import InputError
from ...utils.files import digest
from ..store.runs import Run, find_runs, run_name
from ..sweep.cluster import as_it_was_run
from ..sweep.definition import Sweep, load_sweep
from ..training.plan import plan_tasks
from .statistics import partition
from .study import Study


def read_studies(
    files: list[Path], stores: list[Path], data_dir: Path
) -> tuple[list[Run], list[Study]]:
    """Return the runs in `stores`, and a study for each file."""
    sweeps, runs = [load_sweep(file) for file in files], find_runs(stores, data_dir)
    return runs, [study_of(as_it_was_run(s, runs, data_dir), runs, data_dir) for s in sweeps]


def progress_of(file: Path, output: Path, data_dir: Path) -> tuple[Path, Study]:
    """Return a sweep's folder in `output`, and its runs, of which none need have begun."""
    sweep = load_sweep(file)
    folder = (output / sweep.name).resolve()
    found = find_runs(folder, data_dir) if (folder / "sweep.json").exists() else []
    return folder, filled(as_it_was_run(sweep, found, data_dir), found, data_dir)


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
