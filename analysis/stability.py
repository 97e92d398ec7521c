"""Stability-gap metrics (De Lange et al., ICLR 2023; Sycheva, 2025)."""

import csv
import statistics
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple


class Point(NamedTuple):
    """The accuracy on task `tested` after `step` steps of the run, while `task` was being learned.

    `final` marks the measurement after that task's post-processing.
    """

    step: int
    task: int
    tested: int
    accuracy: float
    final: bool


def switches(points: Sequence[Point]) -> list[dict[str, Any]]:
    """Measure the dip of the first task's accuracy A after each switch.

    With A_pre the final value of the task before: max_drop = A_pre − min A over the task, and
    area = Σ max(0, A_pre − A)·Δstep. Recovery is the first point after the last minimum with
    A ≥ A_pre, or None. `max_drop_until_end` looks over all later tasks, like the thesis's code.
    """
    curve = [point for point in points if point.tested == 0]
    entries = []
    for before in (point for point in curve if point.final):
        remaining = [point for point in curve if point.task > before.task]
        own = [point for point in remaining if point.task == before.task + 1]
        if own:
            area = sum(
                max(0.0, before.accuracy - point.accuracy) * (following.step - point.step)
                for point, following in pairwise(own)
            )
            entries.append(
                {"task": before.task + 1, "step": before.step, "before": before.accuracy}
                | _dip(before, own)
                | {
                    "area": round(area, 4),
                    "max_drop_until_end": _dip(before, remaining)["max_drop"],
                }
            )
    return entries


def _dip(before: Point, window: Sequence[Point]) -> dict[str, Any]:
    lowest = min(reversed(range(len(window))), key=lambda i: window[i].accuracy)
    back = next((p.step for p in window[lowest + 1 :] if p.accuracy >= before.accuracy), None)
    if window[lowest].accuracy >= before.accuracy and back is None:
        back = window[lowest].step  # The last point is the lowest, yet no lower than before.
    return {
        "max_drop": round(before.accuracy - window[lowest].accuracy, 4),
        "recovery_steps": None if back is None else back - before.step,
        "recovery_from_minimum": None if back is None else back - window[lowest].step,
    }


def worst_case(points: Sequence[Point]) -> tuple[float | None, float | None]:
    """Return min-ACC and WC-ACC after the last task k, or None unless every task was tested.

    min-ACC is the mean, over earlier tasks, of each one's lowest accuracy since it was learned.
    WC-ACC = A_k/k + (1 − 1/k)·min-ACC.
    """
    last = points[-1]
    if last.task == 0 or last.tested != last.task:
        return None, None
    min_acc = statistics.fmean(
        min(p.accuracy for p in points if p.tested == task and p.task > task)
        for task in range(last.task)
    )
    k = last.task + 1
    return round(min_acc, 4), round(last.accuracy / k + (1 - 1 / k) * min_acc, 4)


def read_curves(path: Path) -> list[Point]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))[1:]
    return [Point(int(s), int(t), int(on), float(a), final == "1") for s, t, on, a, final in rows]
