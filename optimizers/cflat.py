"""C-Flat."""

from pydantic import Field
from torch import Tensor

from .probe import Probe
from .rule import Passes, Radius, Rule, register_optimizer


def four_gradients(
    probe: Probe, inner: float, rho: float, g0: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return g₀ = g(w), g₁ = g(w + r·unit(g₀)), g₂ = g(w₂) and g₃ = g(w₂ + r·unit(g₂)).

    Here r is `inner` and w₂ = w + ρ·unit(g₁ − g₀). Pass `g0` if it is known already.
    """
    g0 = probe.gradient() if g0 is None else g0
    g1 = probe.gradient(probe.towards(g0, inner))
    offset = probe.towards(g1 - g0, rho)
    g2 = probe.gradient(offset)
    g3 = probe.gradient(offset + probe.towards(g2, inner))
    return g0, g1, g2, g3


@register_optimizer("cflat")
class CFlat(Rule):
    """C-Flat: d = g₁ + λ·(g₃ − g₂), with r = ρ in `four_gradients` (Bian et al., NeurIPS 2024)."""

    replayable = True

    rho: Radius = 0.2
    lamb: float = Field(0.2, ge=0, description="Weight λ (also called φ) of the first-order term.")

    @property
    def passes(self) -> Passes:
        return Passes(gradients=4)

    def search(self, probe: Probe) -> Tensor:
        _, g1, g2, g3 = four_gradients(probe, self.rho, self.rho)
        return g1.add(g3 - g2, alpha=self.lamb)
