"""The tables of details, cost, flatness and settings."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from ...analysis.health import describe_dead
from ...analysis.metrics import SPREAD_WORDS
from ...utils.files import without_paths
from ..config.labels import assignments, flatten
from ..store.runs import Run
from .columns import CLOCKS, COLUMNS, FIGURES, FLATNESS, SIZES, on
from .differences import difference_table, pooled_table
from .formats import Table, Text
from .groups import Group, machines
from .layout import figure_title, mean_cell, mean_cells, spread_cells, without_empty_columns
from .main_table import measured
from .published import table1_cell
from .statistics import partition

_DETAILS = ("nme_acc", "anytime_auc", "forgetting", "forward_transfer")


def benchmark_tables(groups: list[Group]) -> list[Table]:
    tables = []
    for column, members in partition(groups, lambda group: group.place.column).items():
        done = [group for group in members if group.finished]
        tables += [
            difference_table(column, done),
            pooled_table(column, done),
            _details(column, [group for group in done if not group.tuning]),
            _costs(column, done),
        ]
    return tables


def _details(column: str, groups: list[Group]) -> Table:
    rows = []
    for group in groups:
        row: dict[str, Text] = {}
        published = vars(cell) if (cell := table1_cell(group)) else None
        for figure, title in FIGURES.items():
            row[title] = measured(group, figure)
            row[f"Published {title}"] = (
                f"{published[figure]:.2f} ± {published[f'{figure}_std']:.2f}" if published else ""
            )
        rows.append(row | spread_cells(group, *_DETAILS))
    note = f"Mean ± {SPREAD_WORDS[groups[0].place.options.spread]}." if groups else ""
    if any(map(table1_cell, groups)):
        note += (
            " Published figures (Chen et al., AAAI 2026) stand only where benchmark and schedule "
            "are the paper's; it states no memory budget."
        )
    return without_empty_columns(f"{column}: accuracy in detail", rows, note, groups, marked=False)


def _costs(column: str, groups: list[Group]) -> Table:
    used, rows = machines(groups), []
    tags = [f", hardware {n}" for n in range(1, len(used) + 1)] if used[1:] else [""]
    for group in groups:
        rows.append(mean_cells(group, "backward_passes", "hessian_products", "passes"))
        for (machine, tag), key in product(zip(used, tags, strict=False), CLOCKS):
            rows[-1][f"{COLUMNS[key].title} (s){tag}"] = mean_cell(group, on(machine, key), ",.1f")
        rows[-1] |= mean_cells(group, *SIZES)
    where = "; ".join(f"{n}: {name}" for n, name in enumerate(used, 1))
    mixed = f"The runs were on different hardware, whose times do not compare ({where})."
    origin = mixed if used[1:] else f"Times are from {''.join(used)}."
    note = (
        "Means per run. Passes are counted, with a Hessian product as two gradients. "
        f"{origin} Training is time on the "
        "clock, which other jobs lengthen more than the processor's own. A shared phase counts in "
        "every run that uses it. Sizes are those after the last task, and trainable parameters the "
        "most in any task."
    )
    return without_empty_columns(f"{column}: cost", rows, note, groups)


def flatness_table(groups: list[Group]) -> Table:
    tracked = [g for g in groups if g.finished and len(g.by_seed("flatness")) == len(g.finished)]
    several, rows = len({group.place.column for group in tracked}) > 1, []
    for group in tracked:
        row: dict[str, Text] = {"Benchmark": group.place.column * several}
        row[figure_title(group, "acc")] = measured(group, "acc")
        row |= spread_cells(group, *(["forgetting"] if not group.tuning else []), *FLATNESS)
        choices = "data", "split", "samples", "loss", "batchnorm"
        rows.append(row | {"Measured on": assignments(group.config["track_flatness"], choices)})
    note = f"After the last task: mean ± {SPREAD_WORDS[groups[0].place.options.spread]}."
    return without_empty_columns("Flatness", rows, note, tracked)


def problem_table(runs: list[Run], folder: Path) -> Table:
    rows: list[Sequence[Text]] = []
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
    rows: dict[Any, list[Text]] = {
        (group.runs[0].path.parent.name, group.data, group.code): [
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
