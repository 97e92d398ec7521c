"""Learners that steer a frozen ViT by prompts, and pools from which an image picks its own."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from ...convs import Backbone
from ...convs.vit import Insert, TokenViT
from ...utils.data.samples import Batch, Samples
from ...utils.errors import InputError
from ..core.network import Network
from ..core.options import Epochs, Weight
from ..core.phase import Phase, Schedule
from ..core.pretrained import PretrainedLearner, TaskHeads, TuningOptions
from ..core.step import StepContext, named_sum
from .losses import new_class_cross_entropy
from .reference_keys import as_in_pilot, without_keys

#: Rows to put before a block's keys, and before its values: each (images or 1, rows, width).
Prefix = tuple[Tensor, Tensor]


def prefix_inserts(prefixes: Mapping[int, Prefix]) -> dict[str, Insert]:
    """Return what puts each prefix into the attention of its block."""

    def before(rows: Tensor) -> Insert:
        return lambda _, own: torch.cat([rows.expand(own.shape[0], -1, -1).to(own.dtype), own], 1)

    return {
        f"blocks.{block}.attn.{site}": before(rows)
        for block, prefix in prefixes.items()
        for site, rows in zip(("keys", "values"), prefix, strict=True)
    }


class PromptOptions(TuningOptions):
    defaults = {"init_lr": 0.001, "weight_decay": 0.0}

    tuned_epoch: Epochs = Field(5, description="Epochs of each task.")


class PoolOptions(PromptOptions):
    defaults = {"scheduler": "constant"}

    size: PositiveInt = Field(10, description="Entries in the pool of prompts.")
    length: PositiveInt = Field(5, description="Rows of each prompt.")
    top_k: PositiveInt = Field(5, description="How many entries an image uses.")
    prompt_key_init: Literal["uniform", "zero"] = Field("uniform", description="How entries start.")
    batchwise_prompt: bool = Field(
        True, description="In training, a batch uses the entries that most of its images pick."
    )
    batchwise_test: bool = Field(False, description="Also test as PILOT does, for batchwise_top1.")
    pull_constraint: bool = Field(True, description="Pull the keys in use towards the queries.")
    pull_constraint_coeff: Weight = Field(0.1, description="The weight of that term.")
    use_prompt_mask: bool = Field(False, description="Task t trains the t-th `top_k` entries.")
    shared_prompt_pool: bool = Field(False, description="Its prompts start as the last task's.")
    shared_prompt_key: bool = Field(False, description="Its keys start as the last task's.")
    reinit_optimizer: bool = Field(False, description="A constant rate after task 0, as in PILOT.")

    def switched_off(self) -> dict[str, str]:
        reasons = super().switched_off()
        if not self.pull_constraint:
            reasons["pull_constraint_coeff"] = "pull_constraint is false"
        if self.use_prompt_mask:
            reasons["batchwise_prompt"] = (
                "use_prompt_mask chooses the entries, while the pool lasts"
            )
        if self.scheduler == "constant":
            reasons["reinit_optimizer"] = "scheduler is constant"
        return reasons

    def batch_dependent(self) -> list[str]:
        """Name the keys that make a test image's answer depend on the others of its batch."""
        return ["batchwise_test"] if self.batchwise_test else []

    def new_parameter(self, *shape: int) -> nn.Parameter:
        values = torch.zeros(shape)
        return nn.Parameter(values.uniform_(-1, 1) if self.prompt_key_init == "uniform" else values)


class PromptPool(Backbone):
    """Entries of a key and `rows` prompt rows. An image picks those with keys nearest its query.

    The query is the image's feature without prompts. Choices are (images or 1, top_k) entries.
    """

    def __init__(self, vit: TokenViT, options: PoolOptions, rows: int) -> None:
        super().__init__()
        if options.top_k > options.size:
            raise InputError(f"top_k: the pool has only {options.size} entries.")
        self.vit, self.feature_size, self.top_k = vit, vit.feature_size, options.top_k
        self.keys = options.new_parameter(options.size, vit.feature_size)
        self.prompts = options.new_parameter(options.size, rows, vit.feature_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.prompted(images, self.nearest(self.query(images)))

    def prompted(self, images: Tensor, chosen: Tensor) -> Tensor:
        """Return the features under the chosen entries."""
        raise NotImplementedError

    def prompted_together(self, images: Tensor, chosen: Tensor) -> Tensor:
        """The same for a batch of training or testing, whose images PILOT may mix up."""
        return self.prompted(images, chosen)

    @torch.no_grad()
    def query(self, images: Tensor) -> Tensor:
        return F.normalize(self.vit(images), dim=1)

    def nearest(self, queries: Tensor) -> Tensor:
        return F.linear(queries, F.normalize(self.keys, dim=1)).topk(self.top_k).indices

    def vote(self, queries: Tensor) -> Tensor:
        """Return the entries that most images pick. The lower number wins a tie."""
        votes = F.one_hot(self.nearest(queries), len(self.keys)).sum((0, 1))
        return votes.argsort(descending=True, stable=True)[None, : self.top_k]

    def similarity(self, queries: Tensor, chosen: Tensor) -> Tensor:
        """Return the mean over the images of Σ cos(q, k) over their entries."""
        keys = self._take(F.normalize(self.keys, dim=1), chosen)
        return (keys * queries[:, None]).sum((1, 2)).mean()

    def prompts_of(self, chosen: Tensor) -> Tensor:
        return self._take(self.prompts.flatten(1), chosen).unflatten(2, self.prompts.shape[1:])

    def _take(self, table: Tensor, chosen: Tensor) -> Tensor:
        # Indexing would add up its gradient in an order that differs from run to run.
        return F.one_hot(chosen, len(table)).to(table) @ table


class PromptLearner(PretrainedLearner):
    """Prompts for a frozen ViT under linear heads, which learn by CE(z[K:], y − K)."""

    optimizer_defaults = {"base": "adam"}
    trial_keys = PretrainedLearner.trial_keys | {"tuned_epoch": 200}
    cflat_phases = ("initial", "main")

    def phase(self, schedule: Schedule, **parts: Any) -> Phase:
        name = "main" if self.task.index else "initial"
        return Phase(name, schedule, self.network, self.loss, **parts)

    def cross_entropy(self, features: Tensor, labels: Tensor) -> Tensor:
        return new_class_cross_entropy(self.network.head(features), labels, self.task)


class PoolLearner(PromptLearner):
    """L = CE(z[K:], y − K) − λ·Σ cos(q, k) over the entries in use. Only that term trains keys."""

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        fixed = dict.fromkeys(("prompt_pool", "prompt_key", "get_original_backbone"), True) | {
            "drop": 0,
            "drop_path": 0,
            "embedding_key": "cls",
            "freeze": ["blocks", "patch_embed", "cls_token", "norm", "pos_embed"],
        }
        values = without_keys(values, "initializer", "global_pool", "predefined_key", fixed=fixed)
        return as_in_pilot(values, batchwise_test=values.get("batchwise_prompt") is not False)

    def new_pool(self, vit: TokenViT) -> PromptPool:
        raise NotImplementedError

    @property
    def pool(self) -> PromptPool:
        assert isinstance(self.network.backbone, PromptPool)
        return self.network.backbone

    def before_task(self) -> None:
        if self.task.index == 0:
            self.network = Network(self.new_pool(TokenViT(self.frozen_backbone())), TaskHeads())
        elif own := self._own_entries():
            start, count = own.start, len(own)
            for key, table in (("pool", self.pool.prompts), ("key", self.pool.keys)):
                if getattr(self.options, f"shared_prompt_{key}"):
                    table[start : start + count] = table[start - count : start]
        self.network.head.add(self.pool.feature_size, self.task.new)

    def phases(self) -> list[Phase]:
        options = self.options
        if self.task.index and options.reinit_optimizer:
            options = options.model_copy(update={"scheduler": "constant"})
        schedule = options.schedule(options.tuned_epoch)
        together = "scrambled_prefixes" in options.batch_dependent()
        if options.batchwise_prompt and not (options.use_prompt_mask and self._own_entries()):
            parts = {"before_step": self.vote, "relative_cost": 1.0}
        else:
            parts = {"constants": self.constants}
        return [self.phase(schedule, whole_batch=together, **parts)]

    def constants(self, batch: Batch) -> tuple[Tensor, Tensor]:
        queries, own = self.pool.query(batch.images), self._own_entries()
        if self.options.use_prompt_mask and own:
            return queries, torch.arange(own.start, own.stop, device=queries.device)[None]
        return queries, self.pool.nearest(queries)

    def vote(self, step: StepContext) -> tuple[Tensor, Tensor]:
        """The pull is linear in the queries, so their mean serves any share of the batch."""
        queries = self.pool.query(step.batch.images)
        return queries.mean(0, keepdim=True), self.pool.vote(queries)

    def loss(self, batch: Batch) -> Tensor:
        queries, chosen = batch.constants
        features = self.pool.prompted_together(batch.images, chosen)
        terms = {"cross_entropy": self.cross_entropy(features, batch.labels)}
        if self.options.pull_constraint:
            weight = self.options.pull_constraint_coeff
            terms["pull"] = -weight * self.pool.similarity(queries, chosen)
        return named_sum(**terms)

    @torch.no_grad()
    def other_logits(self, samples: Samples) -> dict[str, Tensor]:
        """Test as PILOT does: on batches sorted by class, whose images affect each other."""
        if not self.options.batch_dependent():
            return {}
        self.network.eval()
        pool, order = self.pool, samples.labels.argsort(stable=True)
        choose = pool.vote if self.options.batchwise_test else pool.nearest
        parts = [
            pool.prompted_together(batch.images, choose(pool.query(batch.images)))
            for batch in samples[order].batches(self.options.batch_size)
        ]
        return {"batchwise": self.network.head(torch.cat(parts)[order.argsort()])}

    def _own_entries(self) -> range:
        """Return the task's part of the pool, which is empty once the pool has run out."""
        count, end = self.options.top_k, (self.task.index + 1) * self.options.top_k
        return range(end - count, end) if end <= self.options.size else range(0)
