"""`sweep` and `status`."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

import flad

from ...utils.files import user_path
from . import arguments as shared
from .arguments import Arguments, print_table, printable

if TYPE_CHECKING:
    from ..store.runs import Run
    from ..sweep.cost import Estimate
    from ..sweep.launch import Outcome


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
    parser.add_argument(
        "--done",
        action="append",
        default=[],
        metavar="FILE",
        help="skip the runs in a file or folder of records (see report --save)",
    )
    shared.add_launch(parser)
    parser.add_argument(
        "--redo-stale", action="store_true", help="repeat the stale runs, keeping their old folders"
    )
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
    shared.add_overwrite(parser)
    parser = shared.add_command(commands, "status", status)
    parser.add_argument("folder", type=user_path, nargs="?", default="runs", metavar="DIR")
    shared.add_data_dir(parser)


def sweep(arguments: Arguments) -> int:
    """Run every combination in a sweep file."""
    found = flad.sweep(**shared.keywords(arguments))
    if not (arguments.write_configs or arguments.dry_run or arguments.estimate):
        return print_outcome(found)
    if not (found if arguments.write_configs else found.runs):
        print("Nothing is left to run.")
    elif arguments.write_configs:
        print(f"Wrote {len(found)} config(s) to {arguments.write_configs}")
    else:
        _print_costs(found, timed=arguments.estimate)
    return 0


def print_outcome(outcome: "Outcome") -> int:
    from ..report.selection import selections
    from ..store.manifest import read_manifest
    from ..store.runs import find_runs
    from ..sweep.definition import describe

    folder, runs, failures = outcome
    phases = [phase for run in runs if run.results for phase in run.results["phases"]]
    if taken := [phase for phase in phases if phase["shared"]]:
        saved, total = (sum(phase["seconds"] for phase in some) for some in (taken, phases))
        print(
            f"{len(taken)} phases were shared, "
            f"saving {saved:.0f} s of {total:.0f} s of training ({saved / (total or 1):.0%})."
        )
    if read_manifest(folder)["select"]:
        for choice in selections(folder, find_runs(folder)):
            print(f"Chosen on validation: {choice}")
    for title, reason in failures.items():
        print(printable(f"FAILED {title}: {reason}"))
    dead = [run for run in runs if _dead(run)]
    for run in dead:
        print(printable(f"DEAD {describe(run.labels)}: {_dead(run)}"))
    stale = [run for run in runs if run.state == "stale" and describe(run.labels) not in failures]
    for run in stale:
        print(printable(f"STALE {describe(run.labels)}: {run.detail}"))
    marks = [f", {len(some)} {mark}" for mark, some in (("DEAD", dead), ("STALE", stale)) if some]
    print(
        f"{len(runs) - len(failures)} of {len(runs)} runs finished{''.join(marks)}. "
        f"For the tables, use the command: report {folder}"
    )
    return 1 if failures else 0


def _dead(run: "Run") -> str:
    from ...analysis.health import describe_dead

    return describe_dead(run.results) if run.results else ""


def _remarks(run: "Run") -> list[str]:
    return [run.detail, _dead(run), run.stale_analysis, "from a record" * bool(run.record)]


def _print_costs(costs: "Estimate", timed: bool) -> None:
    scale, unit = (3600, "hours") if timed else (min(costs.runs), "relative cost")
    pairs, alone = zip(costs.labels, costs.runs, strict=True), sum(costs.runs)
    rows = [[*map(str, labels.values()), total / scale] for labels, total in pairs]
    print_table([[*costs.labels[0], unit], *rows])
    print(
        f"{len(rows)} runs, {unit}: {alone / scale:.2f} one by one, {costs.shared / scale:.2f} "
        f"with shared phases (saves {max(0, 1 - costs.shared / alone):.0%})."
    )


def status(arguments: Arguments) -> None:
    """Show how far the runs in a folder are."""
    from ..store.runs import find_runs

    runs, top = find_runs(arguments.folder, arguments.data_dir), arguments.folder.resolve()
    rows = [
        [
            run.path.relative_to(top if top.is_dir() else top.parent),
            run.state + (", DEAD" if _dead(run) else ""),
            "; ".join(filter(None, _remarks(run))),
        ]
        for run in runs
    ]
    print_table([["run", "state", ""], *rows])
    seconds = sum(run.results["seconds"] for run in runs if run.results)
    counts = ", ".join(
        f"{count} {state}" for state, count in Counter(run.state for run in runs).items()
    )
    print(f"{len(runs)} runs: {counts}. The finished ones took {tqdm.format_interval(seconds)}.")
    if dead := sum(bool(_dead(run)) for run in runs):
        print(f"{dead} of them are DEAD: a task learned nothing. They still count in reports.")
