"""Surrogate-gap guided SAM."""

from pydantic import Field
from torch import Tensor

from .probe import Probe
from .rule import Passes, Radius, Rule, register_optimizer
from .vectors import orthogonal


@register_optimizer("gsam")
class GSAM(Rule):
    """Surrogate-gap guided SAM: d = g₁ − α·(g₀⊥g₁) (Zhuang et al., ICLR 2022).

    Here g₀ = g(w) and g₁ = g(w + ρ·unit(g₀)). The paper moves ρ with the rate; ours is constant.
    """

    replayable = True

    rho: Radius = 0.2
    alpha: float = Field(0.4, ge=0, description="Weight α of the ascent step; 0 is SAM.")

    @property
    def passes(self) -> Passes:
        return Passes(gradients=2)

    def search(self, probe: Probe) -> Tensor:
        g0 = probe.gradient()
        g1 = probe.gradient(probe.towards(g0, self.rho))
        return g1.sub(orthogonal(g0, g1), alpha=self.alpha)
