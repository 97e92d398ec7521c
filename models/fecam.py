"""Feature covariance-aware metric."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ..convs import Backbone
from ..convs.vit import TokenViT
from . import Epochs, Fit, Network, Phase, TaskData, features_of, register_learner
from .parts.adapters import AdapterLearner, AdapterOptions
from .parts.class_statistics import ClassStatistics
from .parts.exact import exact_product
from .parts.reference_keys import adam_as_adamw

_SHRINKAGE = 100


def metric(scatter: Tensor) -> Tensor:
    """Return R⁺, where R holds the correlations between the rows of S, and is always singular."""
    cut = len(scatter) * torch.finfo(torch.float32).eps
    return torch.linalg.pinv(torch.corrcoef(scatter.double()), rtol=cut, hermitian=True)


class MahalanobisHead(nn.Module):
    """z_c = −uᵀ·R_c⁺·u, with u = f/‖f‖ − μ_c/‖μ_c‖."""

    centres: Tensor
    metrics: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(0, features))
        self.register_buffer("metrics", torch.zeros(0, features, features))

    def add_classes(self, count: int) -> None:
        self.centres = F.pad(self.centres, (0, 0, 0, count))
        self.metrics = F.pad(self.metrics, (0, 0, 0, 0, 0, count))

    def forward(self, features: Tensor) -> Tensor:
        units, scores = F.normalize(features), []
        for centre, matrix in zip(self.centres, self.metrics, strict=True):
            scores.append(-(exact_product(units - centre, matrix) * (units - centre)).sum(1))
        return torch.stack(scores, 1)


@register_learner("fecam")
class FeCAM(AdapterLearner):
    """The nearest class under each class's own covariance (Goswami et al., NeurIPS 2023).

    Adapters learn task 0, and nothing trains after that. As in PILOT, R_c is the correlation
    between the rows of S = Σ_c + 100·I.
    """

    class Options(AdapterOptions):
        tuned_epoch: Epochs = Field(20, description="Epochs in which the adapters learn task 0.")

    statistics: ClassStatistics

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        return adam_as_adamw(values)

    def before_task(self) -> None:
        if self.task.index == 0:
            adapted = self.new_adapters(TokenViT(self.frozen_backbone()))
            self.network = Network(adapted, MahalanobisHead(adapted.feature_size))
            self.statistics = ClassStatistics(adapted.feature_size, 0, full=True)
        self.network.head.add_classes(self.task.new)
        self.statistics = self.statistics.grown(self.task.total)

    def phases(self) -> list[Phase | Fit]:
        measuring = Phase.fit("statistics", self.measure)
        if self.task.index:
            return [measuring]
        return [self.tuning_phase(self.options.schedule(self.options.tuned_epoch)), measuring]

    def measure(self, data: TaskData) -> None:
        head, statistics = self.network.head, self.statistics
        statistics.add(features_of(self.network.backbone, data.new), data.new.labels)
        head.centres.copy_(F.normalize(statistics.means))
        for label in data.new.labels.unique().tolist():
            covariance = statistics.covariances(slice(label, label + 1))[0].double()
            covariance.diagonal().add_(_SHRINKAGE)
            head.metrics[label] = metric(covariance)

    def feature_parts(self) -> list[Backbone]:
        return [self.network.backbone]
