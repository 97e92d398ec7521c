"""Gradient episodic memory."""

from collections.abc import Sequence
from functools import partial

import torch
from scipy.optimize import nnls
from torch import Tensor
from torch.nn import functional as F

from . import (
    Batch,
    ExemplarLearner,
    MemoryOptions,
    Phase,
    Samples,
    StandardOptions,
    StepContext,
    TaskData,
    new_class_cross_entropy,
    register_learner,
)


def project(direction: Tensor, constraints: Tensor) -> Tensor:
    """Return the vector nearest to g whose product with each row of G is at least zero.

    It is g + Gᵀv, with v = argmin ‖g + Gᵀv‖² over v ≥ 0.
    """
    products = constraints @ direction
    if (products >= 0).all() or not products.isfinite().all():
        return direction
    columns = torch.cat([constraints, direction[None]]).double().T
    # R of [Gᵀ g] = QR poses the same problem, with one row per task in place of one per weight.
    small = torch.linalg.qr(columns, mode="r").R.cpu().numpy()
    shares = columns.new_tensor(nnls(small[:, :-1], -small[:, -1])[0])
    return (columns[:, -1] + columns[:, :-1] @ shares).to(direction)


@register_learner("gem")
class GEM(ExemplarLearner):
    """Takes no step that raises an old task's loss (Lopez-Paz and Ranzato, NeurIPS 2017).

    L = CE(z[K:], y − K) on the new images. The direction is projected until it opposes no g_j, the
    gradient of the cross-entropy over old task j's own logits on all of that task's exemplars.
    Domains share all logits.
    """

    class Options(StandardOptions, MemoryOptions):
        defaults = {"epochs": 100, "milestones": [30, 60, 80]}

    def before_task(self) -> None:
        super().before_task()
        if self.task.index == 0:
            #: Each old task's first list of exemplars, and the first after it.
            self.old_tasks: list[tuple[int, int]] = []
            self.lists = 0
        first = self.old_tasks[-1][1] if self.old_tasks else 0
        if first < self.lists:
            self.old_tasks.append((first, self.lists))
        self.lists = self.lists + len(self.task.labels) if self.task.domain else self.task.total

    def phases(self) -> list[Phase]:
        if self.task.index == 0:
            return [self.usual_phase()]
        stored = self.task.known * self.exemplar_quota(self.task.known)
        main = Phase(
            "main",
            self.options.main_schedule(),
            self.network,
            self.loss,
            before_step=self.old_gradients,
            direction=lambda direction, batch: project(direction, batch.constants),
            relative_cost=1 + stored / self.options.batch_size,
        )
        return [main]

    def training_samples(self, data: TaskData) -> Samples:
        return data.new

    def expected_images(self, task_sizes: Sequence[int]) -> int:
        return task_sizes[-1]

    def old_gradients(self, step: StepContext) -> Tensor:
        """Return G, whose rows are the g_j. Each exemplar is augmented once for the whole task."""

        def old_loss(first: int, stop: int) -> Tensor:
            old = step.augmented(torch.cat(self.exemplars[first:stop]), fixed=True)
            logits = self.network(old.images).logits
            if self.task.domain:
                return F.cross_entropy(logits, old.labels)
            return F.cross_entropy(logits[:, first:stop], old.labels - first)

        return torch.stack([step.gradient(partial(old_loss, *task)) for task in self.old_tasks])

    def loss(self, batch: Batch) -> Tensor:
        return new_class_cross_entropy(self.network(batch.images).logits, batch.labels, self.task)
