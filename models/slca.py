"""Slow learner with classifier alignment."""

import copy
from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from ..convs import FrozenBackbone
from . import (
    Batch,
    Fit,
    MainOptions,
    Network,
    Phase,
    Schedule,
    TaskData,
    features_of,
    new_class_cross_entropy,
    register_learner,
    row_norms,
)
from .core.pretrained import PretrainedLearner, TaskHeads
from .parts.class_statistics import ClassStatistics, recency
from .parts.reference_keys import as_in_pilot, without_keys

#: Vectors that an epoch of the alignment draws for each class, and also its batch size.
_DRAWS = 256


@register_learner("slca")
class SLCA(PretrainedLearner):
    """Slow fine-tuning, then aligning the heads on drawn features (Zhang et al., ICCV 2023).

    The backbone and the new head learn by CE(z[K:], y − K). Then all heads learn on vectors from
    N(s_c·μ_c, Σ_c + 10⁻⁴·I), where s_c rises from 0.9 to 1 with the task of class c. Their loss is
    CE(z/(κ·ν), y), with ν the mean length of the heads' outputs. The next task starts from the
    heads as they were before that.
    """

    class Options(MainOptions):
        defaults = {"batch_size": 64, "epochs": 20, "milestones": [18]}
        defaults |= {"lrate": 0.01, "weight_decay": 5e-4}
        aliases = {"bcb_lrscale": "optimizer.backbone_lr_scale"}

        ca_epochs: int = Field(3, ge=0, description="Epochs of the alignment; 0 skips it.")
        ca_with_logit_norm: float = Field(0.1, description="κ; at 0 or below the loss is CE(z, y).")

        def switched_off(self) -> dict[str, str]:
            return {} if self.ca_epochs else {"ca_with_logit_norm": "ca_epochs is 0"}

    optimizer_defaults = {"backbone_lr_scale": 0.01}
    cflat_phases = ("initial", "main")

    unaligned: TaskHeads
    statistics: ClassStatistics

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = without_keys(values, "model_postfix", "save_before_ca")
        values = as_in_pilot(values, ca_with_logit_norm=0)
        section = dict(values.get("optimizer", {}))
        if section.get("backbone_lr_scale") != 0:
            return values
        del section["backbone_lr_scale"]
        return {"freeze_backbone": True} | values | {"optimizer": section}

    def before_task(self) -> None:
        if self.task.index == 0:
            backbone = self.new_backbone()
            backbone = self.frozen_backbone() if isinstance(backbone, FrozenBackbone) else backbone
            self.network, self.unaligned = Network(backbone, TaskHeads()), TaskHeads()
            self.statistics = ClassStatistics(backbone.feature_size, 0, full=True)
        self.unaligned.add(self.network.backbone.feature_size, self.task.new)
        self.network.head = copy.deepcopy(self.unaligned)
        self.statistics = self.statistics.grown(self.task.total)

    def phases(self) -> list[Phase | Fit]:
        options, task, head = self.options, self.task, self.network.head
        old_heads = list(head)[:-1] if task.first_taught else []
        name, schedule = "main" if task.index else "initial", options.main_schedule()
        learning = Phase(name, schedule, self.network, self.loss, frozen=old_heads)
        phases: list[Phase | Fit] = [learning, Phase.fit("statistics", self.measure)]
        if not (task.index and options.ca_epochs):
            return phases
        alignment = Phase(
            "alignment",
            Schedule(options.ca_epochs, options.lrate, options.weight_decay, _DRAWS, "cosine"),
            head,
            self.alignment_loss,
            expected_images=_DRAWS * task.total,
            features=self.draw,
            redraw=True,
        )
        return [*phases, alignment]

    def loss(self, batch: Batch) -> Tensor:
        return new_class_cross_entropy(self.network(batch.images).logits, batch.labels, self.task)

    def measure(self, data: TaskData) -> None:
        self.statistics.add(features_of(self.network.backbone, data.new), data.new.labels)
        self.unaligned.load_state_dict(self.network.head.state_dict())

    def draw(self, data: TaskData) -> tuple[Tensor, Tensor]:
        heads: Any = self.unaligned
        homes = [task for task, head in enumerate(heads) for _ in head.bias]
        return self.statistics.draw(_DRAWS, 1e-4, recency(homes))

    def alignment_loss(self, batch: Batch) -> Tensor:
        outputs = [head(batch.images) for head in self.network.head]
        logits, kappa = torch.cat(outputs, 1), self.options.ca_with_logit_norm
        if kappa > 0:
            length = torch.stack([row_norms(output) for output in outputs]).mean(0) + 1e-7
            logits = logits / (kappa * length[:, None])
        return F.cross_entropy(logits, batch.labels)
