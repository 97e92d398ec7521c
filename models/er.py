"""Experience replay."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from . import Batch, Phase, ReservoirLearner, register_learner


@register_learner("er")
class ER(ReservoirLearner):
    """One cross-entropy over the new batch and a replayed one together (Chaudhry et al., 2019).

    With a `buffer_size` of 0 it is fine-tuning as Mammoth does it, over all outputs.
    """

    def phases(self) -> list[Phase]:
        (phase,) = super().phases()
        if self.options.buffer_size:
            return [replace(phase, whole_batch=True)]
        return [replace(phase, before_step=None, after_step=None, relative_cost=None)]

    def loss(self, batch: Batch) -> Tensor:
        images, labels, old = batch
        if old is not None:
            images, labels = torch.cat([images, old.images]), torch.cat([labels, old.labels])
        return F.cross_entropy(self.all_logits(images), labels)
