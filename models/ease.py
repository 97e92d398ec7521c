"""Expandable subspace ensemble."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ..convs import Backbone
from ..convs.vit import TokenViT
from ..utils.logs import warn_of_input
from . import (
    Branches,
    Epochs,
    Fit,
    Network,
    Phase,
    TaskData,
    Weight,
    cosines,
    features_of,
    register_learner,
)
from .core.options import IS_RATE
from .core.pretrained import COSINE_SCALE
from .parts.adapters import AdapterLearner, AdapterOptions
from .parts.prototypes import pool_means
from .parts.reference_keys import is_pilots, without_keys


class SubspaceHead(nn.Module):
    """z_c = Σ_j w_cj·cos(f_j, p_cj) over the subspaces j, or without weights one cosine of all."""

    #: p, as (classes, subspaces, features).
    prototypes: Tensor
    #: How many images each prototype is the mean of; 0 if it was not measured.
    counts: Tensor
    weights: Tensor | None

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("prototypes", torch.zeros(0, 0, features))
        self.register_buffer("counts", torch.zeros(0, 0))
        self.register_buffer("weights", None)
        #: The subspace of the task that brought each class.
        self.homes: list[int] = []

    def grow(self, classes: int, subspaces: int) -> None:
        added = (0, subspaces - self.counts.shape[1], 0, classes)
        self.prototypes = F.pad(self.prototypes, (0, 0, *added))
        self.counts = F.pad(self.counts, added)
        self.homes += [subspaces - 1] * classes

    def imprint(self, subspace: int, features: Tensor, labels: Tensor) -> None:
        pool_means(self.prototypes[:, subspace], self.counts[:, subspace], features, labels)

    def synthesise(self, subspace: int) -> None:
        """Set p_cj = Σ_n softmax_n(cos(p_ci, p_ni))·p_nj where it is not measured.

        Here i is the home of class c, and n runs over the classes measured in both i and j.
        """
        p, measured = self.prototypes, self.counts > 0
        homes = torch.tensor(self.homes, device=p.device)
        for home in {home for home in self.homes if home < subspace}:
            missing = (homes == home) & ~measured[:, subspace]
            known = p[measured[:, home] & measured[:, subspace]]
            shares = cosines(p[missing, home], known[:, home]).softmax(1)
            p[missing, subspace] = shares @ known[:, subspace]

    def forward(self, features: Tensor) -> Tensor:
        if self.weights is None:
            return COSINE_SCALE * cosines(features, self.prototypes.flatten(1))
        units = F.normalize(features.unflatten(1, self.prototypes.shape[1:]), dim=2)
        weighted = F.normalize(self.prototypes, dim=2) * self.weights[:, :, None]
        return COSINE_SCALE * F.linear(units.flatten(1), weighted.flatten(1))


@register_learner("ease")
class EASE(AdapterLearner):
    """New adapters for each task, and prototypes under all of them (Zhou et al., CVPR 2024).

    With f_j the feature under task j's adapters, a class c of task i scores
    cos(f_i, p_ci) + (α/t)·Σ_{j≠i} cos(f_j, p_cj). An old class has no images left for newer
    adapters, so its prototypes there are mixed from those of the classes that resemble it.
    """

    class Options(AdapterOptions):
        defaults = {"init_lr": 0.025}

        init_epochs: Epochs = Field(20, description="Epochs of the first task.")
        later_epochs: int = Field(0, ge=0, description="Those of later tasks; 0 is the same.")
        later_lr: Annotated[Weight, IS_RATE] = Field(0.0, description="Their rate; 0 is the same.")
        alpha: Weight = Field(0.1, description="α, the weight of the other tasks' subspaces.")
        use_reweight: bool = Field(True, description="False takes one cosine over all subspaces.")
        recalc_sim: bool = Field(True, description="Mix all missing prototypes anew in each task.")
        use_diagonal: bool = Field(False, description="Keep only each class's own subspace.")
        use_init_ptm: bool = Field(False, description="Add the ViT without adapters as a subspace.")
        beta: Weight = Field(0.0, description="The weight of that subspace.")
        use_old_data: bool = Field(
            False, description="Measure old classes on all their images, as an upper bound."
        )

        def switched_off(self) -> dict[str, str]:
            reasons = super().switched_off()
            if not self.use_init_ptm:
                reasons["beta"] = "use_init_ptm is false"
            if not self.use_reweight:
                reasons |= dict.fromkeys(("alpha", "beta"), "use_reweight is false")
            if self.use_diagonal or self.use_old_data:
                reasons["recalc_sim"] = "use_diagonal or use_old_data leaves nothing to mix"
            return reasons

    needs_new_classes = "it scores a class under the adapters of the task that brought it"

    vit: TokenViT

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        unread = is_pilots(values) and values.get("init_cls") == values.get("increment")
        fixed = {"moni_adam": False, "adapter_num": -1}
        values = without_keys(super().translate_keys(values), fixed=fixed)
        for key in ("later_epochs", "later_lr") if unread else ():
            if values.pop(key, 0) not in (0, values.get(key.replace("later", "init"))):
                warn_of_input(f"As in PILOT, {key} has no effect while init_cls equals increment.")
        return values

    @property
    def reads_old_data(self) -> bool:
        return bool(self.options.use_old_data)

    def before_task(self) -> None:
        options, task = self.options, self.task
        if task.index == 0:
            self.vit = TokenViT(self.frozen_backbone())
        earlier = (
            self.feature_parts() if task.index else ([self.vit] if options.use_init_ptm else [])
        )
        parts = [*earlier, self.new_adapters(self.vit)]
        head = self.network.head if task.index else SubspaceHead(self.vit.feature_size)
        head.grow(task.new, len(parts))
        if options.use_reweight:
            head.weights = torch.full(head.counts.shape, options.alpha / max(1, task.index))
            head.weights[range(task.total), head.homes] = 1
            head.weights[:, : int(options.use_init_ptm)] = options.beta
        self.network = Network(Branches(nn.Identity(), parts), head)

    def phases(self) -> list[Phase | Fit]:
        options = self.options
        epochs, lr = (options.later_epochs, options.later_lr) if self.task.index else (0, 0)
        schedule = options.schedule(epochs or options.init_epochs, lr)
        return [self.tuning_phase(schedule), Phase.fit("prototypes", self.imprint)]

    def imprint(self, data: TaskData) -> None:
        options, head, parts = self.options, self.network.head, self.feature_parts()
        newest = len(parts) - 1
        for subspace, part in enumerate(parts):
            samples = data.seen if options.use_old_data and subspace == newest else data.new
            if not options.use_diagonal or subspace == newest or part is self.vit:
                head.imprint(subspace, features_of(part, samples), samples.labels)
        if not options.use_diagonal:
            for subspace in range(len(parts)) if options.recalc_sim else [newest]:
                head.synthesise(subspace)

    def feature_parts(self) -> list[Backbone]:
        joined: Any = self.network.backbone
        return list(joined.branches)
