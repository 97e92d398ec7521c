"""C-Flat++."""

import math

from pydantic import Field
from torch import Tensor

from .cflat import four_gradients
from .probe import Probe
from .rule import Passes, Radius, Rule, register_optimizer
from .vectors import norm


@register_optimizer("cflat_plus")
class CFlatPlus(Rule):
    """C-Flat on the steps whose gradient is large, and g(w) on the others (Li et al., 2025).

        e = A / (1 + exp(−slope·(i − midpoint))) − ‖g(w)‖        A ← A − feedback·e

    Step i, counted from 1, takes C-Flat's direction if e ≤ 0. A starts at `level`. The choice
    depends on the data, so a GPU cannot replay these steps.
    """

    former_defaults = {"level": 5.0}

    rho: Radius = 0.2
    lamb: float = Field(0.2, ge=0, description="Weight λ of the first-order term.")
    level: float | None = Field(
        None, description="The first A; null is the norm of a phase's first gradient."
    )
    slope: float = Field(0.01, ge=0, description="How fast the threshold rises towards A.")
    midpoint: float = Field(80.0, description="The step at which the threshold is half of A.")
    feedback: float = Field(0.005, ge=0, description="Rate at which A follows the gradient's norm.")

    @property
    def passes(self) -> Passes:
        # The threshold settles near the mean norm, so expect C-Flat on every other step.
        return Passes(gradients=2.5)

    def search(self, probe: Probe) -> Tensor:
        g0 = probe.gradient()
        length = float(norm(g0))
        level = probe.recall("A", default=length if self.level is None else self.level)
        rise = (1 + math.tanh(self.slope * (probe.step + 1 - self.midpoint) / 2)) / 2
        error = level * rise - length
        probe.store("A", level - self.feedback * error)
        if error > 0:
            return g0
        _, g1, g2, g3 = four_gradients(probe, self.rho, self.rho, g0)
        return g1.add(g3 - g2, alpha=self.lamb)
