"""Adaptive SAM."""

import torch
from pydantic import Field
from torch import Tensor

from .probe import Probe
from .rule import Passes, Radius, Rule, register_optimizer


@register_optimizer("asam")
class ASAM(Rule):
    """Adaptive SAM: d = g(w + ρ·T⊙unit(T⊙g(w))) (Kwon et al., ICML 2021).

    T = |w| + η in every matrix and filter, whatever its name, and in the vectors that are named
    "weight", such as a norm's scales. In other vectors, such as biases, T = 1.
    """

    replayable = True

    rho: Radius = 0.5
    eta: float = Field(0.01, ge=0, description="η, which lets weights near zero be perturbed too.")

    @property
    def passes(self) -> Passes:
        return Passes(gradients=2)

    def search(self, probe: Probe) -> Tensor:
        weighs = probe.mask(lambda name: "weight" in name) | probe.matrices()
        scale = torch.where(weighs, probe.weights.abs() + self.eta, 1)
        return probe.gradient(scale * probe.towards(scale * probe.gradient(), self.rho))
