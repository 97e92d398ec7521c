"""Dark experience replay."""

from collections.abc import Sequence

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from . import Batch, ReservoirLearner, StepContext, Weight, named_sum, note, register_learner


@register_learner("derpp")
class DERPlusPlus(ReservoirLearner):
    """Replays images with the logits ζ that they once got (Buzzega et al., NeurIPS 2020).

    L = CE(z, y) + α·mean((z(x₁) − ζ₁)²) + β·CE(z(x₂), y₂), with two independent replayed batches.
    """

    class Options(ReservoirLearner.Options):
        defaults = {"lrate": 0.03, "lrate_decay": 0.2}

        alpha: Weight = Field(0.3, description="Weight α of the stored logits.")
        beta: Weight = Field(0.5, description="Weight β of the stored labels.")

    replays = 2

    def stored_shapes(self) -> dict[str, Sequence[int]]:
        return {"logits": [self.task.planned_classes]}

    def before_step(self, step: StepContext) -> list[Batch | None]:
        return [self.reservoir.draw(step, self.replay_size) for _ in range(self.replays)]

    def loss(self, batch: Batch) -> Tensor:
        logits, (first, second) = self.all_logits(batch.images), batch.constants
        width = self.reservoir.get_buffer("logits").shape[1]  # `extend` widens only the head.
        note(logits=logits[:, :width])
        new = F.cross_entropy(logits, batch.labels)
        if first is None:  # The very first step has nothing to replay.
            return named_sum(new=new)
        dark = F.mse_loss(self.all_logits(first.images)[:, :width], first.constants["logits"])
        old = F.cross_entropy(self.all_logits(second.images), second.labels)
        return named_sum(new=new, dark=self.options.alpha * dark, old=self.options.beta * old)
