"""A rule that uses the previous task's gradients."""

import torch
from pydantic import Field

from flad import Rule, register_optimizer


@register_optimizer("steer")
class Steer(Rule):
    """Removes the part of the gradient that points against the previous task's mean gradient."""

    decay: float = Field(0.9, ge=0, lt=1, description="Decay of that running mean.")

    persistent = True

    def search(self, probe):
        gradient, mean, previous = probe.gradient(), probe.recall("mean"), probe.recall("previous")
        if probe.task != probe.recall("task", 0):
            previous, mean = probe.store("previous", mean), torch.zeros_like(mean)
            probe.store("task", probe.task)
        probe.store("mean", mean.lerp(gradient, 1 - self.decay))
        along = previous / previous.norm().clamp(min=1e-12)
        return gradient - along.dot(gradient).clamp(max=0) * along
