"""`sweep`, `rerun` and `status`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import flad

from ...utils.errors import duration, plural
from ...utils.files import user_path
from .flags import LAUNCH, command
from .printing import print_table, printable

if TYPE_CHECKING:
    from ..sweep.estimate import Estimate
    from ..sweep.launch import Outcome

_LEGEND = "R running, I interrupted, F failed, S stale, D dead, - not started"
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
    from ..status import why_dead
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
    dead = [run for run in runs if why_dead(run)]
    for run in dead:
        print(printable(f"DEAD {describe(run.labels)}: {why_dead(run)}"))
    stale = [run for run in runs if run.state == "stale" and describe(run.labels) not in failures]
    for run in stale:
        print(printable(f"STALE {describe(run.labels)}: {run.detail}"))
    marks = [f", {len(some)} {mark}" for mark, some in (("DEAD", dead), ("STALE", stale)) if some]
    print(
        f"{len(runs) - len(failures)} of {plural(len(runs), 'run')} finished{''.join(marks)}. "
        f"For the tables, use the command: report {folder}"
    )
    return 1 if failures else 0


def _print_costs(costs: "Estimate", timed: bool) -> None:
    scale, unit = min(costs.runs), "relative cost"
    if timed:
        scale, unit = (3600, "hours") if max(costs.runs) >= 600 else (1, "seconds")
    pairs, alone = zip(costs.labels, costs.runs, strict=True), sum(costs.runs)
    rows = [[*map(str, labels.values()), total / scale] for labels, total in pairs]
    print_table([[*costs.labels[0], unit], *rows])
    if len(subtotals := costs.subtotals()) > 1:
        rows = [
            [axis, value, total / scale]
            for axis, own in subtotals.items()
            for value, total in own.items()
        ]
        print()
        print_table([["axis", "value", unit], *rows])
    if costs.script:
        print(f"\nThe jobs' script:\n{costs.script}")
    saved = max(0, 1 - costs.shared / alone)
    print(
        f"{plural(len(costs.runs), 'run')}, {unit}: {alone / scale:.2f} one by one, "
        f"{costs.shared / scale:.2f} with shared phases (saves {saved:.0%})."
    )
    if costs.peak_memory_bytes is not None:
        print(
            f"With {costs.at_a_time} at a time on {costs.hardware}: about {duration(costs.wall)}."
        )
        print(f"Peak memory of the largest run: about {_size(costs.peak_memory_bytes)}.")
    print(f"Disk for the checkpoints and exemplars: about {_size(costs.disk_bytes)}.")


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


@command(
    "folder --only --output --data-dir",
    output={"help": "where a sweep file's runs are (default: runs)"},
)
def status(
    folder: str = "runs", only: Sequence[str] = (), output: str = "runs", data_dir: str = "data"
) -> None:
    """Show how far a sweep, or the runs in a folder, are."""
    from ..status import grid, notable, read_status, remarks, score, state_of, summary, time_left

    top, runs, sweeps = read_status(folder, output, user_path(data_dir), only)
    listed = {id(run) for study in sweeps for run in study.runs}
    for study in sweeps:
        what = "validation Acc" if study.select else "Acc"
        print(printable(f"{study.name}: {what} ({_LEGEND})"))
        print_table(grid(study))
        for state, title, text in notable(study):
            print(printable(f"{state}: {title}: {text}"))
        if sweeps[1:] or len(listed) < len(runs):
            print()
    if others := [run for run in runs if id(run) not in listed]:
        rows = [[r.path.relative_to(top), state_of(r), score(r), remarks(r)] for r in others]
        print_table([["run", "state", "Acc", ""], *rows])
    print("\n".join(filter(None, [summary(runs), time_left(runs)])))
