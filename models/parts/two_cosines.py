"""A cosine schedule for the first task, and another for later ones."""

from pydantic import Field

from ..core.options import Epochs, LearnerOptions, LearningRate, Weight
from ..core.phase import Schedule


class TwoCosines(LearnerOptions):
    init_epoch: Epochs = Field(20, description="Epochs of the first task.")
    init_lr: LearningRate = Field(1e-3, description="Its first rate. Every schedule is a cosine.")
    init_weight_decay: Weight = Field(5e-4, description="Weight decay of the first task.")
    epochs: Epochs = Field(20, description="Epochs of later tasks.")
    lrate: LearningRate = Field(1e-3, description="Their first rate.")
    weight_decay: Weight = Field(5e-4, description="Weight decay of later tasks.")

    def schedule(self, task: int, kind: type[Schedule] = Schedule) -> Schedule:
        first = self.init_epoch, self.init_lr, self.init_weight_decay
        basics = (self.epochs, self.lrate, self.weight_decay) if task else first
        return kind(*basics, self.batch_size, "cosine")
