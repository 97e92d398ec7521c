"""Accuracy on parts of the classes: base and novel ones, or by their numbers of images."""

from collections.abc import Sequence
from statistics import fmean, harmonic_mean
from typing import Any

from .metrics import Matrix

#: Accuracies are stored with two decimals.
_ROUNDING = 0.011


def base_and_novel(matrix: Matrix, top1: Sequence[float], sizes: Sequence[int]) -> dict[str, Any]:
    """Return the accuracy after each task on the first task's classes, and on all later ones.

    Their harmonic mean is 2·base·novel/(base + novel) (Zhou et al., CVPR 2022). `sizes` are in
    proportion to the tasks' test images.
    """
    base = [row[0] for row in matrix]
    novel = [_novel(row, overall, sizes) for row, overall in zip(matrix, top1, strict=True)]
    if None in novel[2:]:  # Then the sizes fit the other rows by chance.
        novel[2:] = [None] * len(novel[2:])
    harmonic = [
        None if old is None or new is None else round(float(harmonic_mean([old, new])), 2)
        for old, new in zip(base, novel, strict=True)
    ]
    return {"base_top1": base, "novel_top1": novel, "harmonic_top1": harmonic}


def _novel(row: Sequence[Any], overall: float, sizes: Sequence[int]) -> float | None:
    """Pool the later tasks. If the sizes do not give the overall accuracy, they are not theirs."""
    if len(row) <= 2:
        return row[1] if len(row) == 2 else None
    weights = sizes[: len(row)]
    if None in row or 0 in weights or abs(fmean(row, weights) - overall) > _ROUNDING:
        return None
    return round(fmean(row[1:], weights[1:]), 2)


def by_shots(class_accuracy: Matrix, images: Sequence[int]) -> dict[str, Any]:
    """Return the mean accuracy of the classes with over 100, 20 to 100, and under 20 `images`.

    These are the many-shot, medium-shot and few-shot classes of Liu et al. (CVPR 2019). If all
    classes are of one kind, there is nothing to return.
    """
    kinds = ["many" if count > 100 else "medium" if count >= 20 else "few" for count in images]
    if len(set(kinds)) == 1:
        return {}

    def mean(row: Sequence[Any] | None, wanted: str) -> float | None:
        pairs = zip(row or (), kinds, strict=False)
        own = [accuracy for accuracy, kind in pairs if kind == wanted and accuracy is not None]
        return round(fmean(own), 2) if own else None

    return {
        f"{kind}_shot_top1": [mean(row, kind) for row in class_accuracy]
        for kind in ("many", "medium", "few")
    }
