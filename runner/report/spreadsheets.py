"""The rows of a report's two CSV files."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...analysis.health import describe_dead
from ...analysis.metrics import Spread
from . import statistics
from .columns import FIGURES, FLATNESS, SIZES, hardware, number, phase_total
from .groups import Group, machines
from .published import table1_cell
from .statistics import partition

_WORK = ("seconds", "backward_passes", "hessian_products")
_MORE = ("task_aware_acc", "anytime_auc", "backward_transfer", "forward_transfer", *SIZES)
_FROM_TEST_IMAGES = re.compile(
    r"^(?!val_|.*_difference|.*_seeds_needed).*"
    r"(aaa|acc|top[15]|forgetting|transfer|anytime|stability|domains)"
)
_NO_METRICS = ("format_version", "seed", "train_seed", "class_order", "class_names", "classes_seen")


def _names(group: Group) -> dict[str, Any]:
    return {key: getattr(group, key) for key in ("benchmark", "learner", "optimizer", "variant")}


def _mean(spread: Spread | None) -> float | None:
    return spread.mean if spread else None


def _gap(name: str, gap: Spread | None) -> dict[str, float | None]:
    low, high = (gap and gap.interval()) or (None, None)
    return {name: _mean(gap), f"{name}_low": low, f"{name}_high": high}


def _spreads(group: Group, *figures: str) -> dict[str, float | None]:
    row: dict[str, float | None] = {}
    for figure in figures:
        spread = group.spread(figure)
        row |= {figure: _mean(spread), f"{figure}_std": spread.deviation if spread else None}
    return row


def numbers(groups: list[Group]) -> list[dict[str, Any]]:
    """One row of plain numbers per group, for report.csv. New columns go after `folder`."""
    rows, chosen = [], [key for group in groups for key in group.place.options.columns]
    for group in groups:
        row = _names(group) | {"n": len(group.finished), "gaps": group.gaps, "stale": group.stale}
        row |= _spreads(group, "aaa", "acc", "nme_acc", "forgetting")
        published, base = table1_cell(group), group.baseline
        for figure in FIGURES:
            row |= _gap(f"{figure}_gain", group.difference(base, figure) if base else None)
            row[f"published_{figure}"] = published and getattr(published, figure)
        row |= {key: _mean(group.spread(key)) for key in _WORK}
        row |= {"folder": group.runs[0].path.parent.name, "dead": group.dead}
        row["gain_dead"] = group.dead + base.dead if base else None
        row["gain_also_differs_in"] = "; ".join(group.unlike(base).values()) if base else ""
        row |= _spreads(group, "val_aaa", "val_acc") | _from_baseline(group)
        row |= {key: _mean(group.spread(key)) for key in ("passes", "processor_seconds")}
        row["hardware"] = " and ".join(machines([group]))
        for key in dict.fromkeys([*_MORE, *chosen]):
            spread = group.spread(partial(number, key))
            row = row | {key: _mean(spread), f"{key}_std": spread and spread.deviation} | row
        rows.append({key: value if _is_shown(group, key) else None for key, value in row.items()})
    return rows


def _is_shown(group: Group, key: str) -> bool:
    """A tuning sweep shows nothing that was measured on test images."""
    return not (group.tuning and _FROM_TEST_IMAGES.search(key))


def _from_baseline(group: Group) -> dict[str, Any]:
    place, other = group.place, group.place.baseline
    row: dict[str, Any] = {"block": place.block, "row": place.name}
    row |= {"baseline": other and other.place.name, "baseline_dead": other and other.dead}
    row["also_differs_in"] = other and "; ".join(group.unlike(other, place.compared).values())
    row["difference_on"] = other and ("validation" if group.tuning else "test")
    for figure in FIGURES:
        gap = group.difference(other, group.shown(figure)) if other else None
        row |= _gap(f"{figure}_difference", gap)
        unresolved = gap and not statistics.is_resolved(gap)
        row[f"{figure}_seeds_needed"] = statistics.seeds_needed(gap) if gap and unresolved else None
    return row


def long_form(groups: list[Group]) -> list[dict[str, Any]]:
    """One row for each run, task and metric. A run without results has one row, with its state."""
    rows = []
    for group, run in ((each, run) for each in groups for run in each.runs):
        results, start = run.results, _names(group)
        start |= {"block": group.place.block, "row": group.place.name}
        start |= {"seed": run.seeds[0], "train_seed": run.seeds[1], "state": run.state}
        start["dead"] = bool(results and describe_dead(results))
        end: dict[str, Any] = {
            "hardware": results and hardware(results),
            "folder": run.path.parent.name,
        }
        end |= {"class_order": "".join(run.repeat[2:])}
        for task, metric, value in _metrics(results) if results else [(None, "", None)]:
            if not _is_shown(group, metric):
                continue
            classes = results["classes_seen"][task] if results and task is not None else None
            measured = {"task": task, "classes": classes, "metric": metric, "value": value}
            rows.append(start | measured | end)
    return rows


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
        work = "steps", *_WORK[1:], "seconds", "processor_seconds"
        found += [(task, key, phase_total(key)({"phases": phases})) for key in work]
    for task, sizes in enumerate(results.get("sizes", [])):
        found += [(task, key, size) for key, size in (sizes or {}).items()]
    for entry in results.get("stability", []):
        found += [(entry["task"], f"stability_{k}", v) for k, v in entry.items() if k != "task"]
    for entry in (entry for entry in results.get("flatness", []) if entry["epoch"] is None):
        found += [(entry["task"], title, read(entry)) for title, read in FLATNESS.items()]
    for task, key, value in found:
        entries = enumerate(value) if isinstance(value, list) else [(None, value)]
        for index, entry in entries:
            if type(entry) in (int, float):
                yield task, key if index is None else f"{key}[{index}]", entry
