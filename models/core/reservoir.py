"""A memory that is filled step by step, and learners that replay it beside each batch."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from ...convs import LinearHead
from ...utils.data.samples import Batch
from .base import Learner
from .network import Network
from .options import MainOptions
from .phase import Phase
from .step import StepContext


class Reservoir(nn.Module):
    """An even sample of all images ever offered (Vitter, 1985), with data stored for each.

    `shapes` names that data, and gives the shape that it has for one image.
    """

    #: The training row in each slot, or −1.
    rows: Tensor
    offers: Tensor

    def __init__(self, size: int, **shapes: Sequence[int]) -> None:
        super().__init__()
        self._names = list(shapes)
        self.register_buffer("rows", torch.full((size,), -1))
        self.register_buffer("offers", torch.tensor(0))
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(size, *shape))

    @property
    def filled(self) -> int:
        return min(int(self.offers), len(self.rows))

    def kept_rows(self) -> Tensor:
        return self.rows[: self.filled].cpu()

    def offer(self, rows: Tensor, **stored: Tensor) -> None:
        """Offer number n takes slot n if there is one, or else slot j, drawn from 0 to n."""
        size, draws = len(self.rows), torch.rand(len(rows), dtype=torch.float64).tolist()
        numbered = enumerate(draws, int(self.offers))
        slots = (number if number < size else int(u * (number + 1)) for number, u in numbered)
        # Of two images that draw one slot, the later stays.
        taken = {slot: image for image, slot in enumerate(slots) if slot < size}
        for name in ("rows", *self._names) if taken else ():
            kept, given = self.get_buffer(name), rows if name == "rows" else stored[name]
            kept[list(taken)] = given[list(taken.values())].to(kept)
        self.offers.add_(len(draws))

    def draw(self, step: StepContext, count: int) -> Batch | None:
        """Return up to `count` different entries, augmented anew, with their data as constants."""
        if not (filled := self.filled):
            return None
        slots = torch.randperm(filled)[:count]
        stored = {name: self.get_buffer(name)[slots] for name in self._names}
        return step.augmented(self.rows[slots])._replace(constants=stored)


class ReservoirLearner(Learner):
    """Trains on the new images, and replays a reservoir that every step's images are offered to.

    As in Mammoth (Buzzega et al., NeurIPS 2020), all tasks train alike, without momentum, and the
    head has outputs for all classes of the run from the start. `network.head` gives all of those.
    """

    class Options(MainOptions):
        defaults = {"batch_size": 32, "epochs": 50, "milestones": [35, 45], "weight_decay": 0.0}

        buffer_size: int = Field(500, ge=0, description="Images that are kept for replay.")
        minibatch_size: int | None = Field(
            None, ge=1, description="Images in a replayed batch; null is `batch_size`."
        )

        def memory_keys(self, images: int) -> dict[str, Any]:
            return {"buffer_size": images}

    default_backbone = "resnet18"
    listed_under = "exemplars"
    optimizer_defaults: ClassVar[dict[str, Any]] = {"momentum": 0.0}
    #: How many replayed batches a step takes, for time estimates.
    replays: ClassVar[int] = 1

    def before_task(self) -> None:
        classes = self.task.planned_classes
        if self.task.index == 0:
            backbone = self.new_backbone()
            self.network = Network(backbone, self.new_head(backbone.feature_size))
            self.reservoir = Reservoir(self.options.buffer_size, **self.stored_shapes())
        elif len(self.network.head.weight) < classes:  # The run has been extended.
            self.network.head = self.network.head.grown(classes)
        self.network.class_outputs = slice(self.task.total)

    def describe_memory(self) -> str:
        return f"a reservoir of {self.options.buffer_size} images (buffer_size)"

    def new_head(self, features: int) -> nn.Module:
        return LinearHead(features, self.task.planned_classes)

    def stored_shapes(self) -> dict[str, Sequence[int]]:
        """Name what the loss gives to `note` for the reservoir, with its shape for one image."""
        return {}

    def phases(self) -> list[Phase]:
        return [
            Phase(
                "main" if self.task.index else "initial",
                self.options.main_schedule(),
                self.network,
                self.loss,
                before_step=self.before_step,
                after_step=self.after_step,
                relative_cost=1 + self.replays * self.replay_size / self.options.batch_size,
            )
        ]

    @property
    def replay_size(self) -> int:
        return self.options.minibatch_size or self.options.batch_size

    def all_logits(self, images: Tensor) -> Tensor:
        """Return the head's outputs, those of future classes included."""
        return self.network.head(self.network.backbone(images))

    def before_step(self, step: StepContext) -> Any:
        """Return the batch's constants: by default, one replayed batch, or None at first."""
        return self.reservoir.draw(step, self.replay_size)

    def after_step(self, step: StepContext) -> None:
        self.reservoir.offer(step.rows, **step.outputs)
