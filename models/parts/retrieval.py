"""Answering each image under the adapters of the task that it seems to be from."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ...convs import Backbone
from ...convs.vit import TokenViT
from ..core.network import Network, Output
from ..core.pretrained import TaskHeads
from .prototypes import PrototypeHead

_ROUNDS = 4


class KeptAdapters(Backbone):
    """A frozen ViT under the first task's adapters, or under each image's own task's."""

    #: The parameters of `Adapter` in a row, as (tasks, blocks, numbers).
    kept: Tensor

    def __init__(self, vit: TokenViT, rank: int) -> None:
        super().__init__()
        self.vit, self.feature_size, width = vit, vit.feature_size, vit.feature_size
        self._shapes = [(rank, width), (1, rank), (width, rank), (1, width)]
        self.register_buffer("kept", torch.zeros(0, vit.depth, 2 * rank * width + rank + width))

    def forward(self, images: Tensor, tasks: Tensor | None = None) -> Tensor:
        blocks = (self.kept[:1] if tasks is None else self.kept[tasks]).unbind(1)
        sites = (f"blocks.{number}.feed_forward" for number in range(len(blocks)))
        inserts = {site: partial(self._add, rows) for site, rows in zip(sites, blocks, strict=True)}
        return self.vit.tokens(images, inserts)[:, 0]

    def _add(self, rows: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
        parts = zip(rows.split([a * b for a, b in self._shapes], 1), self._shapes, strict=True)
        down, down_bias, up, up_bias = (part.unflatten(1, shape) for part, shape in parts)
        return outputs + 0.1 * (F.relu(inputs @ down.mT + down_bias) @ up.mT + up_bias)


class Retrieval(Network):
    """With s = cos(f₀, p_c), start in the task of argmax s, and take z under that task's adapters.

    While argmax z lies in another task, move there, up to three times. An `ensemble` ranks
    softmax(z) + softmax((t + 1)·s).
    """

    backbone: KeptAdapters
    #: The task that brought each class.
    homes: Tensor

    def __init__(self, vit: TokenViT, rank: int, ensemble: bool) -> None:
        super().__init__(KeptAdapters(vit, rank), TaskHeads())
        self.ensemble, self.prototypes = ensemble, PrototypeHead(vit.feature_size, 0)
        self.register_buffer("homes", torch.zeros(0, dtype=torch.int64))

    def add_task(self, classes: int) -> None:
        self.homes = F.pad(self.homes, (0, classes), value=len(self.backbone.kept))
        self.backbone.kept = F.pad(self.backbone.kept, (0, 0, 0, 0, 0, 1))
        self.head.add(self.backbone.feature_size, classes)
        self.prototypes = self.prototypes.grown(len(self.homes))

    def forward(self, images: Tensor) -> Output:
        features = self.backbone(images)
        similarities = self.prototypes(features)
        logits, tasks = self.head(features), self.homes[similarities.argmax(1)]
        for _ in range(_ROUNDS if len(self.backbone.kept) > 1 else 0):
            logits = self.head(features := self.backbone(images, tasks))
            last, tasks = tasks, self.homes[logits.argmax(1)]
            # An export cannot stop early, and further rounds would change no answer.
            if not torch.compiler.is_exporting() and torch.equal(last, tasks):
                break
        if self.ensemble:
            votes = (len(self.backbone.kept) * similarities).softmax(1)
            logits = ((logits.softmax(1) + votes) / 2).log()
        return Output(logits, features, [])
