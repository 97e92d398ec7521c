"""`sweep`, `rerun` and `status`."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

import flad

from ...utils.errors import plural
from ...utils.files import user_path
from .flags import LAUNCH, command
from .printing import print_table, printable

if TYPE_CHECKING:
    from ..store.runs import Run
    from ..sweep.cost import Estimate
    from ..sweep.launch import Outcome


_SWEEP = f"--config --done {LAUNCH} --jobs --executor --dry-run --overwrite"


@command(
    f"{_SWEEP} --only --redo-stale --no-share --estimate --write-configs",
    dry_run={"help": "list the runs and their relative cost"},
)
def sweep(**keys: Any) -> int:
    """Run every combination in a sweep file."""
    found, folder = flad.sweep(**keys), keys.get("write_configs")
    if not (folder or keys.keys() & {"dry_run", "estimate"}):
        return _print_outcome(found)
    if not (found if folder else found.runs):
        print("Nothing is left to run.")
    elif folder:
        print(f"Wrote {len(found)} config(s) to {folder}")
    else:
        _print_costs(found, timed="estimate" in keys)
    return 0


@command(f"{_SWEEP} --seeds", dry_run={"help": "only write the new sweep file"})
def rerun(**keys: Any) -> int:
    """Train a tuning sweep's winners on all training images, with other seeds."""
    outcome = flad.rerun(**keys)
    if "dry_run" in keys:
        print(f"Wrote {outcome}")
    return 0 if "dry_run" in keys else _print_outcome(outcome)


def _print_outcome(outcome: "Outcome") -> int:
    from ..report.selection import selections
    from ..store.manifest import read_manifest
    from ..store.runs import find_runs
    from ..sweep.cell import describe

    folder, runs, failures = outcome
    phases = [phase for run in runs if run.results for phase in run.results["phases"]]
    if taken := [phase for phase in phases if phase["shared"]]:
        saved, total = (sum(phase["seconds"] for phase in some) for some in (taken, phases))
        print(
            f"Shared {plural(len(taken), 'phase')}, "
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
        f"{len(runs) - len(failures)} of {plural(len(runs), 'run')} finished{''.join(marks)}. "
        f"For the tables, use the command: report {folder}"
    )
    return 1 if failures else 0


def _dead(run: "Run") -> str:
    from ...analysis.health import describe_dead

    return describe_dead(run.results) if run.results else ""


def _remarks(run: "Run") -> str:
    remarks = run.detail, _dead(run), run.stale_analysis, "from a record" if run.record else ""
    return "; ".join(filter(None, remarks))


def _print_costs(costs: "Estimate", timed: bool) -> None:
    scale, unit = (3600, "hours") if timed else (min(costs.runs), "relative cost")
    pairs, alone = zip(costs.labels, costs.runs, strict=True), sum(costs.runs)
    rows = [[*map(str, labels.values()), total / scale] for labels, total in pairs]
    print_table([[*costs.labels[0], unit], *rows])
    saved = max(0, 1 - costs.shared / alone)
    print(
        f"{plural(len(rows), 'run')}, {unit}: {alone / scale:.2f} one by one, "
        f"{costs.shared / scale:.2f} with shared phases (saves {saved:.0%})."
    )


@command("folder --data-dir")
def status(folder: str = "runs", data_dir: str = "data") -> None:
    """Show how far the runs in a folder are."""
    from ..store.runs import find_runs

    runs, top = find_runs(folder, user_path(data_dir)), user_path(folder).resolve()
    top = top if top.is_dir() else top.parent
    rows = [
        [r.path.relative_to(top), r.state + (", DEAD" if _dead(r) else ""), _remarks(r)]
        for r in runs
    ]
    print_table([["run", "state", ""], *rows])
    seconds = sum(run.results["seconds"] for run in runs if run.results)
    counts = ", ".join(f"{n} {state}" for state, n in Counter(run.state for run in runs).items())
    took = tqdm.format_interval(seconds)
    print(f"{plural(len(runs), 'run')}: {counts}. The finished ones took {took}.")
    if dead := sum(bool(_dead(run)) for run in runs):
        print(f"{dead} of them are DEAD: a task learned nothing. They still count in reports.")
