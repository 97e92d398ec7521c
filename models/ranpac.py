"""Random projections and a ridge regression."""

from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from ..convs import Backbone
from ..convs.vit import TokenViT, is_vit
from ..utils.logs import warn_of_input
from . import Network, Phase, TaskData, features_of, register_learner
from .core.adapters import AdapterLearner, AdapterOptions
from .core.reference_keys import adam_as_adamw
from .core.ridge import Sums, add_rows, ridge_weights

CANDIDATES = [10.0**power for power in range(-8, 9)]
#: A λ below this share of trace(G) would be lost in float64's rounding.
_RESOLUTION = 1e-13
#: The regression's outputs lie about between 0 and 1, too close for a softmax to tell apart.
_SCALE = 10.0


class ProjectedHead(nn.Module):
    """z = h·W, where h = ReLU(f·P) and P is drawn once from N(0, 1)."""

    projection: Tensor

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.register_buffer("projection", torch.randn(features, width))
        self.weight = nn.Parameter(torch.zeros(0, width))

    def add_classes(self, count: int) -> None:
        self.weight = nn.Parameter(F.pad(self.weight, (0, 0, 0, count)))

    def project(self, features: Tensor) -> Tensor:
        return F.relu(features @ self.projection)

    def forward(self, features: Tensor) -> Tensor:
        return _SCALE * F.linear(self.project(features), self.weight)


def best_ridge(rows: Tensor, targets: Tensor) -> float:
    """Return the candidate λ whose fit to the first 80% of the rows errs least on the others.

    One eigendecomposition, of the smaller of HHᵀ and HᵀH, serves all candidates.
    """
    count = len(rows) * 4 // 5
    fitted, held, wanted = rows[:count], rows[count:], targets[:count]
    if count < rows.shape[1]:
        gram, held = fitted @ fitted.T, held @ fitted.T
    else:
        gram, wanted = fitted.T @ fitted, fitted.T @ wanted
    values, vectors = torch.linalg.eigh(gram)
    left, right, values = held @ vectors, vectors.T @ wanted, values.clamp_min(0)
    errors = [F.mse_loss(left / (values + ridge) @ right, targets[count:]) for ridge in CANDIDATES]
    return CANDIDATES[int(torch.stack(errors).argmin())]


@register_learner("ranpac")
class RanPAC(AdapterLearner):
    """A ridge regression on randomly projected features (McDonnell et al., NeurIPS 2023).

    Adapters learn task 0 first. Each task then adds its images to G = HᵀH and Q = HᵀY, and solves
    W = (G + λI)⁻¹·Q, which is the regression on all images so far.
    """

    class Options(AdapterOptions):
        tuned_epoch: int = Field(
            20, ge=0, description="Epochs in which a ViT's adapters learn task 0; 0 skips them."
        )
        M: int = Field(10_000, ge=1, le=100_000, description="Width of the random projection.")
        ridge: PositiveFloat | None = Field(
            None, description="λ; null chooses it anew on a fifth of each task's images."
        )
        cosine: bool = Field(True, description="Rank by cos(h, w_c) as PILOT does, not by h·w_c.")

        def switched_off(self) -> dict[str, str]:
            unused = () if self.tuned_epoch else AdapterOptions.model_fields
            return super().switched_off() | dict.fromkeys(unused, "tuned_epoch is 0")

    backbone_suffix = "_adapter"
    ignored_keys = (*AdapterLearner.ignored_keys, "use_simplecil")
    fixed_keys = {"use_RP": True}
    trial_keys = AdapterLearner.trial_keys | {"M": 200}

    sums: Sums
    #: The λ of each task.
    ridges: list[float]

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return adam_as_adamw(super().translate_keys(values))

    def before_task(self) -> None:
        if self.task.index == 0:
            frozen = self.frozen_backbone()
            adapts = self.options.tuned_epoch and is_vit(frozen)
            backbone = self.new_adapters(TokenViT(frozen)) if adapts else frozen
            self.network = Network(backbone, ProjectedHead(frozen.feature_size, self.options.M))
            self.sums, self.ridges = {}, []
        self.network.head.add_classes(self.task.new)

    def phases(self) -> list[Phase]:
        regression, epochs = Phase.fit("regression", self.solve), self.options.tuned_epoch
        if self.task.index or not epochs:
            return [regression]
        if not hasattr(self, "tuning"):
            warn_of_input("Only a ViT takes adapters, so ranpac runs as with tuned_epoch 0.")
            return [regression]
        return [self.tuning_phase(self.options.schedule(epochs)), regression]

    def solve(self, data: TaskData) -> None:
        head, samples = self.network.head, data.new
        order = torch.randperm(len(samples))
        rows = head.project(features_of(self.network.backbone, samples)[order]).double()
        targets = F.one_hot(samples.labels[order], self.task.total).to(rows)
        add_rows(self.sums, rows, targets)
        self.ridges.append(self.options.ridge or self._chosen_ridge(rows, targets))
        weight = ridge_weights(self.sums, self.ridges[-1]).T
        if self.options.cosine:  # Rows of one length rank as cosines do.
            weight = F.normalize(weight, dim=1) * weight.norm(dim=1).mean()
        head.weight.copy_(weight)

    def _chosen_ridge(self, rows: Tensor, targets: Tensor) -> float:
        # Images of one class cannot show which λ tells classes apart.
        keep = self.ridges and targets.any(0).sum() == 1
        ridge = self.ridges[-1] if keep else best_ridge(rows, targets)
        trace = sum(float(s.diagonal(s.shape[1] - len(s)).sum()) for s in self.sums["gram"])
        return max(ridge, _RESOLUTION * trace)

    def feature_parts(self) -> list[Backbone]:
        return [self.network.backbone]

    def extra_results(self) -> dict[str, Any]:
        return super().extra_results() | {"ridge": self.ridges}
