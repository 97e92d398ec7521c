"""Friendly SAM."""

from pydantic import Field
from torch import Tensor

from .probe import Probe
from .rule import Passes, Radius, Rule, register_optimizer


@register_optimizer("fsam")
class FriendlySAM(Rule):
    """Friendly SAM as its authors released it (Li et al., CVPR 2024).

        d = g(w + ρ·unit(g(w) − σ·m)), and then m ← λ₀·m + (1 − λ₀)·g(w)

    The first step is SAM's, and sets m = g(w). At σ = 1 only that start differs from FLAD with
    γ = 0, so the two are not independent baselines.
    """

    replayable = True

    rho: Radius = 0.2
    sigma: float = Field(1.0, ge=0, description="Share σ of the running average that is removed.")
    lambda0: float = Field(0.9, ge=0, le=1, description="Decay λ₀ of the gradient's average.")

    @property
    def passes(self) -> Passes:
        return Passes(gradients=2)

    def search(self, probe: Probe) -> Tensor:
        gradient = probe.gradient()
        noise = gradient.sub(probe.recall("m"), alpha=self.sigma)
        probe.store("m", gradient.lerp(probe.recall("m", default=gradient), self.lambda0))
        return probe.gradient(probe.towards(noise, self.rho))
