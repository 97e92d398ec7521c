"""Worst-case loss and gradient norm in a ball around the weights."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..optimizers import norm, unit
from ..utils.seeding import generator
from .objective import Objective
from .spectrum import progress


class Sharpness(NamedTuple):
    zeroth_order: float
    first_order: float


def sharpness(objective: Objective, rho: float = 0.05, steps: int = 10, seed: int = 0) -> Sharpness:
    """Return max L(w + δ) − L(w) and max ‖∇L(w + δ)‖ over ‖δ‖ ≤ ρ (Chen et al., 2026, Eq. 2, 3).

    Both are the best values that projected ascent finds, so they are lower bounds.
    """
    with objective.measuring(), progress("Sharpness", 2 * steps) as bar:

        def loss_at(offset: Tensor) -> tuple[float, Tensor]:
            return objective.value(offset), objective.gradient(offset)

        def slope_at(offset: Tensor) -> tuple[float, Tensor]:
            gradient = objective.gradient(offset)
            return float(norm(gradient)), objective.hessian_product(unit(gradient), offset)

        def climb(measure: Callable[[Tensor], tuple[float, Tensor]]) -> tuple[float, float]:
            offset = objective.space.zeros()
            centre, uphill = measure(offset)
            if not uphill.any():
                uphill = objective.random_vector(generator("sharpness", seed))
            best = centre
            for _ in range(steps):
                offset = rho * unit(offset + 2 * rho * unit(uphill))
                value, uphill = measure(offset)
                best = max(best, value)
                bar.update()
            return centre, best

        loss, highest = climb(loss_at)
        return Sharpness(highest - loss, climb(slope_at)[1])
