"""Averaged gradient episodic memory."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from . import Batch, InputError, Phase, ReservoirLearner, StepContext, TaskData, register_learner


def agreeing(vector: Tensor, other: Tensor) -> Tensor:
    """Return v if v·u ≥ 0, and otherwise v − (v·u/‖u‖²)·u."""
    tiny = torch.finfo(other.dtype).tiny
    return vector.addcmul(other, -vector.dot(other).clamp_max(0) / other.dot(other).clamp_min(tiny))


@register_learner("agem")
class AGEM(ReservoirLearner):
    """Takes no step that raises the mean loss of the old tasks (Chaudhry et al., ICLR 2019).

    L = CE(z, y) on the new images. The direction is made to agree with g_m, the gradient on a batch
    from the memory. So is the step itself, which momentum, weight decay or Adam may have turned.
    After each of T tasks, ⌊`buffer_size`/T⌋ of its images join the memory.
    """

    def before_task(self) -> None:
        super().before_task()
        if self.options.buffer_size < self.task.planned_tasks:
            raise InputError("buffer_size: too small to keep one image of every task.")

    def describe_memory(self) -> str:
        return f"{self.options.buffer_size} images shared by all tasks (buffer_size)"

    def phases(self) -> list[Phase]:
        phase = replace(super().phases()[0], after_step=None)
        if self.task.index == 0:
            return [replace(phase, before_step=None, relative_cost=1)]
        projected = replace(
            phase,
            direction=lambda direction, batch: agreeing(direction, batch.constants),
            update=lambda change, batch: agreeing(change, -batch.constants),
        )
        return [projected]

    def before_step(self, step: StepContext) -> Tensor:
        old = super().before_step(step)
        return step.gradient(lambda: self.loss(old))

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.all_logits(batch.images), batch.labels)

    def remember(self, data: TaskData) -> None:
        # Only an extension finds the memory full. Its images then take random places.
        count = self.options.buffer_size // self.task.planned_tasks
        self.reservoir.offer(data.new.rows[torch.randperm(len(data.new))[:count]])
