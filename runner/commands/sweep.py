"""`sweep`, `status` and `report`."""

from collections import Counter
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from ...utils.errors import InputError
from ...utils.extras import import_extra
from ...utils.files import user_path, write_json
from ..logs import log
from ..report import write_report
from ..report.runs import find_runs
from ..report.selection import selections
from ..sharing import Sharing
from ..sweep.cost import CostModel, first_users, planned
from ..sweep.definition import Cell, Sweep, load_sweep
from ..sweep.jobs import Job, failure_path, run_locally
from ..sweep.manifest import write_manifest
from ..sweep.slurm import run_on_slurm
from . import arguments as shared
from .arguments import Arguments, print_table


def add_commands(commands: Any) -> None:
    parser = shared.add_command(commands, "sweep", sweep)
    parser.add_argument("--config", required=True, metavar="FILE", help="a sweep file")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="keep a slice; commas give several values",
    )
    shared.add_launch(parser)
    parser.add_argument(
        "--jobs", type=int, default=1, metavar="N", help="runs at a time on this machine"
    )
    parser.add_argument("--executor", choices=["local", "slurm", "submitit-local"], default="local")
    parser.add_argument("--no-share", action="store_true", help="train every phase in every run")
    parser.add_argument(
        "--dry-run", action="store_true", help="list the runs and their relative cost"
    )
    parser.add_argument("--estimate", action="store_true", help="time a few steps, and give hours")
    parser.add_argument(
        "--write-configs", type=user_path, metavar="DIR", help="write each run as a plain config"
    )
    for command in (status, report):
        parser = shared.add_command(commands, command.__name__, command)
        parser.add_argument("folder", type=user_path, nargs="?", default="runs", metavar="DIR")
        shared.add_data_dir(parser)


def sweep(arguments: Arguments) -> int:
    """Run every combination in a sweep file."""
    if arguments.jobs < 1:
        raise InputError("--jobs: must be at least 1.")
    definition = load_sweep(arguments.config, shared.overrides(arguments))
    cells, launch = definition.only(arguments.only), shared.launch(arguments)
    if arguments.write_configs:
        for cell in cells:
            write_json(
                arguments.write_configs / f"{'-'.join(cell.folder.parts)}.json",
                cell.config.values(),
            )
        print(f"Wrote {len(cells)} config(s) to {arguments.write_configs}")
        return 0
    plans = planned(cells, launch.data_dir)
    if arguments.dry_run or arguments.estimate:
        _print_costs(
            cells,
            CostModel(launch.data_dir, timed=arguments.estimate).costs(cells, plans),
            plans,
            arguments,
        )
        return 0
    for cell in cells:
        for name in cell.config.machine.loggers:
            import_extra(name, name)
    output = launch.output / definition.name
    write_manifest(output, definition, launch.data_dir)
    leaders, wanted = first_users(cells, plans)
    sharing = (
        None if arguments.no_share or launch.fresh else Sharing(output / "shared-phases", wanted)
    )
    launch = replace(
        launch,
        output=output.resolve(),
        data_dir=launch.data_dir.resolve(),
        quiet=True,
        sharing=sharing,
    )
    # Runs that train a shared phase go first, so that the others need not wait for it.
    order = sorted(range(len(cells)), key=lambda index: not leaders[index][0])
    jobs = [Job(cells[i].title, cells[i].config.values(), cells[i].folder, launch) for i in order]
    log.info("%d runs in %s", len(jobs), output)
    if arguments.executor == "local":
        run_locally(jobs, arguments.jobs)
    else:
        run_on_slurm(jobs, definition, local=arguments.executor != "slurm")
    return _conclude(definition, jobs)


def _conclude(definition: Sweep, jobs: list[Job]) -> int:
    output = jobs[0].launch.output
    failed = [job for job in jobs if failure_path(job.path).exists()]
    runs = [
        run for run in find_runs(output) if run.path in {job.path for job in jobs} and run.results
    ]
    phases = [phase for run in runs if run.results for phase in run.results["phases"]]
    if taken := [phase for phase in phases if phase["shared"]]:
        saved, total = (sum(phase["seconds"] for phase in some) for some in (taken, phases))
        print(
            f"{len(taken)} phases were shared, "
            f"saving {saved:.0f} s of {total:.0f} s of training ({saved / total:.0%})."
        )
    if definition.file.select:
        for choice in selections(output, find_runs(output)):
            print(f"Chosen on validation: {choice}")
    for job in failed:
        print(f"FAILED {job.title}: {failure_path(job.path).read_text().splitlines()[0]}")
    print(
        f"{len(jobs) - len(failed)} of {len(jobs)} runs finished. "
        f"For the tables, use the command: report {output}"
    )
    return 1 if failed else 0


def _print_costs(
    cells: list[Cell], costs: list[list[float]], plans: Any, arguments: Arguments
) -> None:
    leaders, _ = first_users(cells, plans)
    totals = [sum(phases) for phases in costs]
    once = sum(
        c
        for phases, own in zip(costs, leaders, strict=True)
        for c, o in zip(phases, own, strict=True)
        if o
    )
    scale, unit = (3600, "hours") if arguments.estimate else (min(totals), "relative cost")
    rows = [
        [*map(str, cell.labels.values()), total / scale]
        for cell, total in zip(cells, totals, strict=True)
    ]
    print_table([[*cells[0].labels, unit], *rows])
    print(
        f"{len(cells)} runs, {unit}: {sum(totals) / scale:.2f} one by one, {once / scale:.2f} with "
        f"shared phases (saves {1 - once / sum(totals):.0%})."
    )


def status(arguments: Arguments) -> None:
    """Show how far the runs in a folder are."""
    runs = find_runs(arguments.folder, arguments.data_dir)
    rows = [
        [run.path.relative_to(arguments.folder.resolve()), run.state, run.detail] for run in runs
    ]
    print_table([["run", "state", ""], *rows])
    seconds = sum(run.results["seconds"] for run in runs if run.results)
    counts = ", ".join(
        f"{count} {state}" for state, count in Counter(run.state for run in runs).items()
    )
    print(f"{len(runs)} runs: {counts}. The finished ones took {tqdm.format_interval(seconds)}.")


def report(arguments: Arguments) -> None:
    """Write tables and plots of the runs in a folder."""
    for path in write_report(arguments.folder, arguments.data_dir):
        print(f"Wrote {path}")
