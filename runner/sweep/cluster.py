"""A sweep's runs as Slurm makes them, where each has several processes."""

from dataclasses import replace
from pathlib import Path

from ..store.folder import folder_name
from ..store.runs import Run
from ..training.distributed.batch_split import for_processes
from ..training.plan import PlannedPhase, plan_run
from .cell import Cell
from .definition import Sweep


def on_cluster(sweep: Sweep, data_dir: Path) -> Sweep:
    """With BatchNorm, `slurm.gpus` and `slurm.nodes` are part of each run's identity."""
    if (count := sweep.file.slurm.processes) == 1:
        return sweep
    plans: dict[Path, list[PlannedPhase]] = {}
    cells: dict[Path, Cell] = {}
    for cell in sweep.cells:
        if (experiment := cell.folder.parent) not in plans:
            plans[experiment] = plan_run(cell.config, data_dir)
        config = for_processes(cell.config, plans[experiment], count)
        cells.setdefault(folder := folder_name(config), replace(cell, config=config, folder=folder))
    return replace(sweep, cells=list(cells.values()))


def as_it_was_run(sweep: Sweep, found: list[Run], data_dir: Path) -> Sweep:
    """Take a sweep for one on Slurm if runs of its number of processes were found."""
    count = sweep.file.slurm.processes
    several = any(run.identity.get("processes") == count for run in found)
    return on_cluster(sweep, data_dir) if several else sweep
