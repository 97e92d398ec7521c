"""Gradient-norm-aware minimisation with exact Hessian products."""

from pydantic import Field
from torch import Tensor

from .periodic import Periodic
from .probe import Probe
from .rule import Length, Passes, Radius, register_optimizer


@register_optimizer("gam")
class GAM(Periodic):
    """Gradient-norm-aware minimisation, exact form (Zhang et al., CVPR 2023).

    d = g(w) + γ·h(w + ρ·unit(h(w))), where h = H·unit(g) is the gradient of the gradient norm.
    """

    replayable = True

    rho: Radius = 0.2
    gamma: Length = Field(0.04, description="Weight γ of the first-order term.")

    @property
    def passes(self) -> Passes:
        return Passes(gradients=1 + self.frequency, hessian_products=2 * self.frequency)

    def search(self, probe: Probe) -> Tensor:
        if probe.step % self.period:
            return probe.gradient()
        gradient, sharpness = probe.gradient_and_sharpness()
        _, perturbed = probe.gradient_and_sharpness(probe.towards(sharpness, self.rho))
        return gradient.add(perturbed, alpha=self.gamma * self.period)
