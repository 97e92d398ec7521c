"""The runs that went wrong, and the settings of those that did not."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....analysis.health import describe_dead
from ....utils.files import digest, without_paths
from ...config.labels import assignments, flatten
from ...store.runs import Run
from ..cells import Cell, Table
from ..groups import Group


def problem_table(runs: list[Run], folder: Path) -> Table:
    rows: list[Sequence[Cell]] = []
    for run in runs:
        inside = run.path.is_relative_to(folder)
        name = str(run.path.relative_to(folder) if inside else Path(*run.path.parts[-2:]))
        if run.state not in ("finished", "missing", "dead"):
            rows.append((name, run.state, without_paths(run.detail)))
        if run.stale_analysis:
            rows.append((name, "stale analysis", run.stale_analysis))
        if run.results and (reason := describe_dead(run.results)):
            rows.append((name, "dead", reason))
    title = "Failed, unfinished, stale and dead runs"
    return Table(title, ["Run", "State", "Reason"], list(dict.fromkeys(rows)), names=0)


def settings_table(groups: list[Group]) -> Table:
    rows: dict[Any, list[Cell]] = {
        (digest(group.identity), group.data, group.code): [
            group.runs[0].path.parent.name,
            ", ".join(str(run.seeds[0]) for run in group.runs if run.results),
            assignments(flat, flat),
        ]
        for group in groups
        if group.finished and (flat := flatten(group.identity))
    }
    note = (
        "Every key that differs from its default. Only runs that agree in all of them are "
        "averaged, though a class_order may list its classes in any order."
    )
    return Table("Settings", ["Folder", "Seeds", "Keys"], list(rows.values()), note, names=0)
