"""Accuracy and its summaries. All values are percentages."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

#: A task without test images has None.
Matrix = Sequence[Sequence[Any]]
SpreadKind = Literal["deviation", "error", "interval"]
SPREAD_WORDS = {
    "deviation": "sample deviation",
    "error": "standard error",
    "interval": "half of Student's 95% interval",
}
#: From this many points on, the choice between the head and the nearest mean is worth a remark.
_NOTABLE_GAP = 10


def hits(scores: Tensor, labels: Tensor, k: int = 1) -> Tensor:
    """Return whether each label is among its row's top min(k, classes) scores."""
    if k == 1:
        return scores.argmax(1) == labels
    return (scores.topk(min(k, scores.shape[1])).indices == labels[:, None]).any(1)


def percent(correct: Tensor) -> float:
    return round(100 * int(correct.sum()) / len(correct), 2)


def percent_of_any(correct: Tensor) -> float | None:
    return percent(correct) if len(correct) else None


def class_accuracy(correct: Tensor, labels: Tensor, classes: int) -> list[float | None]:
    """Return each class's accuracy, or None for a class without images."""
    right, total = (part.bincount(minlength=classes).tolist() for part in (labels[correct], labels))
    return [round(100 * r / n, 2) if n else None for r, n in zip(right, total, strict=True)]


def balanced_accuracy(correct: Tensor, labels: Tensor) -> float:
    """Return the mean accuracy of the classes that have images, whatever their sizes."""
    total = labels.bincount()
    right = labels[correct].bincount(minlength=len(total))
    # Exact, so that classes of equal size give the plain accuracy to the last digit.
    shares = [Fraction(r, n) for r, n in zip(right.tolist(), total.tolist(), strict=True) if n]
    return round(float(100 * statistics.mean(shares)), 2)


def within_task(scores: Tensor, labels: Tensor, classes: Sequence[int]) -> Tensor:
    """Return whether each label has the top score among the classes of its own task."""
    own = labels.new_tensor(classes)
    return own[scores[:, own].argmax(1)] == labels


def curve_summaries(figures: Mapping[str, Any]) -> dict[str, float | None]:
    """Return AAA, the mean over the tasks, and Acc, the last, of each *top1 (Chen et al., 2026)."""
    summaries: dict[str, float | None] = {}
    for key, curve in figures.items():
        if key.endswith("top1") and key not in ("old_top1", "new_top1"):
            prefix = key.removesuffix("top1")
            summaries[f"{prefix}aaa"] = None if None in curve else round(statistics.fmean(curve), 4)
            summaries[f"{prefix}acc"] = curve[-1]
    return summaries


def mean_of_tasks(accuracies: Sequence[float | None]) -> float:
    """Return the mean over the tasks that have test images, whatever their sizes."""
    return round(statistics.fmean(each for each in accuracies if each is not None), 2)


def forward_transfer(before: Sequence[float], untrained: Sequence[float]) -> float | None:
    """Mean over all tasks but the first of a[j − 1][j] − b[j] (Lopez-Paz and Ranzato, 2017)."""
    gains = [ahead - chance for ahead, chance in zip(before, untrained, strict=True)]
    return round(statistics.fmean(gains), 4) if gains else None


def classifier_note(results: Mapping[str, Any]) -> str:
    """Return advice if a run's two classifiers end far apart, or else an empty line."""
    for key, kind in (("acc", ""), ("balanced_acc", " in class-balanced accuracy")):
        head, nearest = results.get(key), results.get(f"nme_{key}")
        if head is not None and nearest is not None and abs(head - nearest) >= _NOTABLE_GAP:
            advice = "unless you pass --classifier nearest-mean" if nearest > head else "by default"
            return (
                f"The head scores {head:.1f}% and the nearest mean {nearest:.1f}%{kind}. "
                f"predict, evaluate and export use the head {advice}."
            )
    return ""


def forgetting(matrix: Matrix) -> float | None:
    """Mean over all tasks but the last of max_t a[t][j] − a[T][j] (Chaudhry et al., ECCV 2018).

    As in PyCIL the maximum includes the last row, so no term is negative.
    """
    drops = [max(row[j] for row in matrix[j:]) - matrix[-1][j] for j in _earlier_tasks(matrix)]
    return statistics.fmean(drops) if drops else None


def backward_transfer(matrix: Matrix) -> float | None:
    """Mean over all tasks but the last of a[T][j] − a[j][j] (Lopez-Paz and Ranzato, 2017)."""
    changes = [matrix[-1][j] - matrix[j][j] for j in _earlier_tasks(matrix)]
    return statistics.fmean(changes) if changes else None


def _earlier_tasks(matrix: Matrix) -> list[int]:
    return [j for j in range(len(matrix) - 1) if all(row[j] is not None for row in matrix[j:])]


@cache
def student_factor(count: int) -> float:
    """Return the standard errors that a 95% interval of the mean of `count` values reaches."""
    from scipy.special import stdtrit  # scipy.stats takes far longer to load.

    return float(stdtrit(count - 1, 0.975))


class Spread(NamedTuple):
    """The mean of n values and their sample deviation, which one value does not have."""

    mean: float
    deviation: float | None
    n: int

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread:
        deviation = statistics.stdev(values) if len(values) > 1 else None
        return cls(statistics.fmean(values), deviation, len(values))

    @property
    def standard_error(self) -> float | None:
        return None if self.deviation is None else self.deviation / self.n**0.5

    def interval(self) -> tuple[float, float] | None:
        """Return Student's 95% confidence interval of the mean."""
        if self.standard_error is None:
            return None
        half = student_factor(self.n) * self.standard_error
        return self.mean - half, self.mean + half

    def width(self, kind: SpreadKind) -> float | None:
        """Return what follows the ±, and how far a band or a bar reaches."""
        if kind == "interval":
            return None if (ends := self.interval()) is None else ends[1] - self.mean
        return self.deviation if kind == "deviation" else self.standard_error

    def text(self, kind: SpreadKind = "deviation", style: str = ".2f") -> str:
        spread = "" if (width := self.width(kind)) is None else f" ± {width:{style}}"
        return f"{self.mean:{style}}{spread} (n={self.n})"

    def __str__(self) -> str:
        return self.text()
