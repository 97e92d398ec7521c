"""The tables of accuracy, cost and settings."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..config.labels import assignments, flatten
from ..sweep.runs import Run
from .formats import Marked, Table, Text
from .groups import Group, partition
from .published import Row, table1_cell

_FIGURES = {"aaa": "AAA", "acc": "Acc"}


def _measured(group: Group | None, figure: str) -> Text:
    if group is None or (spread := group.spread(figure)) is None:
        return group.gaps if group else "not in the sweep"
    means = sorted(
        {round(s.mean, 2) for g in group.rivals if (s := g.spread(figure))}, reverse=True
    )
    rank = (
        means.index(round(spread.mean, 2)) + 1
        if sum(bool(g.finished) for g in group.rivals) > 1
        else 0
    )
    remarks = "; ".join(filter(None, [group.gaps, "STALE" if group.stale else ""]))
    return Marked(f"{spread} [{remarks}]" if remarks else str(spread), rank)


def published_cell(row: Row | None, column: str, spread: str = "std") -> str:
    return f"{row[column]} ± {row[f'{column}_{spread}']}" if row and row[column] else ""


def paper_table(groups: list[Group]) -> Table:
    benchmarks, rows = list(dict.fromkeys(group.benchmark for group in groups)), []
    for (learner, method), line in partition(groups, lambda g: (g.learner, g.method)).items():
        by_benchmark = {group.benchmark: group for group in line}
        cells = [
            _measured(by_benchmark.get(name), figure) for name in benchmarks for figure in _FIGURES
        ]
        rows.append([learner, method, *cells, _average_return(line)])
    header = [f"{name}: {title}" for name in benchmarks for title in _FIGURES.values()]
    note = (
        "Top-1 accuracy of the head in percent: mean ± sample deviation over n seeds. AAA is the "
        "mean over tasks and Acc the last. A learner's best mean is bold and its second best "
        "underlined or italic; the tables below say whether such a gap is resolved. Average "
        "return is the mean of FLAD minus C-Flat over a row's cells, in points. The FLAD paper's "
        "column of that name cannot be recomputed from its published cells."
    )
    return Table("Accuracy", ["Learner", "Optimizer", *header, "Average return"], rows, note)


def _average_return(line: list[Group]) -> str:
    pairs = [
        (group, other)
        for group in line
        if group.rule == "flad" and (other := group.partner("cflat"))
    ]
    gaps = [
        d.mean
        for group, other in pairs
        for figure in _FIGURES
        if (d := group.difference(other, figure))
    ]
    return f"{statistics.fmean(gaps):+.2f} ({len(gaps)} cells)" if gaps else ""


def _paired(group: Group, other: Group | None, figure: str) -> str:
    if other is None or (gap := group.difference(other, figure)) is None:
        return ""
    if (interval := gap.interval()) is None:
        return f"{gap.mean:+.2f}, not resolved (one seed)"
    verdict = ", not resolved" if interval[0] <= 0 <= interval[1] else ""
    return f"{gap.mean:+.2f} [{interval[0]:+.2f}, {interval[1]:+.2f}]{verdict}"


def phase_total(key: str) -> Callable[[dict[str, Any]], float]:
    return lambda results: sum(phase[key] for phase in results["phases"])


def mean_cell(group: Group, figure: Any, style: str) -> str:
    spread = group.spread(figure)
    return format(spread.mean, style) if spread else ""


def without_empty_columns(title: str, rows: list[dict[str, Text]], note: str) -> Table:
    header = [
        key
        for key in dict.fromkeys(k for row in rows for k in row)
        if any(row.get(key) for row in rows)
    ]
    return Table(title, header, [[row.get(key, "") for key in header] for row in rows], note)


def benchmark_tables(groups: list[Group]) -> list[Table]:
    tables = []
    for benchmark, members in partition(groups, lambda group: group.benchmark).items():
        costs: list[dict[str, Text]] = []
        gaps: list[dict[str, Text]] = []
        for group in members:
            names: dict[str, Text] = {"Learner": group.learner, "Optimizer": group.method}
            row = dict(names)
            for figure, title in _FIGURES.items():
                row |= {
                    title: _measured(group, figure),
                    f"Published {title}": published_cell(table1_cell(group), figure),
                }
            costs.append(
                row
                | {
                    "Nearest-mean Acc": mean_cell(group, "nme_acc", ".2f"),
                    "Forgetting": mean_cell(group, "forgetting", ".2f"),
                    "Training (s)": mean_cell(group, phase_total("seconds"), ",.0f"),
                    "Gradients": mean_cell(group, phase_total("backward_passes"), ",.0f"),
                    "Hessian products": mean_cell(group, phase_total("hessian_products"), ",.0f"),
                }
            )
            for other in (group.baseline, group.partner("cflat") if group.rule == "flad" else None):
                if other and group.difference(other, "aaa"):
                    differences = {
                        title: _paired(group, other, figure) for figure, title in _FIGURES.items()
                    }
                    gaps.append(names | {"Minus": other.method} | differences)
        hardware = sorted(
            {r["hardware"]["name"] for group in members for r in group.finished.values()}
        )
        note = (
            f"Means per run, on {' and '.join(hardware) or 'no hardware yet'}. A shared phase "
            "counts in every run that uses it, and runs that shared a processor slowed each "
            "other. Published figures (Chen et al., AAAI 2026) stand only where benchmark and "
            "schedule are the paper's; it states no memory budget."
        )
        tables.append(without_empty_columns(f"{benchmark}: accuracy and cost", costs, note))
        note = (
            "In points, paired by seed, with Student's 95% interval. A difference whose interval "
            "holds zero is not resolved. The intervals are not corrected for the number of "
            "comparisons."
        )
        tables.append(without_empty_columns(f"{benchmark}: differences", gaps, note))
    return tables


def problem_table(runs: list[Run], folder: Path) -> Table:
    troubled = [run for run in runs if run.state not in ("finished", "missing")]
    rows: list[list[Text]] = [
        [str(run.path.relative_to(folder)), run.state, run.detail] for run in troubled
    ]
    return Table("Failed, unfinished and stale runs", ["Run", "State", "Reason"], rows)


def settings_table(groups: list[Group]) -> Table:
    rows: list[list[Text]] = [
        [
            group.runs[0].path.parent.name,
            ", ".join(str(run.seeds[0]) for run in group.runs if run.results),
            assignments(flat, flat),
        ]
        for group in groups
        if group.finished and (flat := flatten(group.identity))
    ]
    note = (
        "Every key that differs from its default. Only runs that agree in all of them are averaged."
    )
    return Table("Settings", ["Folder", "Seeds", "Keys"], rows, note)


def numbers(groups: list[Group]) -> list[dict[str, Any]]:
    """One row of plain numbers per group, for report.csv."""
    rows = []
    for group in groups:
        row: dict[str, Any] = {
            "benchmark": group.benchmark,
            "learner": group.learner,
            "optimizer": group.optimizer,
            "variant": group.variant,
        }
        row |= {"n": len(group.finished), "gaps": group.gaps, "stale": group.stale}
        published, baseline = table1_cell(group), group.baseline
        for figure in ("aaa", "acc", "nme_acc", "forgetting"):
            spread = group.spread(figure)
            row |= {figure: spread and spread.mean, f"{figure}_std": spread and spread.deviation}
        for figure in _FIGURES:
            gap = baseline and group.difference(baseline, figure)
            low, high = (gap and gap.interval()) or (None, None)
            row |= {
                f"{figure}_gain": gap and gap.mean,
                f"{figure}_gain_low": low,
                f"{figure}_gain_high": high,
            }
            row[f"published_{figure}"] = published and float(published[figure])
        for key in ("seconds", "backward_passes", "hessian_products"):
            spread = group.spread(phase_total(key))
            row[key] = spread and spread.mean
        rows.append(row | {"folder": group.runs[0].path.parent.name})
    return rows
