"""Learners that train adapters under a head of no further use, and then predict without it."""

from typing import Any

from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from ...convs import Backbone
from ...convs.heads import ScaledCosineHead
from ...convs.vit import TokenViT
from ...utils.data.samples import Batch
from ...utils.errors import InputError
from ..core.network import Network
from ..core.phase import Phase, Schedule
from ..core.pretrained import PretrainedLearner, TuningOptions
from .reference_keys import without_keys


class Adapter(nn.Module):
    """Adds 0.1·(U·dropout(ReLU(D·h + b)) + b′), at first zero (Chen et al., NeurIPS 2022)."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, rank), nn.Linear(rank, width)
        self.dropout = nn.Dropout(0.1)
        for zero in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(zero)

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        return outputs + 0.1 * self.up(self.dropout(F.relu(self.down(inputs))))


class AdaptedViT(Backbone):
    """A frozen ViT with a new adapter beside each block's MLP."""

    def __init__(self, vit: TokenViT, rank: int) -> None:
        super().__init__()
        self.vit, self.feature_size = vit, vit.feature_size
        self.adapters = nn.ModuleList(Adapter(vit.feature_size, rank) for _ in range(vit.depth))

    def forward(self, images: Tensor) -> Tensor:
        inserts = {f"blocks.{n}.feed_forward": adapter for n, adapter in enumerate(self.adapters)}
        return self.vit.tokens(images, inserts)[:, 0]


class AdapterOptions(TuningOptions):
    defaults = {"batch_size": 48}

    ffn_num: PositiveInt = Field(64, description="Width of an adapter's hidden layer.")


class AdapterLearner(PretrainedLearner):
    """L = CE(σ·cos(f, w), y) over the task's own classes. Adapters, w and σ learn."""

    trial_keys = PretrainedLearner.trial_keys | {"ffn_num": 4}
    cflat_phases = ("initial", "main")

    #: The newest adapters, under the head that trains them.
    tuning: Network

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        if str(values.get("backbone_type")).lower().endswith(("_ssf", "_vpt")):
            raise InputError(f"backbone_type: {values['model_name']} takes adapters only.")
        return without_keys(values, "vpt_type", "prompt_token_num")

    def adapted(self, vit: TokenViT) -> Backbone:
        return AdaptedViT(vit, self.options.ffn_num)

    def new_adapters(self, vit: TokenViT) -> Backbone:
        adapted = self.adapted(vit)
        classes = self.task.total - self.task.first_taught
        self.tuning = Network(adapted, ScaledCosineHead(vit.feature_size, classes))
        return adapted

    def tuning_phase(self, schedule: Schedule) -> Phase:
        return Phase("main" if self.task.index else "initial", schedule, self.tuning, self.loss)

    def loss(self, batch: Batch) -> Tensor:
        labels = batch.labels - self.task.first_taught
        return F.cross_entropy(self.tuning(batch.images).logits, labels)
