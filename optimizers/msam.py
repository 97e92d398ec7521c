"""Momentum-SAM."""

from typing import ClassVar

from torch import Tensor

from .probe import Probe
from .rule import Radius, Rule, register_optimizer


@register_optimizer("msam")
class MomentumSAM(Rule):
    """Momentum-SAM: d = g(w − ρ·unit(v)), with v the base's momentum (Becker et al., 2024).

    Its one pass is away from w, and so are the loss and the BatchNorm statistics that it leaves.
    A run measures those statistics anew at w when a phase ends.
    """

    follows_momentum = True
    replayable = True

    rho: Radius = 0.3
    former_defaults: ClassVar = {"rho": 3.0}

    def search(self, probe: Probe) -> Tensor:
        return probe.gradient(probe.towards(probe.momentum(), -self.rho))
