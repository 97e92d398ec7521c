"""Ridge regression from running sums, so that no row has to be kept."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn import functional as F

from ...utils.errors import FladError, InputError

#: HᵀH under "gram" and HᵀY under "cross", as plain data that a checkpoint holds. HᵀH is symmetric,
#: so it is kept as strips of rows that end at the diagonal: half of the work and of the storage.
Sums = dict[str, Any]
_STRIP, _BATCH = 512, 5120
CANDIDATES = [10.0**power for power in range(-8, 9)]


@dataclass(frozen=True)
class Rows:
    """Rows of H and Y, which are too many to hold at once. `take` makes any stretch of them."""

    take: Callable[[slice], tuple[Tensor, Tensor]]
    count: int

    def batches(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        stop = self.count if stop is None else stop
        return (self.take(slice(i, min(i + _BATCH, stop))) for i in range(start, stop, _BATCH))


def require_room(key: str, width: int) -> None:
    """Refuse a width whose sums, with their solution and their checkpoint, cannot fit in memory."""
    needed = 16 * width**2
    room = psutil.virtual_memory().total
    if needed > room:
        raise InputError(
            f"{key}: a regression on {width:,} features needs about {needed / 1e9:,.0f} GB, and "
            f"this machine has {room / 1e9:.0f}. The most that fits is {int((room / 16) ** 0.5):,}."
        )


def trace(sums: Sums) -> float:
    return sum(float(strip.diagonal(strip.shape[1] - len(strip)).sum()) for strip in sums["gram"])


def best_ridge(rows: Rows) -> float:
    """Return the candidate λ whose fit to the first 80% of the rows errs least on the others.

    One eigendecomposition, of the smaller of HHᵀ and HᵀH, serves all candidates.
    """
    count, basis = rows.count * 4 // 5, None
    if count < rows.take(slice(1))[0].shape[1]:
        basis, wanted = rows.take(slice(count))
        gram = basis @ basis.T
    else:
        sums: Sums = {}
        for batch in rows.batches(stop=count):
            add_rows(sums, *batch)
        gram, wanted = _lower_triangle(sums), sums["cross"]
    values, vectors = torch.linalg.eigh(gram)
    right, values = vectors.T @ wanted, values.clamp_min(0)
    errors = values.new_zeros(len(CANDIDATES))
    for held, targets in rows.batches(count):
        left = (held if basis is None else held @ basis.T) @ vectors
        gaps = (left / (values + ridge) @ right - targets for ridge in CANDIDATES)
        errors += torch.stack([gap.square().sum() for gap in gaps])
    return CANDIDATES[int(errors.argmin())]


def add_rows(sums: Sums, inputs: Tensor, targets: Tensor) -> None:
    """Add rows of H and Y. `sums` starts empty, and Y may gain columns from call to call."""
    width = inputs.shape[1]
    spans = [(start, min(start + _STRIP, width)) for start in range(0, width, _STRIP)]
    if not sums:
        sums["gram"] = [inputs.new_zeros(end - start, end) for start, end in spans]
        sums["cross"] = inputs.new_zeros(width, 0)
    for strip, (start, end) in zip(sums["gram"], spans, strict=True):
        strip.addmm_(inputs[:, start:end].T, inputs[:, :end])
    added = targets.shape[1] - sums["cross"].shape[1]
    sums["cross"] = F.pad(sums["cross"], (0, added)).addmm(inputs.T, targets.to(inputs))


def _lower_triangle(sums: Sums) -> Tensor:
    gram = sums["cross"].new_zeros(len(sums["cross"]), len(sums["cross"]))
    for strip in sums["gram"]:
        rows, end = strip.shape
        gram[end - rows : end, :end] = strip
    return gram


def ridge_weights(sums: Sums, gamma: float) -> Tensor:
    """Return W = (HᵀH + γI)⁻¹·HᵀY."""
    cross, gram = sums["cross"], _lower_triangle(sums)
    gram.diagonal().add_(gamma)
    # Transposed, the matrix lies as LAPACK wants it, and HᵀH + γI = UᵀU is found without a copy.
    upper, failed = gram.mT, gram.new_zeros((), dtype=torch.int32)
    torch.linalg.cholesky_ex(upper, upper=True, out=(upper, failed))
    if failed:
        raise FladError(
            f"The ridge regression has no solution: its features are not finite, or γ = {gamma} is "
            "too small for their size."
        )
    halfway = torch.linalg.solve_triangular(upper.mT, cross, upper=False)
    return torch.linalg.solve_triangular(upper, halfway, upper=True)
