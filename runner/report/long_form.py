"""The lines of report-runs.csv: one for each run, task and metric."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...analysis.health import describe_dead
from ..store.runs import Run
from .columns import FLATNESS, hardware, phase_total
from .descriptions import descriptions
from .formats.spreadsheet import line, number_cell, text_cell
from .pivot import Pivot
from .spreadsheets import WORK, in_order, is_shown, name_cells
from .statistics import partition

_NO_METRICS = (
    "format_version",
    "seed",
    "train_seed",
    "class_order",
    "class_names",
    "classes_seen",
    "shots",
)
_NUMBERS = (int, float)
_VARYING = ("task", "classes", "metric", "value")


class RunLines(NamedTuple):
    """One run's lines. They differ only in the `metrics`, which stand between the other cells."""

    before: dict[str, Any]
    metrics: Sequence[tuple[int | None, int | None, str, float | None]]
    after: dict[str, Any]

    def entries(self) -> list[dict[str, Any]]:
        cells = (dict(zip(_VARYING, each, strict=True)) for each in self.metrics)
        return [self.before | own | self.after for own in cells]

    def text(self) -> str:
        before, after = line(self.before.values()), line(self.after.values())
        return "".join(
            f"{before},{number_cell(task)},{number_cell(classes)},{text_cell(metric)},"
            f"{number_cell(value)},{after}\n"
            for task, classes, metric, value in self.metrics
        )


def long_form(pivots: Sequence[Pivot]) -> list[RunLines]:
    described = descriptions([group for pivot in pivots for group in pivot.groups])
    found = []
    for pivot, entry in in_order(pivots):
        names = name_cells(described[entry.group]) | {"block": entry.block, "row": entry.name}
        found += [_lines(pivot, run, names) for run in entry.group.runs]
    return found


def long_spreadsheet(runs: list[RunLines]) -> str:
    header = [line([*run.before, *_VARYING, *run.after]) + "\n" for run in runs[:1]]
    return "".join([*header, *(run.text() for run in runs)])


def _lines(pivot: Pivot, run: Run, names: dict[str, Any]) -> RunLines:
    """A run without results has one line, with its state."""
    results = run.results
    before = names | {"seed": run.seeds[0], "train_seed": run.seeds[1], "state": run.state}
    before["dead"] = bool(results and describe_dead(results))
    after = {
        "hardware": results and hardware(results),
        "folder": run.path.parent.name,
        "class_order": "".join(run.repeat[2:]),
    }
    if not results:
        return RunLines(before, [(None, None, "", None)], after)
    seen = results["classes_seen"]
    metrics = [
        (task, None if task is None else seen[task], metric, value)
        for task, metric, value in _metrics(results)
        if is_shown(pivot, metric)
    ]
    return RunLines(before, metrics, after)


def _metrics(results: dict[str, Any]) -> Iterator[tuple[int | None, str, float]]:
    """Yield each number with its task, or with None if it is of the whole run."""
    tasks = len(results["top1"])
    found: list[tuple[int | None, str, Any]] = []
    for key, value in results.items():
        if key in _NO_METRICS:
            continue
        if not isinstance(value, list):
            found.append((None, key, value))
        elif len(value) == tasks:
            found += [(task, key, entry) for task, entry in enumerate(value)]
    for task, phases in partition(results["phases"], lambda phase: phase["task"]).items():
        work = "steps", *WORK[1:], "seconds", "processor_seconds"
        found += [(task, key, phase_total(key)({"phases": phases})) for key in work]
    for task, sizes in enumerate(results.get("sizes", [])):
        found += [(task, key, size) for key, size in (sizes or {}).items()]
    for entry in results.get("stability", []):
        found += [(entry["task"], f"stability_{k}", v) for k, v in entry.items() if k != "task"]
    for entry in (entry for entry in results.get("flatness", []) if entry["epoch"] is None):
        found += [(entry["task"], title, read(entry)) for title, read in FLATNESS.items()]
    for task, key, value in found:
        if type(value) in _NUMBERS:
            yield task, key, value
        elif isinstance(value, list):
            entries = enumerate(value)
            yield from (
                (task, f"{key}[{i}]", each) for i, each in entries if type(each) in _NUMBERS
            )
