"""Learning, accumulation and ensemble."""

from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ..convs import Backbone
from ..convs.vit import Insert, TokenViT, attend
from . import (
    Batch,
    Branches,
    Network,
    Phase,
    StepContext,
    frozen_copy,
    new_class_cross_entropy,
    register_learner,
)
from .core.pretrained import PretrainedLearner
from .parts.prompts import PromptOptions, prefix_inserts
from .parts.reference_keys import without_keys

_BLOCKS = 5


class CompensatedPrefixes(Backbone):
    """Attention gives Σ_tokens a_i·v_i + Σ_prefix (a_i/λ)·v_i, where λ is the prefix's share of a.

    The second sum is an attention over the prefix alone.
    """

    def __init__(self, vit: TokenViT, length: int) -> None:
        super().__init__()
        self.vit, self.feature_size, blocks = vit, vit.feature_size, min(_BLOCKS, vit.depth)
        self.rows = nn.Parameter(0.01 * torch.rand(2 * blocks, length, vit.feature_size))
        self.scales = nn.Parameter(torch.ones(2 * blocks, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        prefixes = dict(enumerate((self.scales * self.rows).unflatten(0, (-1, 2, 1))))
        inserts = prefix_inserts({n: (keys, 0 * keys) for n, (keys, _) in prefixes.items()})
        inserts |= {f"blocks.{n}.attn.mix": self._alone(pair) for n, pair in prefixes.items()}
        return self.vit.tokens(images, inserts)[:, 0]

    def _alone(self, prefix: Tensor) -> Insert:
        def add(queries: Tensor, mix: Tensor) -> Tensor:
            keys, values = prefix.expand(-1, queries.shape[0], -1, -1).to(queries.dtype)
            return mix + attend(queries, keys, values, self.vit.heads)

        return add


class Surer(Network):
    """A class scores the larger of its probabilities under the two halves of the features."""

    def classify(self, features: Tensor) -> Tensor:
        online, offline = (self.head(half).log_softmax(1) for half in features.chunk(2, 1))
        return torch.maximum(online, offline)


@register_learner("lae")
class LAE(PretrainedLearner):
    """Prefixes that learn every task, beside their running average (Gao et al., ICCV 2023).

    L = CE(z[K:], y − K). Only the head learns in each task's first epochs. After every step,
    θ_off ← δ·θ_off + (1 − δ)·θ, and an image is answered under both θ and θ_off.
    """

    class Options(PromptOptions):
        defaults = {"init_lr": 0.0028125, "scheduler": "constant"}

        num_freeze_epochs: int = Field(3, ge=0, description="Epochs in which only the head learns.")
        ema_decay: float = Field(0.9999, ge=0, le=1, description="δ, the decay of the average.")
        pet_length: PositiveInt = Field(10, le=1000, description="Rows of each prefix.")
        reinit_optimizer: bool = Field(
            False, description="A constant rate after task 0, as in PILOT."
        )

    optimizer_defaults = {"base": "adam"}
    trial_keys = PretrainedLearner.trial_keys | {"tuned_epoch": 200, "num_freeze_epochs": 100}
    cflat_phases = ("initial", "main")

    #: θ under the network's head, and θ_off.
    online: Network
    offline: Backbone

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        fixed = {"drop": 0, "drop_path": 0, "pet_cls": "Prefix"}
        return without_keys(values, "down_sample_dim", fixed=fixed)

    def before_task(self) -> None:
        if self.task.index:
            self.grow()
        else:
            prefixes = CompensatedPrefixes(
                TokenViT(self.frozen_backbone()), self.options.pet_length
            )
            self.offline = frozen_copy(prefixes)
            both = Branches(nn.Identity(), [prefixes, self.offline])
            self.network = Surer(both, self.new_head(prefixes.feature_size))
            self.online = Network(prefixes, self.network.head)
        self.online.head = self.network.head

    def phases(self) -> list[Phase]:
        options = self.options
        if self.task.index and options.reinit_optimizer:
            options = options.model_copy(update={"scheduler": "constant"})
        name, schedule = (
            "main" if self.task.index else "initial",
            options.schedule(options.tuned_epoch),
        )
        hooks: Any = {"before_step": self.prefixes_learn, "after_step": self.accumulate}
        return [Phase(name, schedule, self.online, self.loss, relative_cost=0.5, **hooks)]

    def prefixes_learn(self, step: StepContext) -> bool:
        """The frozen epochs keep their share of a phase that `epoch_scale` has changed."""
        return bool(
            step.epoch >= step.epochs * self.options.num_freeze_epochs // self.options.tuned_epoch
        )

    def loss(self, batch: Batch) -> Tensor:
        with torch.set_grad_enabled(batch.constants and torch.is_grad_enabled()):
            features = self.online.backbone(batch.images)
        return new_class_cross_entropy(self.online.head(features), batch.labels, self.task)

    def accumulate(self, step: StepContext) -> None:
        for name in ("rows", "scales"):
            own = self.online.backbone.get_parameter(name)
            self.offline.get_parameter(name).lerp_(own, 1 - self.options.ema_decay)
