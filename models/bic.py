"""Bias correction."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from . import (
    Batch,
    ExemplarLearner,
    InputError,
    LinearHead,
    MainOptions,
    MemoryOptions,
    Phase,
    Samples,
    TaskData,
    Temperature,
    distillation,
    register_learner,
)

AS_IN_PYCIL = {"double_softmax": True}


class CorrectedHead(nn.Module):
    """A linear head whose logits for task j become α_j·z + β_j."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.linear, self.sizes = LinearHead(features, classes), [classes]
        self.pairs = nn.ParameterList([torch.tensor([1.0, 0.0])])

    def add_classes(self, count: int) -> None:
        self.sizes.append(count)
        self.linear = self.linear.grown(sum(self.sizes))
        self.pairs.append(torch.tensor([1.0, 0.0]))

    def correct(self, logits: Tensor) -> Tensor:
        blocks = zip(self.pairs, logits.split(self.sizes, 1), strict=True)
        return torch.cat([pair[0] * block + pair[1] for pair, block in blocks], 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.correct(self.linear(features))


@register_learner("bic")
class BiC(ExemplarLearner):
    """Distillation, then a two-number correction of the new logits (Wu et al., CVPR 2019).

    L = (1 − λ)·CE(z, y) + λ·KD(z[:K], z′) with λ = K/C. Then the newest (α, β) alone learns, on a
    balanced set that was held out.
    """

    class Options(MainOptions, MemoryOptions):
        defaults = {"milestones": [60, 100, 140]}
        former_defaults = AS_IN_PYCIL

        T: Temperature = 2.0
        split_ratio: float = Field(0.1, gt=0, lt=1, description="Share of a quota held out.")
        double_softmax: bool = Field(
            False, description="Fit the correction on probabilities, as PyCIL does."
        )

    distils = True
    needs_new_classes = "it corrects the new classes' logits against the old ones"

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        return AS_IN_PYCIL | values

    def new_head(self, features: int) -> nn.Module:
        return CorrectedHead(features, self.task.total)

    def grow(self) -> None:
        if not self.task.new:
            return
        if self._held_per_class() < 1:
            raise InputError("split_ratio: it holds out no image; raise it or the memory.")
        self.network.head.add_classes(self.task.new)

    def phases(self) -> list[Phase]:
        network, head, schedule = self.network, self.network.head, self.options.main_schedule()
        if self.task.index == 0:
            return [Phase("initial", schedule, network, frozen=[head.pairs])]
        main = replace(self.usual_phase(), samples=self.hold_out, frozen=[head.pairs])
        if not self.task.new:  # There are no new logits to correct.
            return [replace(main, samples=None)]
        correction = Phase(
            "correction",
            schedule,
            network,
            self.correction_loss,
            # The backbone stays in train mode, as in PyCIL, so its BatchNorm statistics drift.
            constants=lambda batch: head.linear(network.backbone(batch.images)),
            samples=lambda data: data.select(self.held_out),
            expected_images=self._held_per_class() * self.task.total,
            groups=[{"params": [head.pairs[-1]]}],
        )
        return [main, correction]

    def hold_out(self, data: TaskData) -> Samples:
        """Set aside equally many random images of each class, and return the rest."""
        samples = self.training_samples(data)
        held = torch.zeros(len(samples), dtype=torch.bool)
        for positions in samples.positions_by_class():
            count = min(self._held_per_class(), max(1, len(positions) // 2))
            held[positions[torch.randperm(len(positions))[:count]]] = True
        self.held_out = samples[held].rows
        return samples[~held]

    def loss(self, batch: Batch) -> Tensor:
        logits, old_share = self.network(batch.images).logits, self.task.old_share
        kept = distillation(logits, batch.constants, self.options.T)
        return torch.lerp(F.cross_entropy(logits, batch.labels), kept, old_share)

    def correction_loss(self, batch: Batch) -> Tensor:
        logits = self.network.head.correct(batch.constants)
        scores = logits.softmax(1) if self.options.double_softmax else logits
        return F.cross_entropy(scores, batch.labels)

    def _held_per_class(self) -> int:
        options = self.options
        budget = options.memory_size / self.task.known
        return int(
            options.split_ratio * (options.memory_per_class if options.fixed_memory else budget)
            + 1e-9
        )
