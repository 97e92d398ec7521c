"""The tables of accuracy, cost and settings."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from ...analysis.health import describe_dead
from ...utils.files import without_paths
from ..config.labels import assignments, flatten
from ..store.runs import Run
from .columns import COLUMNS, FIGURES, FLATNESS, on
from .differences import difference_table, pooled_table
from .formats import Marked, Table, Text
from .groups import Group, machines, partition
from .layout import figure_title, mean_cell, mean_cells, named_table, without_empty_columns
from .published import table1_cell

_DEAD = " A dead run finished without learning. It stays in the mean, and is listed below."
_BATCH_DEPENDENT = (
    " A batch-dependent run was tested as in PILOT, on batches sorted by class whose images affect "
    "each other's answers. Its accuracy on single images is per_image_top1 in report-runs.csv."
)


def _measured(group: Group | None, figure: str) -> Text:
    if group is None or (spread := group.spread(group.shown(figure))) is None:
        return group.gaps if group else "not in the sweep"
    means = [round(s.mean, 2) for g in group.place.peers if (s := g.spread(g.shown(figure)))]
    rank = sorted(set(means), reverse=True).index(round(spread.mean, 2)) + 1
    remarks = "; ".join(filter(None, [group.gaps, *group.marks]))
    # The second of two is only the worse one.
    return Marked(f"{spread} [{remarks}]" if remarks else str(spread), rank * (rank < len(means)))


def paper_table(groups: list[Group]) -> Table:
    """Every row on every benchmark."""
    columns = list(dict.fromkeys(group.place.column for group in groups))
    lines = []
    contrast = next((g.place.contrast for g in groups if g.place.minus), None)
    rows: list[list[Text]] = []
    unlike_memories = any(len({peer.memory for peer in g.place.peers}) > 1 for g in groups)
    for line in partition(groups, lambda g: (g.place.block, g.place.name)).values():
        by_column = {group.place.column: group for group in line}
        cells = [_measured(by_column.get(c), figure) for c in columns for figure in FIGURES]
        cells += [", ".join(dict.fromkeys(group.memory for group in line))] * unlike_memories
        rows.append([*cells, _contrast(line)] if contrast else cells)
        lines.append(line[0])
    header = [figure_title(groups[0], figure) for _ in columns for figure in FIGURES]
    spans = [column for column in columns for _ in FIGURES] if len(columns) > 1 else []
    images = "held-out training images" if groups[0].tuning else "the test images"
    note = (
        f"Top-1 accuracy of the head on {images}, in percent: mean ± sample deviation over "
        "n seeds. AAA is the mean over tasks and Acc the last. "
        "Among the rows that are compared, the best mean is bold and the second best underlined "
        "or italic; the table of differences says whether such a gap is resolved."
    )
    note += _also_differing(groups) + _DEAD * any(group.dead for group in groups)
    note += _BATCH_DEPENDENT * any(group.batch_dependent for group in groups)
    if unlike_memories:
        header, spans = [*header, "Memory"], spans and [*spans, ""]
        note += " The rows that are compared keep unlike numbers of images, which Memory gives."
    if contrast:
        lead = next(group.place for group in groups if group.place.minus)
        assert lead.minus
        header, spans = [*header, contrast.title], spans and [*spans, ""]
        note += (
            f" {contrast.title} is the mean of {lead.name} minus {lead.minus.place.name} over a "
            f"row's cells, in points. {contrast.note}"
        )
    title = "Validation accuracy" if groups[0].tuning else "Accuracy"
    title += f" on {columns[0]}" if len(columns) == 1 else ""
    return named_table(title, lines, header, rows, note.strip(), spans)


def _also_differing(groups: list[Group]) -> str:
    keys = dict.fromkeys(
        key for group in groups for key in group.unlike(group.place.peers[0], group.place.compared)
    )
    return f" Rows that are compared also differ in: {', '.join(keys)}." if keys else ""


def _contrast(line: list[Group]) -> str:
    pairs = [(group, group.place.minus) for group in line if group.place.minus]
    found = (g.difference(other, g.shown(figure)) for g, other in pairs for figure in FIGURES)
    gaps = [gap.mean for gap in found if gap]
    dead = sum(group.dead + other.dead for group, other in pairs)
    return f"{fmean(gaps):+.2f} ({len(gaps)} cells){f' [{dead} dead]' * bool(dead)}" if gaps else ""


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
            row[title] = _measured(group, figure)
            row[f"Published {title}"] = (
                f"{published[figure]:.2f} ± {published[f'{figure}_std']:.2f}" if published else ""
            )
        rows.append(row | mean_cells(group, "nme_acc", "forgetting"))
    note = "Nearest-mean accuracy and forgetting are means over the seeds."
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
        for (machine, tag), key in product(
            zip(used, tags, strict=False), ("seconds", "processor_seconds")
        ):
            rows[-1][f"{COLUMNS[key].title} (s){tag}"] = mean_cell(group, on(machine, key), ",.1f")
    where = "; ".join(f"{n}: {name}" for n, name in enumerate(used, 1))
    mixed = f"The runs were on different hardware, whose times do not compare ({where})."
    origin = mixed if used[1:] else f"Times are from {''.join(used)}."
    note = (
        "Means per run. Passes are counted, with a Hessian product as two gradients. "
        f"{origin} Training is time on the "
        "clock, which other jobs lengthen more than the processor's own. A shared phase counts in "
        "every run that uses it."
    )
    return without_empty_columns(f"{column}: cost", rows, note, groups)


def flatness_table(groups: list[Group]) -> Table:
    measured = [g for g in groups if g.finished and len(g.by_seed("flatness")) == len(g.finished)]
    several, rows = len({group.place.column for group in measured}) > 1, []
    for group in measured:
        row: dict[str, Text] = {"Benchmark": group.place.column * several}
        row[figure_title(group, "acc")] = str(group.spread(group.shown("acc")))
        row |= {} if group.tuning else mean_cells(group, "forgetting")
        for title in FLATNESS:
            if spread := group.spread(title):
                deviation = f" ± {spread.deviation:.2g}" if spread.deviation else ""
                row[title] = f"{spread.mean:.4g}{deviation}"
        choices = "data", "split", "samples", "loss", "batchnorm"
        rows.append(row | {"Measured on": assignments(group.config["track_flatness"], choices)})
    note = "After the last task: mean ± sample deviation."
    return without_empty_columns("Flatness", rows, note, measured)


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
        "Every key that differs from its default. Only runs that agree in all of them are averaged."
    )
    return Table("Settings", ["Folder", "Seeds", "Keys"], list(rows.values()), note, names=0)
