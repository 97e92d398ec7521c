"""Ridge regression from running sums, so that no row has to be kept."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...utils.errors import FladError

#: HᵀH under "gram" and HᵀY under "cross", as plain data that a checkpoint holds. HᵀH is symmetric,
#: so it is kept as strips of rows that end at the diagonal: half of the work and of the storage.
Sums = dict[str, Any]
_STRIP = 512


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


def ridge_weights(sums: Sums, gamma: float) -> Tensor:
    """Return W = (HᵀH + γI)⁻¹·HᵀY."""
    cross = sums["cross"]
    gram = cross.new_zeros(len(cross), len(cross))
    for strip in sums["gram"]:
        rows, end = strip.shape
        gram[end - rows : end, :end] = strip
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
