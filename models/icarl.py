"""iCaRL."""

from torch import Tensor
from torch.nn import functional as F

from . import (
    Batch,
    ExemplarLearner,
    MemoryOptions,
    StandardOptions,
    Temperature,
    distillation,
    named_sum,
    register_learner,
)


@register_learner("icarl")
class ICaRL(ExemplarLearner):
    """Rehearsal with distillation: L = CE(z, y) + KD(z[:K], z′) (Rebuffi et al., CVPR 2017)."""

    class Options(StandardOptions, MemoryOptions):
        defaults = {"milestones": [80, 120]}
        cflat_defaults = {"milestones": [80, 120, 150]}

        T: Temperature = 2.0

    distils = True

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(batch.images).logits
        kept = distillation(logits, batch.constants, self.options.T)
        return named_sum(classification=F.cross_entropy(logits, batch.labels), distillation=kept)
