"""Running a sweep file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...utils.errors import InputError
from ...utils.extras import import_extra
from ...utils.files import Paths, user_path, write_json
from ...utils.logs import log, to_console
from ..config import Overrides, as_pairs
from ..run import Launch
from ..store.records import save_records
from ..training.sharing import Sharing
from .cost import first_users, planned
from .definition import Cell, load_sweep
from .done import recorded
from .jobs import Job, failure_path, run_locally
from .manifest import write_manifest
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
    if redo_stale and allow_stale:
        raise InputError("--redo-stale repeats the runs that --allow-stale accepts. Choose one.")
    with to_console(quiet):
        definition, data = load_sweep(config, as_pairs(overrides)), user_path(data_dir).resolve()
        cells = definition.only([only] if isinstance(only, str) else only)
        plans, folder = planned(cells, data), (user_path(output) / definition.name).resolve()
        for name in {name for cell in cells for name in cell.config.machine.loggers}:
            import_extra(name, name)
        write_manifest(folder, definition, data)
        asked = {folder / cell.folder for cell in cells}
        if elsewhere := recorded(cells, done, data):
            save_records(folder / "done.jsonl", elsewhere.values())
            plans = [p for c, p in zip(cells, plans, strict=True) if c.folder not in elsewhere]
            cells = [cell for cell in cells if cell.folder not in elsewhere]
        leaders, wanted = first_users(cells, plans)
        sharing = Sharing(folder / "shared-phases", wanted) if share and not fresh else None
        launch = Launch(folder, data, fresh, allow_stale, True, sharing, redo_stale=redo_stale)
        # Runs that train a shared phase go first, so that the others need not wait for it.
        ordered = [cells[i] for i in sorted(range(len(cells)), key=lambda i: not leaders[i][0])]
        work = [Job(cell.title, cell.config.values(), cell.folder, launch) for cell in ordered]
        log.info("%d runs in %s", len(work), folder)
        if executor == "local":
            run_locally(work, jobs)
        elif work:
            run_on_slurm(work, definition, local=executor != "slurm")
        failures = {
            job.title: failure_path(job.path).read_text().splitlines()[0]
            for job in work
            if failure_path(job.path).exists()
        }
        return Outcome(folder, [run for run in find_runs(folder) if run.path in asked], failures)


def write_configs(cells: list[Cell], folder: Path) -> None:
    """Write each run as a plain config."""
    for cell in cells:
        write_json(folder / f"{'-'.join(cell.folder.parts)}.json", cell.config.values())
