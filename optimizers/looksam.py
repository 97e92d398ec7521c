"""LookSAM."""

from pydantic import Field
from torch import Tensor

from .probe import Probe
from .rule import Passes, Radius, Rule, register_optimizer
from .vectors import norm, orthogonal, unit


@register_optimizer("looksam")
class LookSAM(Rule):
    """SAM on every k-th step, whose correction the steps between reuse (Liu et al., CVPR 2022).

        steps 0, k, 2k, ...:  d = g₁ = g(w + ρ·unit(g₀)), and u ← g₁⊥g₀
        the others:           d = g₀ + α·‖g₀‖·unit(u)

    We know of no code by the authors. This is the form that Becker et al. compare MSAM with.
    """

    replayable = True
    former_defaults = {"alpha": 0.7}

    rho: Radius = 0.2
    period: int = Field(5, ge=1, description="A SAM step on every n-th step; 1 is SAM.")
    alpha: float = Field(0.1, ge=0, description="Weight α of the reused part.")

    @property
    def passes(self) -> Passes:
        return Passes(gradients=1 + 1 / self.period)

    def variant(self, step: int) -> bool:
        return step % self.period == 0

    def search(self, probe: Probe) -> Tensor:
        g0 = probe.gradient()
        if not self.variant(probe.step):
            return g0.add_(unit(probe.recall("u")).mul_(norm(g0)), alpha=self.alpha)
        g1 = probe.gradient(probe.towards(g0, self.rho))
        probe.store("u", orthogonal(g1, g0))
        return g1
