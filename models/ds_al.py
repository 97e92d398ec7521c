"""Dual-stream analytic learning."""

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from . import Weight, register_learner
from .acil import ACIL, AnalyticHead, Rows
from .parts.analytic_options import AnalyticOptions
from .parts.ridge import Sums, add_rows, ridge_weights


class DualStreamHead(AnalyticHead):
    """z = ReLU(f·P)·W + ratio·tanh(f·P)·W_c."""

    compensation: Tensor

    def __init__(self, features: int, width: int, ratio: float) -> None:
        super().__init__(features, width)
        self.ratio = ratio
        self.register_buffer("compensation", self.weight.clone())

    def widen(self, classes: int) -> None:
        super().widen(classes)
        self.compensation = F.pad(self.compensation, (0, classes - self.compensation.shape[1]))

    def forward(self, features: Tensor) -> Tensor:
        projected = self.project(features)
        return projected.relu() @ self.weight + self.ratio * (projected.tanh() @ self.compensation)


@register_learner("ds-al")
class DSAL(ACIL):
    """ACIL, and a second regression on what the first leaves over (Zhuang et al., AAAI 2024).

    The residual is E = Y − ReLU(f·P)·W, with zeros for the classes of earlier tasks. With H_c the
    rows tanh(f·P), W_c = (H_cᵀH_c + γ_c·I)⁻¹·H_cᵀE, where each row of E stays as it was formed.
    """

    class Options(AnalyticOptions):
        gamma_comp: PositiveFloat = Field(0.1, description="γ_c, the second stream's penalty.")
        compensation_ratio: Weight = Field(0.6, description="The second stream's weight.")
        batchwise_residuals: bool = Field(
            True, description="Form residuals after each batch as PyCIL does, not after the task."
        )

    residual_sums: Sums

    def before_task(self) -> None:
        super().before_task()
        if self.task.index == 0:
            self.residual_sums = {}

    def new_head(self, features: int) -> nn.Module:
        return DualStreamHead(features, self.options.buffer_size, self.options.compensation_ratio)

    def regress(self, batches: Rows) -> None:
        head, task = self.network.head, self.task
        classes = torch.arange(task.total, device=self.device)
        taught = (classes >= task.known) | torch.isin(classes, torch.cat([y for _, y in batches]))
        for group in [[b] for b in batches] if self.options.batchwise_residuals else [batches]:
            super().regress(group)
            for features, labels in group:
                projected = head.project(features)
                residuals = F.one_hot(labels, task.total) - projected.relu() @ head.weight
                add_rows(self.residual_sums, projected.tanh_(), residuals * taught)
        head.compensation.copy_(ridge_weights(self.residual_sums, self.options.gamma_comp))
