"""Accuracy and its summaries. All values are percentages."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Matrix = Sequence[Sequence[float]]


def hits(scores: Tensor, labels: Tensor, k: int = 1) -> Tensor:
    """Return whether each label is among its row's top min(k, classes) scores."""
    if k == 1:
        return scores.argmax(1) == labels
    return (scores.topk(min(k, scores.shape[1])).indices == labels[:, None]).any(1)


def percent(correct: Tensor) -> float:
    return round(100 * int(correct.sum()) / len(correct), 2)


def forgetting(matrix: Matrix) -> float | None:
    """Mean over all tasks but the last of max_t a[t][j] − a[T][j] (Chaudhry et al., ECCV 2018).

    As in PyCIL the maximum includes the last row, so no term is negative.
    """
    drops = [max(row[j] for row in matrix[j:]) - matrix[-1][j] for j in range(len(matrix) - 1)]
    return statistics.fmean(drops) if drops else None


def backward_transfer(matrix: Matrix) -> float | None:
    """Mean over all tasks but the last of a[T][j] − a[j][j] (Lopez-Paz and Ranzato, 2017)."""
    changes = [matrix[-1][j] - matrix[j][j] for j in range(len(matrix) - 1)]
    return statistics.fmean(changes) if changes else None


class Spread(NamedTuple):
    """The mean of n values and their sample deviation, which one value does not have."""

    mean: float
    deviation: float | None
    n: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        deviation = statistics.stdev(values) if len(values) > 1 else None
        return cls(statistics.fmean(values), deviation, len(values))

    @property
    def standard_error(self) -> float | None:
        return None if self.deviation is None else self.deviation / self.n**0.5

    def interval(self) -> tuple[float, float] | None:
        """Return Student's 95% confidence interval of the mean."""
        from scipy import stats

        if self.standard_error is None:
            return None
        half = float(stats.t.ppf(0.975, self.n - 1)) * self.standard_error
        return self.mean - half, self.mean + half

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:.2f}"
        return f"{self.mean:.2f}{spread} (n={self.n})"
