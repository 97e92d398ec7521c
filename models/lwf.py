"""Learning without forgetting."""

from pydantic import Field
from torch import Tensor

from . import (
    Batch,
    Learner,
    StandardOptions,
    Temperature,
    Weight,
    distillation,
    named_sum,
    new_class_cross_entropy,
    register_learner,
)


@register_learner("lwf")
class LwF(Learner):
    """Distillation, no exemplars: L = CE(z[K:], y − K) + λ·KD(z[:K], z′) (Li and Hoiem, 2016)."""

    class Options(StandardOptions):
        defaults = {"epochs": 250, "milestones": [60, 120, 180, 220]}
        defaults |= {"init_milestones": [60, 120, 160]}

        T: Temperature = 2.0
        lamda: Weight = Field(3.0, description="Weight λ of distillation.")

    distils = True

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(batch.images).logits
        kept = distillation(logits, batch.constants, self.options.T)
        learned = new_class_cross_entropy(logits, batch.labels, self.task)
        return named_sum(classification=learned, distillation=self.options.lamda * kept)
