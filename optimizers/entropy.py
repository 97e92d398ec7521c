"""Entropy-SGD and Entropy-Adam."""

import math
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from .probe import Probe
from .rule import Passes, Rule, register_optimizer


@register_optimizer("entropy")
class Entropy(Rule):
    """Local entropy by Langevin dynamics (Chaudhari et al., ICLR 2017, as run by Sycheva, 2025).

    From w′ = μ = w, each inner step takes a fresh batch and a standard normal ξ:
    w′ ← w′ − η′·(g(w′) + scope·(w′ − w) + noise·ξ / √(η′/2)) and μ ← 0.75·μ + 0.25·w′.
    Then d = w − μ.
    """

    fresh_batches: ClassVar[bool] = True

    inner_steps: int = Field(15, ge=1, description="Langevin steps per outer step.")
    scope: float = Field(0.001, ge=0, description="Pull of the inner iterate back to w.")
    inner_lr: float = Field(0.1, gt=0, description="Rate η′ of the inner steps.")
    noise: float = Field(1e-4, ge=0, description="Scale of the thermal noise.")

    @property
    def passes(self) -> Passes:
        return Passes(gradients=self.inner_steps)

    def search(self, probe: Probe) -> Tensor:
        # Both iterates are kept relative to w, which spares w − μ a cancellation.
        force = probe.gradient()
        offset, mean = torch.zeros_like(force), torch.zeros_like(force)
        for step in range(self.inner_steps):
            if step:
                force = probe.gradient(offset).add_(offset, alpha=self.scope)
            if self.noise:
                force.add_(torch.randn_like(force), alpha=self.noise / math.sqrt(self.inner_lr / 2))
            offset.sub_(force, alpha=self.inner_lr)
            mean.lerp_(offset, 0.25)
        return -mean
