"""Networks that gain a branch with every task."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...convs import Backbone, FrozenBackbone, LinearHead
from ...utils.data.samples import Batch
from ...utils.errors import InputError
from .exemplars import ExemplarLearner
from .network import copy_module
from .phase import Phase
from .step import named_sum
from .task_data import TaskData


class Branches(Backbone):
    """A shared trunk under several branches, whose features are joined oldest first."""

    def __init__(self, trunk: nn.Module, branches: Sequence[Backbone]) -> None:
        super().__init__()
        if isinstance(branches[-1], FrozenBackbone):
            raise InputError("freeze_backbone: this learner works by training a new branch.")
        self.trunk, self.branches = trunk, nn.ModuleList(branches)
        self.feature_size = sum(branch.feature_size for branch in branches)

    def forward(self, images: Tensor) -> Tensor:
        shared = self.trunk(images)
        return torch.cat([branch(shared) for branch in self.branches], 1)


class ExpandingLearner(ExemplarLearner):
    """L = CE(z, y) + α·CE(z_aux, y_aux), then weight alignment (Yan et al., CVPR 2021).

    Each new branch is a copy of the last. The auxiliary head reads it alone, with one class for
    everything old.
    """

    def divide(self, backbone: Backbone) -> tuple[nn.Module, Backbone]:
        """Return the part of the backbone that is shared, and the part that is copied."""
        return nn.Identity(), backbone

    def policy(self) -> tuple[bool, bool, float]:
        """Return whether the trunk trains, whether old branches train, and α."""
        return False, False, 1.0

    def before_task(self) -> None:
        super().before_task()
        if self.task.index == 0:
            trunk, branch = self.divide(self.network.backbone)
            self.network.backbone = Branches(trunk, [branch])

    def grow(self) -> None:
        trunk, branches = self._parts()
        self.network.backbone = Branches(trunk, [*branches, copy_module(branches[-1])])
        width = self.network.backbone.feature_size
        self.network.head = self.network.head.grown(self.task.total, width)
        self.network.auxiliary = LinearHead(branches[-1].feature_size, self.task.new + 1)

    def phases(self) -> list[Phase]:
        if self.task.index == 0:
            return [self.usual_phase()]
        (trunk, branches), (train_trunk, train_old, _) = self._parts(), self.policy()
        frozen = ([] if train_trunk else [trunk]) + ([] if train_old else branches[:-1])
        schedule = self.options.main_schedule()
        return [Phase("main", schedule, self.network, self.loss, self.constants, frozen=frozen)]

    def constants(self, batch: Batch) -> tuple[Tensor | None, list[Tensor]]:
        """Return the trunk's output and the old branches' features, as far as they are fixed."""
        (trunk, branches), (train_trunk, train_old, _) = self._parts(), self.policy()
        if train_trunk:
            return None, []  # Gradients reach the trunk through the frozen branches.
        shared = trunk(batch.images)
        return shared, [] if train_old else [branch(shared) for branch in branches[:-1]]

    def loss(self, batch: Batch) -> Tensor:
        (trunk, branches), (shared, fixed) = self._parts(), batch.constants
        shared = trunk(batch.images) if shared is None else shared
        features = fixed + [branch(shared) for branch in branches[len(fixed) :]]
        main = F.cross_entropy(self.network.head(torch.cat(features, 1)), batch.labels)
        old_or_new = (batch.labels - self.task.known + 1).clamp_min(0)
        auxiliary = F.cross_entropy(self.network.auxiliary(features[-1]), old_or_new)
        return named_sum(classification=main, auxiliary=self.policy()[2] * auxiliary)

    def after_task(self, data: TaskData) -> None:
        if self.task.index > 0:
            self.network.head.align_rows(data.new.labels)

    def _parts(self) -> tuple[nn.Module, list[Any]]:
        backbone = self.network.backbone
        assert isinstance(backbone, Branches)
        return backbone.trunk, list(backbone.branches)
