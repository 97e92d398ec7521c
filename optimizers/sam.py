"""Sharpness-aware minimisation."""

from torch import Tensor

from .probe import Probe
from .rule import Passes, Radius, Rule, register_optimizer


@register_optimizer("sam")
class SAM(Rule):
    """Sharpness-aware minimisation: d = g(w + ρ·unit(g(w))) (Foret et al., ICLR 2021)."""

    replayable = True

    rho: Radius = 0.2

    @property
    def passes(self) -> Passes:
        return Passes(gradients=2)

    def search(self, probe: Probe) -> Tensor:
        return probe.gradient(probe.towards(probe.gradient(), self.rho))
