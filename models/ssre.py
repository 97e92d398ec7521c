"""Self-sustaining representation expansion."""

from typing import Any

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from ..convs.rep_resnet import AdaptedConvNorm
from . import Batch, InputError, Phase, TaskData, cosines, named_sum, register_learner, row_norms
from .parts.prototype_replay import PrototypeLearner, PrototypeOptions
from .parts.reference_keys import without_keys

AS_IN_PYCIL = {"strongly_augmented_tasks": [1]}


@register_learner("ssre")
class SSRE(PrototypeLearner):
    """Each task trains side branches, then merges them into the backbone (Zhu et al., CVPR 2022).

    An image that resembles an old class keeps its features, and others learn their label. With
    m = max_c cos(f, μ_c) over the old classes, held constant,
    L = mean (1 − m)·CE_κ(z, y) + λ_fkd·Σ m·‖f − f′‖ + λ_proto·CE_κ(head(μ_c), c).
    """

    class Options(PrototypeOptions):
        defaults = {"lambda_fkd": 1.0, "weight_decay": 5e-4}
        former_defaults = AS_IN_PYCIL

        init_batch_size: int = Field(64, ge=1, description="Images per step in the first task.")
        strongly_augmented_tasks: list[NonNegativeInt] = Field(
            [0], description="The tasks, counted from 0, that add AutoAugment and Cutout."
        )

    default_backbone = "resnet18_rep"
    needs_new_classes = "an image that resembles an old class does not learn its label"
    trial_keys = {"convnet_type": "resnet8_rep", "init_batch_size": 16, "lambda_fkd": 0.01}
    trial_keys |= {"strongly_augmented_tasks": []}

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return without_keys(values, "mode", "threshold")

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        return AS_IN_PYCIL | values

    def adapted_layers(self) -> list[AdaptedConvNorm]:
        layers = [m for m in self.network.backbone.modules() if isinstance(m, AdaptedConvNorm)]
        if not layers:
            raise InputError("it needs a backbone with adapters: resnet18_rep, resnet32_rep, ….")
        return layers

    def phases(self) -> list[Phase]:
        options, network = self.options, self.network
        strong = self.task.index in options.strongly_augmented_tasks
        added = ("autoaugment", "cutout") if strong else ()
        adapters = [p for layer in self.adapted_layers() for p in layer.adapter.parameters()]
        if self.task.index == 0:
            schedule = options.schedule(options.init_batch_size)
            return [Phase("initial", schedule, network, self.initial_loss, augmentations=added)]
        main = Phase(
            "main",
            options.schedule(),
            network,
            self.loss,
            self.constants,
            groups=[{"params": [*adapters, *network.head.parameters()]}],
            train_mode=False,
            augmentations=added,
            whole_batch=True,
        )
        return [main]

    def initial_loss(self, batch: Batch) -> Tensor:
        return self.cross_entropy(self.network(batch.images).logits, batch.labels)

    def constants(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the old features, and the old classes to rehearse."""
        # The teacher must round as the network does: the slope of ‖f − f′‖ is 0 only if f = f′.
        with torch.enable_grad():
            old_features = self.teacher.backbone(batch.images)
        return old_features, self.draw_old_classes(self.options.batch_size)

    def loss(self, batch: Batch) -> Tensor:
        (old_features, old), means = batch.constants, self.statistics.means
        logits, features, _ = self.network(batch.images)
        familiar = cosines(features.detach(), means[: self.task.known]).amax(1)
        learned = (1 - familiar) * self.cross_entropy(logits, batch.labels, "none")
        kept = familiar * row_norms(features - old_features)
        rehearsed = self.cross_entropy(self.network.head(means[old]), old)
        return named_sum(
            classification=learned.mean(),
            features=self.options.lambda_fkd * kept.sum(),
            prototypes=self.options.lambda_proto * rehearsed,
        )

    def after_task(self, data: TaskData) -> None:
        super().after_task(data)
        for layer in self.adapted_layers():
            layer.merge()
