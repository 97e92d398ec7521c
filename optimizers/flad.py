"""FLAD: flatness decomposition."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from .periodic import Periodic
from .probe import Probe
from .rule import Length, Passes, Radius, register_optimizer


@register_optimizer("flad")
class FLAD(Periodic):
    """Flatness decomposition (Chen et al., AAAI 2026, Algorithm 1).

        m ← λ₀·m + (1 − λ₀)·g(w)        δ₀ = ρ·unit(g(w) − σ·m)
        n ← λ₁·n + (1 − λ₁)·h(w)        δ₁ = ρ·unit(h(w) − σ·n)
        d = g(w + δ₀) + γ·h(w + δ₁)

    where h = H·unit(g) is the gradient of the gradient norm, and m and n start at zero. With a
    `period` above 1, m still moves on every step, and n only on those that take the term γ·h.
    """

    replayable = True

    rho: Radius = 0.2
    gamma: Length = Field(0.04, description="Weight γ of the first-order term; 0 is FLAD-0th.")
    sigma: float = Field(1.0, ge=0, description="Share σ of the running average that is removed.")
    lambda0: float = Field(0.9, ge=0, le=1, description="Decay λ₀ of the gradient's average.")
    lambda1: float = Field(0.9, ge=0, le=1, description="Decay λ₁ of the average of h.")
    zeroth_order: bool = Field(True, description="False uses g(w) for g(w + δ₀): FLAD-1st.")
    direction: Literal["noise", "batch", "full", "previous", "random"] = Field(
        "noise", description="The vector that both perturbations follow."
    )

    @property
    def passes(self) -> Passes:
        first_order = self.frequency if self.gamma > 0 else 0.0
        return Passes(1 + self.zeroth_order + first_order, hessian_products=2 * first_order)

    def switched_off(self) -> dict[str, str]:
        """Name each key that another key leaves without effect, and why."""
        by_direction = {"noise": [], "full": ["sigma"]}
        unread = by_direction.get(self.direction, ["sigma", "lambda0", "lambda1"])
        idle = dict.fromkeys(unread, f"direction is {self.direction}")
        if not self.zeroth_order:
            idle["lambda0"] = "zeroth_order is false"
        return idle | ({} if self.gamma else dict.fromkeys(("lambda1", "period"), "gamma is 0"))

    def search(self, probe: Probe) -> Tensor:
        if self.gamma == 0 or probe.step % self.period:
            return self._zeroth_order_term(probe, probe.gradient())
        gradient, sharpness = probe.gradient_and_sharpness()
        zeroth = self._zeroth_order_term(probe, gradient)
        _, first = probe.gradient_and_sharpness(self._offset(probe, "n", sharpness, self.lambda1))
        return zeroth.add(first, alpha=self.gamma * self.period)

    def _zeroth_order_term(self, probe: Probe, gradient: Tensor) -> Tensor:
        if not self.zeroth_order:
            return gradient
        return probe.gradient(self._offset(probe, "m", gradient, self.lambda0))

    def _offset(self, probe: Probe, name: str, vector: Tensor, decay: float) -> Tensor:
        match self.direction:
            case "batch":
                heading = vector
            case "random":
                heading = torch.randn_like(vector)
            case "previous":
                heading = probe.recall(name, default=vector)
                probe.store(name, vector)
            case "full" | "noise":
                heading = probe.store(name, vector.lerp(probe.recall(name), decay))
                if self.direction == "noise":
                    heading = vector.sub(heading, alpha=self.sigma)
        return probe.towards(heading, self.rho)
