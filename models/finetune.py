"""Fine-tuning: the lower bound."""

from torch import Tensor

from . import Batch, Learner, StandardOptions, new_class_cross_entropy, register_learner


@register_learner("finetune")
class Finetune(Learner):
    """No defence against forgetting: L = CE(z[K:], y − K), over the new logits as in PyCIL."""

    class Options(StandardOptions):
        defaults = {"epochs": 80, "milestones": [40, 70]}

    def loss(self, batch: Batch) -> Tensor:
        return new_class_cross_entropy(self.network(batch.images).logits, batch.labels, self.task)
