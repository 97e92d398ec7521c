"""The tables of a report."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...utils.metrics import Spread
from .formats import Marked, Table, Text
from .groups import Group, partition
from .labels import assignments, flatten
from .published import Row, table1_cell, thesis_row
from .runs import Run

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


def _published(row: Row | None, column: str, spread: str = "std") -> str:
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


def _mean(group: Group, figure: Any, style: str) -> str:
    spread = group.spread(figure)
    return format(spread.mean, style) if spread else ""


def _without_empty_columns(title: str, rows: list[dict[str, Text]], note: str) -> Table:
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
                    f"Published {title}": _published(table1_cell(group), figure),
                }
            costs.append(
                row
                | {
                    "Nearest-mean Acc": _mean(group, "nme_acc", ".2f"),
                    "Forgetting": _mean(group, "forgetting", ".2f"),
                    "Training (s)": _mean(group, phase_total("seconds"), ",.0f"),
                    "Gradients": _mean(group, phase_total("backward_passes"), ",.0f"),
                    "Hessian products": _mean(group, phase_total("hessian_products"), ",.0f"),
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
        tables.append(_without_empty_columns(f"{benchmark}: accuracy and cost", costs, note))
        note = (
            "In points, paired by seed, with Student's 95% interval. A difference whose interval "
            "holds zero is not resolved. The intervals are not corrected for the number of "
            "comparisons."
        )
        tables.append(_without_empty_columns(f"{benchmark}: differences", gaps, note))
    return tables


def _with_error(spread: Spread | None, digits: int = 2) -> str:
    if spread is None:
        return ""
    error = spread.standard_error
    return f"{spread.mean:.{digits}f}" + ("" if error is None else f" ± {error:.{digits}f}")


def stability_tables(groups: list[Group]) -> list[Table]:
    tables = []
    watched = [group for group in groups if any("stability" in r for r in group.finished.values())]
    for benchmark, members in partition(watched, lambda group: group.benchmark).items():
        finals: list[dict[str, Text]] = []
        dips: list[dict[str, Text]] = []
        for group in members:
            row, tasks = thesis_row(group), group.runs[0].tasks
            names: dict[str, Text] = {
                "Learner": group.learner,
                "Optimizer": group.method,
                "n": str(len(group.finished)),
            }
            final, last_rows = (
                dict(names),
                [r["accuracy_matrix"][-1] for r in group.finished.values()],
            )
            for task in range(tasks):
                final[f"Task {task}"] = _with_error(Spread.of([row[task] for row in last_rows]))
                final[f"Published, task {task}"] = _published(row, f"acc{task}", "error")
            finals.append(
                final
                | {
                    "min-ACC": _with_error(group.spread("min_acc")),
                    "WC-ACC": _with_error(group.spread("wc_acc")),
                }
            )
            dips += [names | _switch_cells(group, switch, row) for switch in range(1, tasks)]
        note = "Mean ± standard error. Published figures are from Sycheva (2025)."
        tables.append(_without_empty_columns(f"{benchmark}: final accuracy by task", finals, note))
        note += (
            " MD is the first task's largest drop, in points; beside a published figure it is "
            "taken over all later tasks, as the thesis's code does. RS counts steps from the "
            "switch to recovery, and averages only the runs that recovered."
        )
        tables.append(_without_empty_columns(f"{benchmark}: stability gap", dips, note))
    return tables


def _switch_cells(group: Group, switch: int, row: Row | None) -> dict[str, Text]:
    def spread(key: str) -> Spread | None:
        return group.spread(lambda results: results["stability"][switch - 1][key])

    recovery = spread("recovery_steps")
    lost = len(group.finished) - (recovery.n if recovery else 0)
    return {
        "Switch": str(switch),
        "MD": _with_error(spread("max_drop_until_end" if row else "max_drop")),
        "Published MD": _published(row, f"md{switch}", "error"),
        "RS": "; ".join(
            filter(None, [_with_error(recovery, 0), f"{lost} not recovered" if lost else ""])
        ),
        "Published RS": _published(row, f"rs{switch}", "error"),
        "RS from the minimum": _with_error(spread("recovery_from_minimum"), 0),
        "Area": _with_error(spread("area"), 0),
    }


FLATNESS: dict[str, Callable[[dict[str, Any]], float | None]] = {
    "Top eigenvalue": lambda found: found.get("eigenvalues", [None])[0],
    "Trace": lambda found: found.get("trace", {}).get("value"),
    "Tr(HΣ)": lambda found: found.get("noise", {}).get("value"),
    "Sharpness, zeroth order": lambda found: found.get("sharpness", {}).get("zeroth_order"),
    "Sharpness, first order": lambda found: found.get("sharpness", {}).get("first_order"),
}


def flatness_table(groups: list[Group]) -> Table:
    rows: list[dict[str, Text]] = []
    for group in groups:
        if group.finished and all(results.get("flatness") for results in group.finished.values()):
            row: dict[str, Text] = {
                "Benchmark": group.benchmark,
                "Learner": group.learner,
                "Optimizer": group.method,
            }
            row |= {
                "Acc": str(group.spread("acc")),
                "Forgetting": _mean(group, "forgetting", ".2f"),
            }
            for title, read in FLATNESS.items():
                if spread := group.spread(lambda results: read(results["flatness"][-1])):  # noqa: B023
                    row[title] = f"{spread.mean:.4g}" + (
                        f" ± {spread.deviation:.2g}" if spread.deviation else ""
                    )
            choices = assignments(
                group.config["track_flatness"], ("data", "split", "samples", "loss", "batchnorm")
            )
            rows.append(row | {"Measured on": choices})
    return _without_empty_columns("Flatness", rows, "After the last task: mean ± sample deviation.")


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
