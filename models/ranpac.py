"""Random projections and a ridge regression."""

from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from ..convs import Backbone
from ..convs.vit import TokenViT, is_vit
from ..utils.logs import warn_of_input
from . import Fit, Network, Phase, TaskData, features_of, register_learner
from .parts.adapters import AdapterLearner, AdapterOptions
from .parts.exact import exact_product
from .parts.reference_keys import adam_as_adamw, as_in_pilot, without_keys
from .parts.ridge import Rows, Sums, add_rows, best_ridge, require_room, ridge_weights, trace

#: A λ below this share of trace(G) would be lost in float64's rounding.
_RESOLUTION = 1e-13
#: The regression's outputs lie about between 0 and 1, too close for a softmax to tell apart.
_SCALE = 10.0
#: The usual λ as a share of the mean of ‖h‖², and the images from which on a search is sound.
_USUAL_SHARE, _LARGE_TASK = 0.2, 1000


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
        return F.relu(exact_product(features, self.projection))

    def forward(self, features: Tensor) -> Tensor:
        return _SCALE * exact_product(self.project(features), self.weight.T)


@register_learner("ranpac")
class RanPAC(AdapterLearner):
    """A ridge regression on randomly projected features (McDonnell et al., NeurIPS 2023).

    Adapters learn task 0 first. Each task then adds its images to G = HᵀH and Q = HᵀY, and solves
    W = (G + λI)⁻¹·Q, which is the regression on all images so far.
    """

    class Options(AdapterOptions):
        former_defaults = {"ridge": None}

        tuned_epoch: int = Field(
            20, ge=0, description="Epochs in which a ViT's adapters learn task 0; 0 skips them."
        )
        M: int = Field(10_000, ge=1, le=100_000, description="Width of the random projection.")
        ridge: PositiveFloat | Literal["auto"] | None = Field(
            "auto",
            description="λ. null chooses it on a fifth of each task's images, as PILOT does. auto "
            "does so in large tasks only, and otherwise takes a fifth of the mean of ‖h‖².",
        )
        balance_classes: bool = Field(False, description="Give each class the same weight.")
        cosine: bool = Field(True, description="Rank by cos(h, w_c) as PILOT does, not by h·w_c.")

        def switched_off(self) -> dict[str, str]:
            unused = () if self.tuned_epoch else AdapterOptions.model_fields
            return super().switched_off() | dict.fromkeys(unused, "tuned_epoch is 0")

    trial_keys = AdapterLearner.trial_keys | {"M": 200}

    sums: Sums
    #: The λ of each task.
    ridges: list[float]
    class_sizes: list[int]
    usual_size: float

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = super().translate_keys(values)
        values = without_keys(values, "use_simplecil", fixed={"use_RP": True})
        return as_in_pilot(values, ridge=None)

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        return adam_as_adamw(values)

    def before_task(self) -> None:
        if self.task.index == 0:
            frozen = self.frozen_backbone()
            adapts = self.options.tuned_epoch and is_vit(frozen)
            backbone = self.new_adapters(TokenViT(frozen)) if adapts else frozen
            self.network = Network(backbone, ProjectedHead(frozen.feature_size, self.options.M))
            self.sums, self.ridges, self.class_sizes, self.usual_size = {}, [], [], 0.0
        self.network.head.add_classes(self.task.new)

    def phases(self) -> list[Phase | Fit]:
        require_room("M", self.options.M)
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
        features = features_of(self.network.backbone, samples)[order]
        targets = F.one_hot(samples.labels[order], self.task.total).to(features.device).double()
        roots = (targets @ self._class_weights(targets)).sqrt()[:, None]

        def rows(part: slice) -> tuple[Tensor, Tensor]:
            return head.project(features[part]).double() * roots[part], targets[part] * roots[part]

        for batch in Rows(rows, len(samples)).batches():
            add_rows(self.sums, *batch)
        self.ridges.append(self._ridge(Rows(rows, len(samples)), int(targets.any(0).sum())))
        weight = ridge_weights(self.sums, self.ridges[-1]).T
        if self.options.cosine:  # Rows of one length rank as cosines do.
            weight = F.normalize(weight, dim=1) * weight.norm(dim=1).mean()
        head.weight.copy_(weight)

    def _class_weights(self, targets: Tensor) -> Tensor:
        """Count the images. A balanced class weighs as much as one of the first task's size."""
        sizes = targets.sum(0)
        sizes[: len(self.class_sizes)] += sizes.new_tensor(self.class_sizes)
        self.class_sizes = sizes.long().tolist()
        self.usual_size = self.usual_size or float(sizes[sizes > 0].mean())
        balanced = self.usual_size / sizes.clamp_min(1)
        return balanced if self.options.balance_classes else torch.ones_like(sizes)

    def _ridge(self, rows: Rows, classes: int) -> float:
        setting, total = self.options.ridge, trace(self.sums)
        if setting is None:
            # Images of one class cannot show which λ tells classes apart.
            ridge = self.ridges[-1] if self.ridges and classes == 1 else best_ridge(rows)
            return max(ridge, _RESOLUTION * total)
        if setting != "auto":
            return float(setting)
        # A class that an earlier release learned was not counted.
        sizes = [size or self.usual_size for size in self.class_sizes]
        # Images that weigh more bring more noise, so under balanced classes λ rises with Σ 1/n.
        rarity = sum(1 / size for size in sizes) / len(sizes) ** 2
        usual = _USUAL_SHARE * total * (rarity if self.options.balance_classes else 1 / sum(sizes))
        # On a small or easy task the search finds a λ near 0, which later tasks cannot bear.
        found = best_ridge(rows) if classes > 1 and rows.count >= _LARGE_TASK else 0
        return found if found >= usual / 40 else usual

    def feature_parts(self) -> list[Backbone]:
        return [self.network.backbone]

    def extra_results(self) -> dict[str, Any]:
        return super().extra_results() | {"ridge": self.ridges}
