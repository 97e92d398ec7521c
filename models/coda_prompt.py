"""Decomposed, attention-based prompts."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from pydantic import Field, NonNegativeInt, field_validator
from torch import Tensor, nn
from torch.nn import functional as F

from ..convs import Backbone
from ..convs.vit import TokenViT
from . import Batch, InputError, Network, Phase, Schedule, named_sum, register_learner
from .core.pretrained import TaskHeads
from .parts.prompts import PromptLearner, PromptOptions, prefix_inserts
from .parts.reference_keys import as_in_pilot, without_keys


@dataclass(frozen=True)
class CodaSchedule(Schedule):
    def factor(self, epoch: float) -> float:
        """Return cos(99π·(e − 1)/(200·(E − 1))) in place of the usual cosine, and 1 at first."""
        if self.shape != "cosine":
            return super().factor(epoch)
        return math.cos(0.495 * math.pi * (epoch - 1) / (self.epochs - 1)) if epoch >= 1 else 1.0


def orthogonal_rows(earlier: Tensor, count: int) -> Tensor:
    """Draw unit rows, each less its projections on all before it, as (blocks, rows, width)."""
    rows = F.normalize(earlier, dim=2)
    for _ in range(count):
        drawn = torch.randn(len(rows), 1, rows.shape[2]).to(rows)
        rows = torch.cat([rows, F.normalize(drawn - drawn @ rows.mT @ rows, dim=2)], 1)
    return rows[:, -count:].clone()


class Components(Backbone):
    """Each block's prefix is Σ_m cos(q ⊙ a_m, k_m)·P_m, with q the feature without prefixes."""

    def __init__(self, vit: TokenViT, blocks: list[int], length: int, per_task: int) -> None:
        super().__init__()
        self.vit, self.feature_size = vit, vit.feature_size
        self.blocks, self.length, self.per_task = blocks, length, per_task
        #: For each task its k, a and flattened P, as (blocks, components, width).
        self.tasks = nn.ModuleList()

    def add_task(self) -> None:
        width = self.feature_size
        empty = [torch.zeros(len(self.blocks), 0, w) for w in (width, width, self.length * width)]
        earlier = self.stacked() if self.tasks else empty
        drawn = (orthogonal_rows(rows, self.per_task) for rows in earlier)
        self.tasks.append(nn.ParameterList(drawn))

    def stacked(self) -> list[Tensor]:
        return [torch.cat(parts, 1) for parts in zip(*self.tasks, strict=True)]

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            queries = self.vit(images)
        return self.prompted(images, queries)

    def prompted(self, images: Tensor, queries: Tensor) -> Tensor:
        keys, attention, prompts = self.stacked()
        products = queries @ (attention * F.normalize(keys, dim=2)).mT
        lengths = (queries.square() @ attention.square().mT).clamp_min(1e-24).sqrt()
        mixed = (products / lengths @ prompts).unflatten(2, (2, -1, self.feature_size))
        prefixes = {block: (mixed[n, :, 0], mixed[n, :, 1]) for n, block in enumerate(self.blocks)}
        return self.vit.tokens(images, prefix_inserts(prefixes))[:, 0]

    def overlap(self) -> Tensor:
        """Return Σ mean((X·Xᵀ − I)²) over the blocks, and over X as k, a and P."""
        grams = torch.cat([rows @ rows.mT for rows in self.stacked()])
        identity = torch.eye(grams.shape[1], device=grams.device)
        return (grams - identity).square().mean((1, 2)).sum()


@register_learner("coda_prompt")
class CodaPrompt(PromptLearner):
    """Prefixes mixed from components, of which each task adds some (Smith et al., CVPR 2023).

    Only the task's own components learn, by CE(z[K:], y − K) + ω·Σ mean((X·Xᵀ − I)²).
    """

    class Options(PromptOptions):
        defaults = {"tuned_epoch": 20}

        prompt_param: list[float] = Field(
            [100.0, 8.0, 0.0],
            description="Components of all tasks together, rows of a prompt, and the weight ω.",
        )
        prompt_layers: list[NonNegativeInt] = Field(
            [0, 1, 2, 3, 4], min_length=1, description="The blocks with prefixes."
        )

        @field_validator("prompt_param")
        @classmethod
        def _three_numbers(cls, given: list[float]) -> list[float]:
            if len(given) != 3 or given[0] % 1 or given[1] % 2 or min(given) < 0 or 0 in given[:2]:
                raise ValueError("must be [components, an even number of rows, a weight from 0].")
            if given[0] > 10_000 or given[1] > 1000:
                raise ValueError("allows at most 10,000 components, of 1,000 rows each.")
            return given

        def switched_off(self) -> dict[str, str]:
            return super().switched_off() | {"min_lr": "CODA-Prompt has a cosine of its own"}

    trial_keys = PromptLearner.trial_keys | {"prompt_param": [6, 2, 0.1]}

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = without_keys(values, "reinit_optimizer", "drop", "drop_path")
        differs = values["dataset"] in ("cifar224", "imagenetr")
        return as_in_pilot(values, preprocessing="coda_prompt") if differs else values

    @property
    def components(self) -> Components:
        assert isinstance(self.network.backbone, Components)
        return self.network.backbone

    def before_task(self) -> None:
        if self.task.index == 0:
            vit, blocks = TokenViT(self.frozen_backbone()), self.options.prompt_layers
            vit.require_blocks("prompt_layers", blocks)
            size, length = map(int, self.options.prompt_param[:2])
            if size < (tasks := self.task.planned_tasks):
                raise InputError(f"prompt_param: {size} components are too few for {tasks} tasks.")
            self.network = Network(Components(vit, blocks, length, size // tasks), TaskHeads())
        self.components.add_task()
        self.network.head.add(self.components.feature_size, self.task.new, std=None)

    def phases(self) -> list[Phase]:
        usual = asdict(self.options.schedule(self.options.tuned_epoch))
        schedule = replace(CodaSchedule(**usual), drop_last=True, min_lr=0.0)
        frozen = list(self.components.tasks)[:-1]
        return [self.phase(schedule, constants=self.constants, frozen=frozen)]

    def constants(self, batch: Batch) -> Tensor:
        return self.components.vit(batch.images)

    def loss(self, batch: Batch) -> Tensor:
        features = self.components.prompted(batch.images, batch.constants)
        terms = {"cross_entropy": self.cross_entropy(features, batch.labels)}
        if weight := self.options.prompt_param[2]:
            terms["orthogonality"] = weight * self.components.overlap()
        return named_sum(**terms)
