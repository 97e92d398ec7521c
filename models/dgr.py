"""Dynamic gradient reweighting."""

import math

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from . import (
    Batch,
    ExemplarLearner,
    MemoryOptions,
    Phase,
    Samples,
    TaskData,
    Temperature,
    Weight,
    by_parameter,
    distillation,
    named_sum,
    note,
    noted,
    register_learner,
)
from .core.pretrained import PretrainedLearner
from .parts.two_cosines import TwoCosines


def row_weights(totals: Tensor, known: int, gamma: float) -> Tensor:
    """a_c = (least G of its group)/G_c, times min(1, q) if old and min(1, q·e^(−γK/C)) if new.

    Here q is the mean G of the new classes over that of the old ones.
    """
    if known in (0, len(totals)):
        return totals.min() / totals
    old, new = totals[:known], totals[known:]
    ratio = new.mean() / old.mean()
    damped = ratio * math.exp(-gamma * known / len(totals))
    return torch.cat([ratio.clamp_max(1) * old.min() / old, damped.clamp_max(1) * new.min() / new])


@register_learner("dgr")
class DGR(ExemplarLearner):
    """Rehearsal that evens out the gradients of the head's rows (He, CVPR 2024).

    L = CE(z + log π, y) + λ·(K/N)·KD(z[:K], z′), with π the classes' shares of the images. Row c
    of the head follows a_c·g_c + b·h_c instead, where g and h are the gradients of CE and KD, G_c
    sums ‖g_c‖ over the task's steps, a is `row_weights` and b = ‖a·g‖/‖h‖.
    """

    class Options(TwoCosines, MemoryOptions):
        aliases = {"lambda": "lamda"}

        T: Temperature = 2.0
        lamda: Weight = Field(1.0, description="λ, the weight of distillation in the backbone.")
        gammar_r: Weight = Field(1.0, description="γ, by which the new classes' rows are damped.")

    default_backbone = PretrainedLearner.default_backbone
    trial_keys = PretrainedLearner.trial_keys | {"init_epoch": 200, "epochs": 200}
    distils = True
    needs_new_classes = "it balances the new classes' gradients against the old ones'"

    def before_task(self) -> None:
        super().before_task()
        self.log_shares, self.totals = torch.zeros(self.task.total), torch.zeros(self.task.total)

    def phases(self) -> list[Phase]:
        later = self.task.index > 0
        phase = Phase(
            "main" if later else "initial",
            self.options.schedule(self.task.index),
            self.network,
            self.loss,
            self.constants if later else None,
            self.counted_samples,
            direction=self.reweigh,
            relative_cost=4 / 3 if later else 1,
        )
        return [phase]

    def counted_samples(self, data: TaskData) -> Samples:
        samples = self.training_samples(data)
        counts = samples.labels.bincount(minlength=self.task.total).to(self.totals)
        self.log_shares = (counts / len(samples) + 1e-12).log()
        return samples

    @property
    def kd_weight(self) -> float:
        return float(self.options.lamda * self.task.known / len(self.task.labels))

    def loss(self, batch: Batch) -> Tensor:
        logits, features, _ = self.network(batch.images)
        terms = {"classification": F.cross_entropy(logits + self.log_shares, batch.labels)}
        if self.task.index:
            temperature, old = self.options.T, logits[:, : self.task.known]
            terms["distillation"] = self.kd_weight * distillation(old, batch.constants, temperature)
            gap = (old / temperature).softmax(1) - (batch.constants / temperature).softmax(1)
            note(features=features, errors=gap / temperature)
        return named_sum(**terms)

    def reweigh(self, direction: Tensor, batch: Batch) -> Tensor:
        parts, head, known = by_parameter(direction), self.network.head, self.task.known
        g = torch.cat([parts[head.weight], parts[head.bias][:, None]], 1)
        h = torch.zeros_like(g)
        if known:
            errors, features = noted()["errors"].to(g), noted()["features"].to(g)
            h[:known] = errors.T @ F.pad(features, (0, 1), value=1) / len(errors)
            g -= self.kd_weight * h
        # In a task's first step the network still is its teacher, and h is only rounding.
        size = h[:, :-1].norm() * self.totals.any()
        self.totals += g[:, :-1].norm(dim=1)
        g *= row_weights(self.totals.clamp_min(1e-30), known, self.options.gammar_r)[:, None]
        g += torch.where(size > 0, g[:, :-1].norm() / size, 0) * h
        parts[head.weight].copy_(g[:, :-1])
        parts[head.bias].copy_(g[:, -1])
        return direction
