"""Analytic class-incremental learning."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..convs import Backbone
from . import Fit, Learner, LearnerOptions, Network, Phase, TaskData, features_of, register_learner
from .parts.analytic_options import AnalyticOptions, flat_keys
from .parts.reference_keys import without_keys
from .parts.ridge import Sums, add_rows, require_room, ridge_weights

Rows = list[tuple[Tensor, Tensor]]  # batches of features, with their labels
#: The regression gives scores near 0 or 1, whose plain softmax is nearly flat. No rank changes.
_SCALE = 10.0


class AnalyticHead(nn.Module):
    """z = ReLU(f·P)·W in float64, where P is drawn once from U(±1/√d)."""

    projection: Tensor
    weight: Tensor

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        drawn = torch.empty(width, features, dtype=torch.float64)
        self.register_buffer("projection", drawn.uniform_(-(features**-0.5), features**-0.5))
        self.register_buffer("weight", drawn.new_zeros(width, 0))

    def widen(self, classes: int) -> None:
        self.weight = F.pad(self.weight, (0, classes - self.weight.shape[1]))

    def project(self, features: Tensor) -> Tensor:
        return F.linear(features.double(), self.projection)

    def forward(self, features: Tensor) -> Tensor:
        return self.project(features).relu() @ self.weight


class AnalyticNetwork(Network):
    """While the backbone trains, the head is zero and `auxiliary` answers. Then they swap."""

    def classify(self, features: Tensor) -> Tensor:
        scores = _SCALE * self.head(features).to(features.dtype)
        return scores if self.auxiliary is None else scores + self.auxiliary(features)


@register_learner("acil")
class ACIL(Learner):
    """Ridge regression on random features of a frozen backbone (Zhuang et al., NeurIPS 2022).

    With H the rows ReLU(f·P) of all images so far and Y their one-hot labels,
    W = (HᵀH + γI)⁻¹·HᵀY. Both products are sums over images, so learning the tasks one by one
    gives the same W as learning them together.
    """

    Options: ClassVar[type[LearnerOptions]] = AnalyticOptions
    trial_keys = {"buffer_size": 64}
    listed_under = "a frozen backbone"

    #: No module holds them, so that planning a run allocates no D×D matrix.
    sums: Sums

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return flat_keys(without_keys(values, "train_eval_freq"), cls.Options.model_fields)

    def before_task(self) -> None:
        if self.task.index == 0:
            backbone, self.sums = self.new_backbone(), {}
            self.network = AnalyticNetwork(backbone, self.new_head(backbone.feature_size))
        trains = self.task.index == 0 and self.options.init_epochs
        shape = self.network.backbone.feature_size, self.task.total
        self.network.auxiliary = nn.Linear(*shape, bias=False) if trains else None
        self.network.head.widen(self.task.total)

    def new_head(self, features: int) -> nn.Module:
        return AnalyticHead(features, self.options.buffer_size)

    def phases(self) -> list[Phase | Fit]:
        require_room("buffer_size", self.options.buffer_size)
        regression, temporary = Phase.fit("regression", self.fit), self.network.auxiliary
        if temporary is None:
            return [regression]
        model, schedule = Network(self.network.backbone, temporary), self.options.initial_schedule()
        return [Phase("initial", schedule, model), regression]

    def fit(self, data: TaskData) -> None:
        """Pass the images to `regress` class by class, in batches."""
        if self.network.auxiliary is not None:
            self.network.auxiliary.weight.zero_()
        features = features_of(self.network.backbone, data.new)
        labels = data.new.labels.to(features.device)
        order = labels.argsort(stable=True).repeat_interleave(self.options.inplace_repeat)
        self.regress([(features[i], labels[i]) for i in order.split(self.options.IL_batch_size)])

    def regress(self, batches: Rows) -> None:
        head = self.network.head
        for features, labels in batches:
            add_rows(self.sums, head.project(features).relu_(), F.one_hot(labels, self.task.total))
        head.weight.copy_(ridge_weights(self.sums, self.options.gamma))

    def feature_parts(self) -> list[Backbone]:
        return [self.network.backbone]
