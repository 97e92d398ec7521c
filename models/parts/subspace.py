"""The input directions that earlier tasks rely on (Saha et al., ICLR 2021)."""

import torch
from torch import Tensor


def leading_directions(rows: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Return the left singular vectors of R − Q·Qᵀ·R as columns, and their squared values.

    Directions that are no more than rounding are left out, since they could lie inside Q.
    """
    vectors, values, _ = torch.linalg.svd(rows - basis @ (basis.T @ rows), full_matrices=False)
    real = values > 1e-10 * torch.linalg.matrix_norm(rows)
    return vectors[:, real], values[real].square()


def extended(basis: Tensor, rows: Tensor, share: float) -> Tensor:
    """Append to Q the fewest directions with which it holds this share of ‖R‖².

    As in the references, an empty Q takes one fewer, though at least one.
    """
    vectors, squares = leading_directions(rows, basis)
    total = rows.square().sum()
    held = (total - squares.sum() + torch.cat([squares.new_zeros(1), squares.cumsum(0)])) / total
    count = int((held < share).sum())
    return torch.cat([basis, vectors[:, : count if basis.shape[1] else max(1, count - 1)]], 1)
