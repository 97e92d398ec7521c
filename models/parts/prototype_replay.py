"""Learners that keep training the backbone, and rehearse prototypes in place of images."""

from typing import ClassVar

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from ..core.base import Learner
from ..core.network import features_of
from ..core.options import Epochs, LearnerOptions, LearningRate, Weight
from ..core.phase import Phase, Schedule
from ..core.task_data import TaskData
from .class_statistics import ClassStatistics
from .losses import row_norms


class PrototypeOptions(LearnerOptions):
    """One stepped schedule for every task, and the weights of the loss."""

    epochs: Epochs = Field(101, description="Epochs of every task.")
    lr: LearningRate = Field(0.001, description="Their first learning rate.")
    step_size: Epochs = Field(45, description="It drops after every so many epochs.")
    gamma: PositiveFloat = Field(0.1, description="The factor of each drop.")
    weight_decay: Weight = Field(2e-4, description="Weight decay of every task.")
    temp: PositiveFloat = Field(0.1, description="κ, which divides every cross-entropy's logits.")
    lambda_fkd: Weight = Field(10.0, description="Weight of the distance to the old features.")
    lambda_proto: Weight = Field(10.0, description="Weight of the loss on the old prototypes.")

    def switched_off(self) -> dict[str, str]:
        return {"gamma": "step_size is not below epochs"} if self.step_size >= self.epochs else {}

    def schedule(self, batch_size: int | None = None) -> Schedule:
        return Schedule(
            self.epochs,
            self.lr,
            self.weight_decay,
            batch_size or self.batch_size,
            milestones=tuple(range(self.step_size, self.epochs, self.step_size)),
            decay=self.gamma,
        )


class PrototypeLearner(Learner):
    """L = L_cls + λ_fkd·L_feat + λ_proto·L_proto, under Adam. The first task has L_cls alone.

    A class's statistics are taken at the end of its task, and are not refreshed as features drift.
    """

    Options: ClassVar[type[LearnerOptions]] = PrototypeOptions
    distils = True
    optimizer_defaults = {"base": "adam"}
    full_covariances: ClassVar[bool] = False

    statistics: ClassStatistics

    def before_task(self) -> None:
        super().before_task()
        if self.task.index == 0:
            width = self.network.backbone.feature_size
            self.statistics = ClassStatistics(width, 0, self.full_covariances)
        self.statistics = self.statistics.grown(self.task.total)

    def phases(self) -> list[Phase]:
        later, schedule = self.task.index > 0, self.options.schedule()
        name = "main" if later else "initial"
        # L_feat is no mean over the images.
        return [Phase(name, schedule, self.network, self.loss, self.constants, whole_batch=later)]

    def after_task(self, data: TaskData) -> None:
        self.statistics.add(features_of(self.network.backbone, data.new), data.new.labels)
        self.class_means = F.normalize(self.statistics.means, dim=1)

    def draw_old_classes(self, count: int) -> Tensor:
        return torch.randint(self.task.known, (count,), device=self.device)

    def cross_entropy(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        """CE_κ(z, y) = CE(z/κ, y)."""
        return F.cross_entropy(logits / self.options.temp, labels, reduction=reduction)


class EnlargedBatchOptions(PrototypeOptions):
    """The keys of PASS and IL2A, which add images of made-up classes to each batch."""

    defaults = {"batch_size": 64}

    double_norm_update: bool = Field(
        True, description="In later tasks, move BatchNorm's statistics twice a step, as PyCIL does."
    )


def batch_distance(features: Tensor, others: Tensor) -> Tensor:
    """√(Σ_i ‖f_i − f′_i‖²): one norm for the whole batch, so it grows with the batch."""
    return row_norms((features - others).reshape(1, -1))[0]


def double_norm_updates(network: nn.Module) -> None:
    """Let one pass move BatchNorm's statistics as far as two over the same batch would."""
    for layer in network.modules():
        if isinstance(layer, _BatchNorm) and layer.momentum is not None:
            layer.momentum = 1 - (1 - layer.momentum) ** 2
