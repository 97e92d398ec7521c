"""GAM as its authors released it, with differences of gradients in place of Hessian products."""

from pydantic import Field
from torch import Tensor

from .cflat import four_gradients
from .probe import Probe
from .rule import Length, Passes, Radius, Rule, register_optimizer
from .vectors import orthogonal


@register_optimizer("gam_accelerated")
class AcceleratedGAM(Rule):
    """GAM without Hessian products (Zhang et al., CVPR 2023).

    With r = ρ₀ in `four_gradients`: a = β₁·g₁ + (1 − β₁)·g₃, b = g₀ + |1 − β₀|·g₂, and
    d = a − γ·(the part of b orthogonal to a).
    """

    replayable = True

    rho: Radius = 0.2
    rho0: Length = Field(0.02, description="Radius ρ₀ of the two inner perturbations.")
    beta0: float = Field(0.5, description="β₀: g₂ enters b with weight |1 − β₀|.")
    beta1: float = Field(0.6, ge=0, le=1, description="β₁: the share of g₁ in a.")
    gamma: float = Field(0.03, ge=0, description="Weight γ of the orthogonal part.")

    @property
    def passes(self) -> Passes:
        return Passes(gradients=4)

    def search(self, probe: Probe) -> Tensor:
        g0, g1, g2, g3 = four_gradients(probe, self.rho0, self.rho)
        a = g3.lerp(g1, self.beta1)
        b = g0.add(g2, alpha=abs(1 - self.beta0))
        return a.sub(orthogonal(b, a), alpha=self.gamma)
