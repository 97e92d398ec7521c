"""Adapt and merge, by fine-tuning."""

import copy
from typing import Any

from pydantic import Field
from torch import Tensor, nn

from ..convs import Backbone
from . import (
    Batch,
    Branches,
    Epochs,
    Fit,
    Learner,
    LearnerOptions,
    LearningRate,
    Network,
    Phase,
    PrototypeHead,
    ScaledCosineHead,
    Schedule,
    TaskData,
    Weight,
    features_of,
    new_class_cross_entropy,
    register_learner,
)
from .parts.reference_keys import adam_as_adamw, as_in_pilot, is_pilots, without_keys


@register_learner("aper_finetune")
class APERFinetune(Learner):
    """Prototypes on the joined features of two frozen backbones (Zhou et al., IJCV 2024).

    Backbone A learns task 0, which stands in for pretraining. B is a copy of it, tuned on task 1.
    The answer is argmax_c cos([f_A, f_B], μ_c), where a class of task 0 has μ_c = [μ_A, μ_A].
    With `start_pretrained`, A does not learn, and B is tuned on task 0.
    """

    class Options(LearnerOptions):
        trained_epoch: Epochs = Field(200, description="Epochs of the first task.")
        init_lr: LearningRate = Field(0.01, description="Their first rate, on a cosine schedule.")
        init_weight_decay: Weight = Field(0.05, description="Weight decay of the first task.")
        tuned_epoch: Epochs = Field(20, description="Epochs of the second task.")
        finetune_lr: LearningRate = Field(0.005, description="Their first rate, on a cosine.")
        weight_decay: Weight = Field(0.05, description="Weight decay of the second task.")
        min_lr: Weight = Field(1e-8, description="The rate at which both schedules end.")
        start_pretrained: bool = Field(False, description="Tune a copy in task 0, as PILOT does.")

        def switched_off(self) -> dict[str, str]:
            unread = (
                ("trained_epoch", "init_lr", "init_weight_decay") if self.start_pretrained else ()
            )
            return dict.fromkeys(unread, "start_pretrained is true")

        def cosine(self, epochs: int, lr: float, decay: float) -> Schedule:
            return Schedule(epochs, lr, decay, self.batch_size, "cosine", min_lr=self.min_lr)

    default_backbone = "cosine_resnet32"
    listed_under = "a frozen backbone"

    #: While it is tuned, backbone B under a head that only its training uses.
    tuned: Network | None

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        if is_pilots(values):
            values = without_keys(values, "ffn_num", "vpt_type", "prompt_token_num")
        return as_in_pilot(values, start_pretrained=True)

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        if is_pilots(values) and "init_lr" in values:
            values = {"finetune_lr": values["init_lr"]} | values
            del values["init_lr"]
        return adam_as_adamw(values)

    def before_task(self) -> None:
        super().before_task()
        if self.task.index == 0 and self.options.start_pretrained:
            self.add_copy()

    def new_head(self, features: int) -> nn.Module:
        return PrototypeHead(features, self.task.total)

    def grow(self) -> None:
        if self.task.index == 1 and not self.options.start_pretrained:
            self.add_copy()
        else:
            self.tuned = None
            super().grow()

    def add_copy(self) -> None:
        first, head = self.network.backbone, self.network.head
        width = first.feature_size
        self.tuned = Network(copy.deepcopy(first), ScaledCosineHead(width, self.task.total))
        self.network.backbone = Branches(nn.Identity(), [first, self.tuned.backbone])
        self.network.head = head.grown(self.task.total, 2 * width)
        self.network.head.weight[: self.task.known, width:] = head.weight[: self.task.known]

    def phases(self) -> list[Phase | Fit]:
        options, prototypes = self.options, Phase.fit("prototypes", self.imprint)
        if self.task.index == 0 and not options.start_pretrained:
            first = options.trained_epoch, options.init_lr, options.init_weight_decay
            return [Phase("initial", options.cosine(*first), self.network), prototypes]
        if self.tuned:
            second = options.tuned_epoch, options.finetune_lr, options.weight_decay
            name = "main" if self.task.index else "initial"
            return [Phase(name, options.cosine(*second), self.tuned, self.loss), prototypes]
        return [prototypes]

    def loss(self, batch: Batch) -> Tensor:
        assert self.tuned
        return new_class_cross_entropy(self.tuned(batch.images).logits, batch.labels, self.task)

    def imprint(self, data: TaskData) -> None:
        self.network.head.imprint(features_of(self.network.backbone, data.new), data.new.labels)
        self.network.head.sigma.fill_(1)

    def feature_parts(self) -> list[Backbone]:
        return [self.network.backbone]
