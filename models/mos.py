"""Model surgery."""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from ..convs.vit import TokenViT
from . import (
    Batch,
    Epochs,
    Fit,
    LearningRate,
    Network,
    Phase,
    Schedule,
    StepContext,
    TaskData,
    Weight,
    features_of,
    named_sum,
    new_class_cross_entropy,
    register_learner,
)
from .core.pretrained import PretrainedLearner
from .parts.adapters import AdaptedViT, AdapterOptions
from .parts.class_statistics import ClassStatistics
from .parts.reference_keys import as_in_pilot, without_keys
from .parts.retrieval import Retrieval


@register_learner("mos")
class MOS(PretrainedLearner):
    """Adapters that stay near the earlier ones, retrieved for each image (Sun et al., AAAI 2025).

    L = CE(z[K:], y − K) + λ·CE(X·Xᵀ/0.8, I), where X stacks the old means and the batch's features.
    After each step A ← (1 − m)·A + m·Ā, with Ā the mean of the earlier tasks' adapters. The head
    is then aligned on vectors from N(μ_c, Σ_c + 10⁻⁴·I). `Retrieval` says how it answers.
    """

    class Options(AdapterOptions):
        defaults = {"init_lr": 0.03, "ffn_num": 16}

        tuned_epoch: Epochs = Field(20, description="Epochs of each task.")
        reg: Weight = Field(0.1, description="λ, the weight of the term that separates features.")
        adapter_momentum: float = Field(0.1, ge=0, le=1, description="m, the strength of a pull.")
        pull_in_passes: bool = Field(
            False, description="Also pull before each block, as PILOT does."
        )
        ensemble: bool = Field(True, description="Add the first adapters' vote by prototypes.")
        crct_epochs: int = Field(30, ge=0, description="Epochs of the alignment; 0 skips it.")
        ca_lr: LearningRate = Field(0.005, description="Its first rate.")
        ca_storage_efficient_method: Literal["covariance", "variance"] = Field(
            "covariance", description="Keep all of each class's covariance, or its diagonal."
        )

    trial_keys = PretrainedLearner.trial_keys | {"ffn_num": 4, "tuned_epoch": 200}
    cflat_phases = ("initial", "main")
    needs_new_classes = "it picks an image's adapters by the task that brought its class"

    network: Retrieval
    #: The working adapters, under the network's head.
    tuning: Network
    statistics: ClassStatistics
    #: Each task's adapters as its training left them, as (tasks, blocks, numbers).
    trained: list[Tensor]

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        unread = "ca_storage_efficient_method_choices", "n_centroids", "M"
        fixed = {"drop": 0, "drop_path": 0, "reinit_optimizer": True}
        values = without_keys(values, *unread, fixed=fixed)
        return as_in_pilot(values, pull_in_passes=True)

    def before_task(self) -> None:
        options = self.options
        if self.task.index == 0:
            vit = TokenViT(self.frozen_backbone())
            self.network, self.trained = Retrieval(vit, options.ffn_num, options.ensemble), []
            self.tuning = Network(AdaptedViT(vit, options.ffn_num), self.network.head)
            full = options.ca_storage_efficient_method == "covariance"
            self.statistics = ClassStatistics(vit.feature_size, 0, full)
        self.network.add_task(self.task.new)
        self.statistics = self.statistics.grown(self.task.total)

    def phases(self) -> list[Phase | Fit]:
        options, head, hooks = self.options, self.network.head, dict[str, Any]()
        if self.task.index and options.adapter_momentum:
            hooks = {
                "after_step": lambda _: self.pull([1] * len(self.adapters)),
                "relative_cost": 1,
            }
            if options.pull_in_passes:
                hooks |= {"before_step": self.pull_early, "direction": self.pull_late}
        groups: Any = [{"params": self.adapters.parameters()}]
        groups += [{"params": head.parameters(), "lr": 0.1 * options.init_lr}]
        name, schedule = (
            "main" if self.task.index else "initial",
            options.schedule(options.tuned_epoch),
        )
        learning = Phase(
            name,
            schedule,
            self.tuning,
            self.loss,
            groups=groups,
            whole_batch=options.reg > 0,
            **hooks,
        )
        phases: list[Phase | Fit] = [learning, Phase.fit("statistics", self.measure)]
        if not (self.task.index and options.crct_epochs):
            return phases
        count = 5 * options.batch_size
        alignment = Phase(
            "alignment",
            Schedule(options.crct_epochs, options.ca_lr, options.weight_decay, count, "cosine"),
            head,
            expected_images=count * self.task.total,
            features=lambda _: self.statistics.draw(count, 1e-4),
            redraw=True,
        )
        return [*phases, alignment]

    def loss(self, batch: Batch) -> Tensor:
        logits, features, _ = self.tuning(batch.images)
        rows = torch.cat([self.statistics.means[: self.task.known], features])
        apart = -(rows @ rows.T / 0.8).log_softmax(1).diagonal().mean()
        classification = new_class_cross_entropy(logits, batch.labels, self.task)
        return named_sum(classification=classification, separation=self.options.reg * apart)

    @property
    def adapters(self) -> nn.ModuleList:
        assert isinstance(self.tuning.backbone, AdaptedViT)
        return self.tuning.backbone.adapters

    def pull(self, times: list[float]) -> None:
        """Pull each block's adapter so many times."""
        means = torch.stack(self.trained[: self.task.index]).mean(0)
        for adapter, mean, count in zip(self.adapters, means, times, strict=True):
            own = list(adapter.parameters())
            for parameter, target in zip(own, mean.split([p.numel() for p in own]), strict=True):
                share = 1 - (1 - self.options.adapter_momentum) ** count
                parameter.lerp_(target.view_as(parameter), share)

    def pull_early(self, step: StepContext) -> None:
        self.pull([*range(1, len(self.adapters) + 1)])

    def pull_late(self, direction: Tensor, batch: Batch) -> Tensor:
        self.pull([*reversed(range(len(self.adapters)))])
        return direction

    def measure(self, data: TaskData) -> None:
        def current() -> Tensor:
            return torch.stack([parameters_to_vector(each.parameters()) for each in self.adapters])

        self.trained.append(current())
        if self.task.index and self.options.pull_in_passes:  # PILOT's passes go on pulling.
            self.pull([torch.inf] * len(self.adapters))
        self.network.backbone.kept[-1] = current()
        self.statistics.add(features_of(self.tuning.backbone, data.new), data.new.labels)
        self.network.prototypes.imprint(
            features_of(self.network.backbone, data.new), data.new.labels
        )
