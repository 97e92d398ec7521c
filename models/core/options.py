"""Config keys that many learners share, under PyCIL's names."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from ...utils.options import Options
from .phase import Schedule

Epochs = Annotated[int, Field(ge=1, le=1_000_000)]
#: Marks the keys whose defaults follow the base optimizer, and which `optimizer.lr` replaces.
IS_RATE = "a learning rate"
LearningRate = Annotated[float, Field(gt=0), IS_RATE]
Weight = Annotated[float, Field(ge=0)]
Milestones = Annotated[list[PositiveInt], Field(description="Epochs after which the rate drops.")]
Temperature = Annotated[float, Field(gt=0, description="Distillation temperature τ.")]


class LearnerOptions(Options):
    """The keys of every learner."""

    batch_size: int = Field(128, ge=1, description="Images per training step.")

    def memory_keys(self, images: int) -> dict[str, Any]:
        """Return the keys that let the learner keep this many images, if it keeps any."""
        return {}


def rate_keys(options: type[LearnerOptions]) -> list[str]:
    return [key for key, field in options.model_fields.items() if IS_RATE in field.metadata]


class MainOptions(LearnerOptions):
    """A stepped schedule."""

    epochs: Epochs = Field(170, description="Epochs of the main phase.")
    lrate: LearningRate = Field(0.1, description="Its learning rate.")
    milestones: Milestones = [80, 120, 150]
    lrate_decay: PositiveFloat = Field(0.1, description="The factor of each drop.")
    weight_decay: Weight = Field(2e-4, description="Weight decay of the main phase.")

    def main_schedule(self) -> Schedule:
        basics = self.epochs, self.lrate, self.weight_decay, self.batch_size
        return Schedule(*basics, milestones=tuple(self.milestones), decay=self.lrate_decay)


class StandardOptions(MainOptions):
    """One stepped schedule for the first task and another for later ones."""

    init_epoch: Epochs = Field(200, description="Epochs of the first task.")
    init_lr: LearningRate = Field(0.1, description="Its learning rate.")
    init_milestones: Milestones = [60, 120, 170]
    init_lr_decay: PositiveFloat = Field(0.1, description="The factor of each drop.")
    init_weight_decay: Weight = Field(5e-4, description="Weight decay of the first task.")

    def initial_schedule(self) -> Schedule:
        basics = self.init_epoch, self.init_lr, self.init_weight_decay, self.batch_size
        return Schedule(*basics, milestones=tuple(self.init_milestones), decay=self.init_lr_decay)


class CosineOptions(LearnerOptions):
    """Cosine schedules: one for the first task, and a rate and decay for later phases."""

    init_epochs: Epochs = Field(200, description="Epochs of the first task.")
    init_lr: LearningRate = Field(0.1, description="Its first rate. Every schedule is a cosine.")
    init_weight_decay: Weight = Field(5e-4, description="Weight decay of the first task.")
    lr: LearningRate = Field(0.1, description="The first learning rate of later tasks.")
    weight_decay: Weight = Field(5e-4, description="Weight decay of later tasks.")

    def initial_schedule(self) -> Schedule:
        first = self.init_epochs, self.init_lr, self.init_weight_decay
        return Schedule(*first, self.batch_size, "cosine")

    def cosine(self, epochs: int, **changes: Any) -> Schedule:
        usual = Schedule(epochs, self.lr, self.weight_decay, self.batch_size, "cosine")
        return replace(usual, **changes)


class MemoryOptions(LearnerOptions):
    """The exemplar budget."""

    memory_size: int = Field(2000, ge=0, description="Exemplars shared between all classes.")
    memory_per_class: int = Field(20, ge=0, description="Exemplars a class under `fixed_memory`.")
    fixed_memory: bool = Field(
        False, description="Use `memory_per_class`. By default, the budget that is given counts."
    )
    exemplar_selection: Literal["herding", "random"] = Field(
        "herding", description="How each class's exemplars are chosen."
    )

    def memory_keys(self, images: int) -> dict[str, Any]:
        return {"memory_size": images, "fixed_memory": False}

    def quota(self, classes: int) -> int:
        return self.memory_per_class if self.fixed_memory else self.memory_size // classes
