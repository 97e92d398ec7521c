"""Weight alignment."""

from typing import Literal

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from . import (
    Batch,
    ExemplarLearner,
    MemoryOptions,
    StandardOptions,
    TaskData,
    Temperature,
    distillation,
    named_sum,
    register_learner,
)


@register_learner("wa")
class WA(ExemplarLearner):
    """Distillation, then new head rows scaled to the old rows' norm (Zhao et al., CVPR 2020).

    L = (1 − λ)·CE(z, y) + λ·KD(z[:K], z′) with λ = K/C, or the plain sum of the two.
    """

    class Options(StandardOptions, MemoryOptions):
        defaults = {"milestones": [60, 100, 140]}
        cflat_defaults = {"kd_weighting": "equal"}

        T: Temperature = 2.0
        kd_weighting: Literal["class_share", "equal"] = Field(
            "class_share", description="Weigh the two losses by 1 − K/C and K/C, or both by 1."
        )

    distils = True
    needs_new_classes = "it scales the new classes' weights to those of the old ones"

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(batch.images).logits
        learned = F.cross_entropy(logits, batch.labels)
        kept = distillation(logits, batch.constants, self.options.T)
        if self.options.kd_weighting == "equal":
            return named_sum(classification=learned, distillation=kept)
        old_share = self.task.old_share
        return named_sum(classification=(1 - old_share) * learned, distillation=old_share * kept)

    def after_task(self, data: TaskData) -> None:
        if self.task.index > 0:
            self.network.head.align_rows(data.new.labels)
