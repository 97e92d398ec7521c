"""FOSTER."""

import copy
from typing import Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from . import (
    Batch,
    Branches,
    CosineOptions,
    Epochs,
    ExemplarLearner,
    LinearHead,
    MemoryOptions,
    Network,
    Phase,
    Samples,
    TaskData,
    Temperature,
    Weight,
    distillation,
    frozen_copy,
    named_sum,
    register_learner,
)


def class_weights(counts: Tensor, beta: float) -> Tensor:
    """w_c ∝ (1 − β)/(1 − β^n_c), scaled to mean 1 (Cui et al., CVPR 2019)."""
    weights = (1 - beta) / (1 - beta**counts)
    return weights / weights.mean()


def balanced_target(logits: Tensor, weights: Tensor, temperature: float) -> Tensor:
    """q ∝ w ⊙ softmax(z/τ)."""
    return (logits / temperature + weights.log()).softmax(1)


@register_learner("foster")
class FOSTER(ExemplarLearner):
    """Feature boosting, then compression into one backbone (Wang et al., ECCV 2022).

    Boosting: L = CE(z ⊘ w(β₁), y) + CE(z_fe, y) + λ_okd·KD(z[:K], z′), beside a frozen backbone.
    Compression: L = −Σ q·log softmax(z_student/τ), with q ∝ w(β₂) ⊙ softmax(z/τ).
    """

    class Options(CosineOptions, MemoryOptions):
        defaults = {"fixed_memory": True}

        boosting_epochs: Epochs = Field(170, description="Epochs of boosting.")
        compression_epochs: Epochs = Field(130, description="Epochs of compression.")
        compression_weight_decay: Weight = Field(0.0, description="Weight decay of compression.")
        beta1: float = Field(0.96, ge=0, lt=1, description="β of the class weights in boosting.")
        beta2: float = Field(0.97, ge=0, lt=1, description="β of the class weights in compression.")
        lambda_okd: Weight = Field(1.0, description="Weight of distillation in boosting.")
        T: Temperature = 2.0
        oofc: Literal["ft", "az"] = Field(
            "ft", description='"az" holds the weights from old features to new classes at zero.'
        )
        is_teacher_wa: bool = Field(False, description="Align the boosted head's weights.")
        is_student_wa: bool = Field(False, description="Align the student head's weights.")
        wa_value: PositiveFloat = Field(1.0, description="Alignment also scales by this^(K/N).")

        def switched_off(self) -> dict[str, str]:
            aligns = self.is_teacher_wa or self.is_student_wa
            return {} if aligns else {"wa_value": "is_teacher_wa and is_student_wa are false"}

    cflat_phases = ("boosting",)
    optimizer_defaults = {"rho": 0.02}  # As in the FLAD paper.

    def grow(self) -> None:
        previous = self.network if self.task.index == 1 else self.student
        total, width = self.task.total, previous.backbone.feature_size
        self.teacher = frozen_copy(previous)
        both = Branches(nn.Identity(), [self.teacher.backbone, copy.deepcopy(previous.backbone)])
        self.network = Network(both, previous.head.grown(total, 2 * width))
        self.network.auxiliary = LinearHead(width, total)
        if self.options.oofc == "az":
            self.network.head.weight.mul_(self._head_mask())
        student = Network(copy.deepcopy(previous.backbone), previous.head.grown(total))
        self.student: Network = student
        self.class_counts = torch.ones(total)

    def phases(self) -> list[Phase]:
        options = self.options
        if self.task.index == 0:
            return [self.usual_phase()]
        masks = {self.network.head.weight: self._head_mask()} if options.oofc == "az" else {}
        boosting = Phase(
            "boosting",
            options.cosine(options.boosting_epochs),
            self.network,
            self.boosting_loss,
            constants=lambda batch: self.teacher(batch.images)[:2],
            samples=self.counted_samples,
            frozen=[self.teacher.backbone],
            gradient_masks=masks,
            after=lambda: self._align(self.network, options.is_teacher_wa),
        )
        compression = Phase(
            "compression",
            options.cosine(
                options.compression_epochs, weight_decay=options.compression_weight_decay
            ),
            self.student,
            self.compression_loss,
            constants=self.compression_target,
            after=lambda: self._align(self.student, options.is_student_wa),
        )
        return [boosting, compression]

    def counted_samples(self, data: TaskData) -> Samples:
        """Return the usual samples, and count each class's images for the class weights."""
        self.class_counts = data.new.labels.bincount(minlength=self.task.total).float()
        self.class_counts[: self.task.known] += self.exemplar_quota(self.task.known)
        return self.training_samples(data)

    def boosting_loss(self, batch: Batch) -> Tensor:
        old_logits, old_features = batch.constants
        assert isinstance(self.network.backbone, Branches)
        features = self.network.backbone.branches[1](batch.images)
        logits = self.network.head(torch.cat([old_features, features], 1))
        weights = class_weights(self.class_counts, self.options.beta1)
        return named_sum(
            classification=F.cross_entropy(logits / weights, batch.labels),
            auxiliary=F.cross_entropy(self.network.auxiliary(features), batch.labels),
            distillation=self.options.lambda_okd * distillation(logits, old_logits, self.options.T),
        )

    def compression_target(self, batch: Batch) -> Tensor:
        weights = class_weights(self.class_counts, self.options.beta2)
        return balanced_target(self.network(batch.images).logits, weights, self.options.T)

    def compression_loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.student(batch.images).logits / self.options.T, batch.constants)

    def other_networks(self) -> dict[str, nn.Module]:
        return {"student": self.student if self.task.index else self.network}

    def _head_mask(self) -> Tensor:
        mask = torch.ones_like(self.network.head.weight)
        mask[self.task.known :, : self.teacher.backbone.feature_size] = 0
        return mask

    def _align(self, network: Network, wanted: bool) -> None:
        if wanted and self.task.new:
            factor = self.options.wa_value ** (self.task.known / self.task.new)
            network.head.align(self.task.known, factor)
