"""How far runs are: each sweep as a grid along its axes, and other runs as a list."""

import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..analysis.health import describe_dead
from ..utils.errors import duration, plural
from ..utils.files import own_or_bundled, user_path
from .config.labels import axis_name
from .report.groups import Group, group_runs
from .report.run_table import RunTable
from .report.sources import is_sweep_file, slice_of, studies_in
from .report.statistics import partition
from .report.study import Study
from .store.folder import RunFolder
from .store.runs import Run, find_runs
from .sweep.cell import describe

#: The letter that a cell of a grid gets if it has such a run.
LETTERS = {
    "running": "R",
    "interrupted": "I",
    "unfinished": "I",
    "failed": "F",
    "damaged": "F",
    "stale": "S",
}
_MOST_COLUMNS = 8


class Status(NamedTuple):
    folder: Path
    runs: list[Run]
    sweeps: list[Study]


def read_status(
    source: str | Path, output: str | Path, data_dir: Path, only: Sequence[str]
) -> Status:
    """`source` is a folder, a file of records, or a sweep's file whose runs are in `output`."""
    (path,) = own_or_bundled(source)
    if is_sweep_file(path):
        from .report.sweep_files import progress_of

        folder, study = progress_of(path, user_path(output), data_dir)
        runs, studies = study.runs, [study]
    else:
        runs, folder = find_runs(path, data_dir), path.resolve()
        studies = studies_in([folder], runs)
    return Status(folder if folder.is_dir() else folder.parent, *slice_of(runs, studies, only))


def grid(study: Study) -> list[list[str]]:
    """Return a header and rows. The axis with the most values that still fit runs across."""
    table = RunTable(group_runs(study.runs), study.contexts)

    def text(group: Group, axis: str) -> str:
        if axis not in table.kinds:
            return table.benchmark(group)
        return table.title(group, [axis]).removeprefix(f"{axis_name(axis)}=")

    values = {axis: [*dict.fromkeys(text(g, axis) for g in table.groups)] for axis in table.kinds}
    axes = [axis for axis in values if len(values[axis]) > 1]
    fitting = [
        a for a in axes if len(values[a]) <= _MOST_COLUMNS and max(map(len, values[a])) <= 14
    ]
    across = (
        max(reversed(fitting), key=lambda axis: len(values[axis])) if fitting and axes[1:] else None
    )
    down = [axis for axis in axes if axis != across]
    key = "val_acc" if study.select else "acc"
    if len({tuple(text(g, axis) for axis in axes) for g in table.groups}) < len(table.groups):
        down.insert(0, "benchmark")
    titles = {table.title(g, [across]): None for g in table.groups} if across else {"": None}
    rows = [[*down, *(title or ("Acc" if not across else "-") for title in titles)]]
    for names, line in partition(
        table.groups, lambda g: tuple(text(g, a) or "-" for a in down)
    ).items():
        cells = partition(line, lambda g: table.title(g, [across]) if across else "")
        rows.append([*names, *(_cell(cells.get(title, []), key) for title in titles)])
    return rows


def _cell(groups: list[Group], key: str) -> str:
    runs = [run for group in groups for run in group.runs]
    scores = [run.results[key] for run in runs if run.results]
    words = [f"{statistics.fmean(scores):.1f}"] if scores else []
    if 0 < len(scores) < len(runs):
        words.append(f"{len(scores)}/{len(runs)}")
    letters = {LETTERS.get(run.state, "") for run in runs} | {"D" for run in runs if why_dead(run)}
    return " ".join([*words, "".join(sorted(letters))]).strip() or ("-" if runs else "")


def score(run: Run) -> float | str | None:
    """Return a run's Acc. One that has validation images may be tuning, and shows theirs."""
    if run.results and run.results.get("val_acc") is not None:
        return f"{run.results['val_acc']:.2f} (validation)"
    return float(run.results["acc"]) if run.results else None


def why_dead(run: Run) -> str:
    return describe_dead(run.results) if run.results else ""


def remarks(run: Run) -> str:
    """Say where an unfinished run is, or what is wrong with one."""
    detail = run.detail
    if run.state in ("running", "interrupted") and (at := RunFolder(run.path).position()):
        detail = f"task {at.task} ({at.task + 1}/{run.tasks}), epoch {at.epoch}/{at.epochs}"
        if run.state == "running":
            detail += f", on {at.host}"
            detail += "" if at.seconds_left is None else f", {duration(at.seconds_left)} left"
    return "; ".join(filter(None, [detail, why_dead(run), run.stale_analysis]))


def notable(study: Study) -> list[list[str]]:
    """Return the state, name and remarks of each run that has any. Like ones share a line."""
    running = [[run] for run in study.runs if run.state == "running"]
    others = (run for run in study.runs if run.state != "running" and remarks(run))
    lines = []
    alike = partition(others, lambda run: (run.state, remarks(run)))
    for first, *rest in (*running, *alike.values()):
        title = describe(first.labels) + (f" and {len(rest)} more" if rest else "")
        lines.append([first.state, title, remarks(first)])
    return lines


def state_of(run: Run) -> str:
    state = "not started" if run.state == "missing" else run.state
    return f"{state}, DEAD" if why_dead(run) else state


def summary(runs: list[Run]) -> str:
    counts = Counter("not started" if run.state == "missing" else run.state for run in runs)
    text = (
        f"{plural(len(runs), 'run')}: {', '.join(f'{n} {state}' for state, n in counts.items())}."
    )
    if recorded := sum(run.record is not None for run in runs):
        text += f" Known from records: {recorded}."
    if seconds := sum(run.results["seconds"] or 0 for run in runs if run.results):
        text += f" The finished ones took {duration(seconds)}."
    return text


def time_left(runs: list[Run]) -> str:
    """Estimate the time for the runs that a sweep was started for, from those most like them."""
    queued = [
        run for run in runs if run.state in ("missing", "running", "interrupted") and run.work
    ]
    if not queued:
        return ""
    paces = [(run, pace) for run in runs if (pace := _seconds_per_work(run))]
    start = f"Time left for the {plural(len(queued), 'queued run')}:"
    if not paces:
        return f"{start} not known until one has run for a while."
    seconds = [_work_left(run) * _nearest_pace(run, paces) for run in queued]
    running = sum(run.state == "running" for run in queued)
    total = max(sum(seconds) / max(1, running), *seconds)
    return f"{start} about {duration(total)}, " + (
        f"{running} at a time." if running else "but none is running."
    )


def _work_left(run: Run) -> float:
    position = RunFolder(run.path).position()
    return (run.work or 0) * (1 - position.share_done if position else 1)


def _seconds_per_work(run: Run) -> float | None:
    """A record may be from other hardware, and so says nothing."""
    if not run.work or run.record:
        return None
    if run.results:
        return run.results["seconds"] / run.work
    position = RunFolder(run.path).position()
    return position.seconds_left / _work_left(run) if position and position.seconds_left else None


def _nearest_pace(run: Run, paces: list[tuple[Run, float]]) -> float:
    def likeness(other: Run) -> tuple[bool, ...]:
        same = [other.config[key] == run.config[key] for key in ("convnet_type", "dataset")]
        same_rule = other.config["optimizer"]["name"] == run.config["optimizer"]["name"]
        return (
            other is run,
            *same,
            same_rule,
            other.config["model_name"] == run.config["model_name"],
        )

    best = max(likeness(other) for other, _ in paces)
    return statistics.median(pace for other, pace in paces if likeness(other) == best)
