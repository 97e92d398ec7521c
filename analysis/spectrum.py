"""Eigenvalues, trace and spectral density of the Hessian."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor
from tqdm import tqdm

from ..optimizers import norm
from ..utils.errors import InputError
from ..utils.seeding import generator
from .metrics import Spread
from .objective import Objective

_MOST_RESTARTS = 200


def progress(name: str, total: int | None = None) -> "tqdm[Any]":
    return tqdm(desc=name, total=total, leave=False, disable=None)


class Estimate(NamedTuple):
    value: float
    standard_error: float | None

    @classmethod
    def mean_of(cls, samples: list[float]) -> "Estimate":
        spread = Spread.of(samples)
        return cls(spread.mean, spread.standard_error)


class Eigenpairs(NamedTuple):
    """Eigenvalues, unit eigenvectors as rows, and ‖Hv − λv‖, which bounds each value's error."""

    values: list[float]
    vectors: Tensor
    residuals: list[float]


def top_eigenpairs(
    objective: Objective,
    k: int = 5,
    which: Literal["largest", "smallest", "magnitude"] = "largest",
    tolerance: float = 1e-2,
    seed: int = 0,
) -> Eigenpairs:
    """Find k extreme eigenpairs by restarted Lanczos (ARPACK), to residuals of tolerance·|λ|.

    Where values near 0 cannot reach that, the residuals are relative to the size of H.
    """
    space = objective.space
    with objective.measuring(), progress("Eigenvalues") as bar:

        def multiply(vector: np.ndarray) -> np.ndarray:
            bar.update()
            tensor = torch.tensor(vector.ravel(), dtype=space.dtype, device=space.device)
            return objective.hessian_product(tensor).double().cpu().numpy()

        # One product first turns the start away from the null space, and finds H = 0.
        start = multiply(objective.random_vector(generator("eigenvalues", seed)).cpu().numpy())
        if not np.isfinite(start).all():
            raise ValueError("The Hessian product is not finite.")
        if k >= space.size - 1:
            values, columns = np.linalg.eigh(np.stack([multiply(e) for e in np.eye(space.size)]))
        elif not start.any():
            values, columns = np.zeros(k), np.eye(space.size, k)
        else:
            values, columns = _arpack(multiply, start, k, which, tolerance)
        rank = {"largest": -values, "smallest": values, "magnitude": -abs(values)}[which]
        order = np.argsort(rank)[:k]
        values, rows = values[order], columns.T[order]
        residuals = [np.linalg.norm(multiply(v) - x * v) for x, v in zip(values, rows, strict=True)]
    vectors = torch.tensor(rows, dtype=space.dtype, device=space.device)
    return Eigenpairs(values.tolist(), vectors, [float(residual) for residual in residuals])


def _arpack(
    multiply: Callable[[np.ndarray], np.ndarray],
    start: np.ndarray,
    k: int,
    which: str,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

    size, code = len(start), {"largest": "LA", "smallest": "SA", "magnitude": "LM"}[which]

    def solve(shift: float, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        shifted = LinearOperator(
            (size, size), lambda v: multiply(v) + shift * v.ravel(), dtype=float
        )
        # ARPACK tests convergence only when its basis is full, so a small one stops sooner.
        basis = min(size, 2 * k + 4)
        values, columns = eigsh(
            shifted, k, which=code, ncv=basis, tol=tolerance, v0=start, maxiter=_MOST_RESTARTS
        )
        return values - shift, columns

    # Idle BLAS threads would spin on the cores that the Hessian product needs.
    with ThreadpoolController().select(internal_api="openblas").limit(limits=1):
        with suppress(ArpackNoConvergence):
            return solve(0, tolerance)
        # No residual is small beside a value of 0, so measure it against the Hessian's scale.
        with suppress(ArpackNoConvergence):
            if which != "magnitude":
                scale = np.linalg.norm(multiply(start)) / np.linalg.norm(start)
                return solve(float(scale) * (1 if which == "largest" else -1), tolerance)
    raise InputError("tolerance: the eigenvalues did not converge. Raise it, or lower top_k.")


def hessian_trace(objective: Objective, probes: int = 30, seed: int = 0) -> Estimate:
    """Estimate Tr(H) = E[vᵀHv] over random sign vectors v (Hutchinson, 1990)."""
    random, samples = generator("trace", seed), []
    with objective.measuring(), progress("Trace", probes) as bar:
        for _ in range(probes):
            signs = objective.random_vector(random).sign()
            samples.append(float((signs * objective.hessian_product(signs)).sum()))
            bar.update()
    return Estimate.mean_of(samples)


class Density(NamedTuple):
    """A discrete distribution that approximates the eigenvalues'. The weights add up to 1."""

    nodes: list[float]
    weights: list[float]


def spectral_density(
    objective: Objective, steps: int = 40, probes: int = 2, seed: int = 0
) -> Density:
    """Stochastic Lanczos quadrature (Ghorbani et al., ICML 2019).

    The nodes are the eigenvalues of each probe's tridiagonal matrix, and the weights the squared
    first components of its eigenvectors.
    """
    from scipy.linalg import eigh_tridiagonal

    random, density = generator("density", seed), Density([], [])
    with objective.measuring(), progress("Density", steps * probes) as bar:
        for _ in range(probes):
            start = objective.random_vector(random).sign()
            nodes, vectors = eigh_tridiagonal(*_lanczos(objective, start, steps, bar))
            density.nodes.extend(nodes.tolist())
            density.weights.extend((vectors[0] ** 2 / probes).tolist())
    return density


def _lanczos(
    objective: Objective, start: Tensor, steps: int, bar: "tqdm[Any]"
) -> tuple[list[float], list[float]]:
    basis = start.new_empty(min(steps, len(start)), len(start))
    diagonal: list[float] = []
    beside: list[float] = []
    vector, scale = start / norm(start), 0.0
    for step in range(len(basis)):
        basis[step] = vector
        residual = objective.hessian_product(vector)
        diagonal.append(float((residual * vector).sum()))
        scale = max(scale, float(norm(residual)))
        for _ in range(2):  # One pass leaves rounding errors that grow into false copies.
            residual -= (basis[: step + 1] @ residual) @ basis[: step + 1]
        bar.update()
        length = float(norm(residual))
        if length <= 100 * torch.finfo(start.dtype).eps * scale:
            break  # The Krylov space is exhausted, so the quadrature is already exact.
        beside.append(length)
        vector = residual / length
    return diagonal, beside[: len(diagonal) - 1]
