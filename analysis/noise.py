"""Tr(HΣ): how much of the gradient noise lies along sharp directions (Zhu et al., ICML 2019).

Σ is the covariance of the gradient of a full batch. From B batches of n_b images, with n the
largest and ḡ their weighted mean gradient,
Σ̂ = Σ_b (n_b/n)·(g_b − ḡ)(g_b − ḡ)ᵀ / (B − 1) is unbiased.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..utils.seeding import generator
from .objective import Objective
from .spectrum import Eigenpairs, Estimate, progress


def _deviations(objective: Objective, batches: list[int]) -> Iterator[Tensor]:
    """Yield vectors d whose mean d·dᵀ over all batches is Σ̂."""
    count, full = len(objective.sizes), max(objective.sizes)
    if count < 2:
        raise ValueError("A covariance needs at least two batches.")
    mean = objective.gradient()
    with progress("Gradient noise", len(batches)) as bar:
        for batch in batches:
            weight = objective.sizes[batch] / full * count / (count - 1)
            yield (objective.batch_gradient(batch) - mean) * weight**0.5
            bar.update()


def noise_trace(objective: Objective, probes: int = 30, seed: int = 0) -> Estimate:
    """Estimate Tr(HΣ) without bias, as the mean of dᵀHd over up to `probes` random batches."""
    order = torch.randperm(len(objective.sizes), generator=generator("noise", seed))
    with objective.measuring():
        deviations = _deviations(objective, order[:probes].tolist())
        products = [float((d * objective.hessian_product(d)).sum()) for d in deviations]
        return Estimate.mean_of(products)


def noise_trace_along(objective: Objective, eigenpairs: Eigenpairs) -> float:
    """Return Σ_i λ_i·v_iᵀΣ̂v_i over the given eigenpairs alone, as the FLAD paper does."""
    with objective.measuring():
        deviations = _deviations(objective, list(range(len(objective.sizes))))
        variances = torch.stack([(eigenpairs.vectors @ d).square() for d in deviations]).mean(0)
    return float(variances @ variances.new_tensor(eigenpairs.values))
