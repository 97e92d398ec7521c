"""TagFex."""

from typing import Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from ..convs import Backbone
from . import (
    Batch,
    ExpandingLearner,
    InputError,
    LinearHead,
    MemoryOptions,
    Phase,
    StandardOptions,
    StepContext,
    Weight,
    cosines,
    frozen_copy,
    named_sum,
    register_learner,
)
from .parts.reference_keys import without_keys


def features_and_tokens(backbone: Backbone, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the features, and the positions of the last map. Without maps, there is one token."""
    features, maps = backbone.features_and_maps(images)
    return features, maps[-1].flatten(2).mT if maps else features[:, None]


class MergeAttention(nn.Module):
    """The specific tokens attend to themselves and to the agnostic ones (Zheng et al., CVPR 2025).

    Each set has its own LayerNorm, keys and values. The matrices start as N(0, 1/d), and the result
    is the mean over the queries.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise InputError(f"attn_num_heads: must divide the backbone's {width} features.")
        self.heads = heads
        self.specific_norm, self.agnostic_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.specific = nn.Linear(width, 3 * width, bias=False)
        self.agnostic = nn.Linear(width, 2 * width, bias=False)
        for layer in (self.specific, self.agnostic):
            nn.init.normal_(layer.weight, std=width**-0.5)

    def forward(self, specific: Tensor, agnostic: Tensor) -> Tensor:
        projected = self.specific(self.specific_norm(specific))
        queries, own = projected.tensor_split([specific.shape[2]], 2)
        keys, values = torch.cat([own, self.agnostic(self.agnostic_norm(agnostic))], 1).chunk(2, 2)
        parts = queries, keys, values
        by_head = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in parts)
        return F.scaled_dot_product_attention(*by_head).mean(2).flatten(1)


def info_nce(rows: Tensor, others: Tensor, temperature: float) -> Tensor:
    """Mean of −log softmax over j ≠ i of cos(r_i, s_j)/κ, at i's other view, half a batch away."""
    itself = torch.eye(len(rows), dtype=torch.bool, device=rows.device)
    scores = (cosines(rows, others) / temperature).masked_fill(itself, -torch.inf)
    return -scores.log_softmax(1).roll(len(rows) // 2, 1).diagonal().mean()


@register_learner("tagfex")
class TagFex(ExpandingLearner):
    """DER, guided by a backbone that learns without labels (Zheng et al., CVPR 2025).

    On two views of each image, with λ = K/C, L = CE + 2·CE_aux + (1 − λ)·NCE(p(a), p(a)) +
    2λ·NCE(p′(q(a)), p′(a′)) + CE(z_m, y − K) + KL(z_m ‖ z[K:]). a is the task-agnostic feature, and
    z_m reads both backbones through attention. The KL term counts only while z_m has the lower CE.
    """

    class Options(StandardOptions, MemoryOptions):
        init_interpolation_factor: float = Field(
            0.95, ge=0, le=1, description="The last backbone's share in the next one's weights."
        )
        infonce_temp: PositiveFloat = Field(0.2, description="κ of the contrastive loss.")
        infonce_kd_temp: PositiveFloat = Field(0.2, description="κ of its distilling form.")
        kd_temp: PositiveFloat = Field(2.0, description="Temperature τ of the transfer from z_m.")
        proj_hidden_dim: PositiveInt = Field(2048, description="Inner width of the projector p.")
        proj_output_dim: PositiveInt = Field(1024, description="Its outputs.")
        attn_num_heads: PositiveInt = Field(8, description="Heads of the attention.")
        contrast_factor: Weight = Field(1.0, description="Weight of both contrastive terms.")
        contrast_kd_factor: Weight = Field(2.0, description="Further weight of the distilling one.")
        aux_factor: Weight = Field(2.0, description="Weight of the auxiliary loss.")
        trans_cls_factor: Weight = Field(1.0, description="Weight of z_m's cross-entropy.")
        transfer_factor: Weight = Field(1.0, description="Weight of the transfer from z_m.")

    default_backbone = "resnet18"
    trial_keys = {"proj_hidden_dim": 32, "proj_output_dim": 8, "attn_num_heads": 2}

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return without_keys(values, "ta_convnet_type", fixed={"aug": 2})

    def before_task(self) -> None:
        super().before_task()
        options, width = self.options, self.feature_parts()[-1].feature_size
        if self.task.index == 0:
            self.agnostic, self.predictor = self.new_backbone(), LinearHead(width, width)
            self.projector = nn.Sequential(
                LinearHead(width, options.proj_hidden_dim),
                nn.ReLU(),
                LinearHead(options.proj_hidden_dim, options.proj_output_dim),
            )
        self.merge = MergeAttention(width, options.attn_num_heads)
        self.merged_head = LinearHead(width, self.task.total - self.task.first_taught)

    def grow(self) -> None:
        super().grow()
        newest = self.feature_parts()[-1]
        for own, agnostic in zip(newest.parameters(), self.agnostic.parameters(), strict=True):
            own.lerp_(agnostic, 1 - self.options.init_interpolation_factor)
        for module in newest.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.reset_running_stats()
        self.old_agnostic, self.old_projector = map(frozen_copy, (self.agnostic, self.projector))

    def kept_backbones(self) -> list[nn.Module]:
        return [self.network.backbone, self.agnostic]

    def feature_parts(self) -> list[Backbone]:
        return self._parts()[1]

    def phases(self) -> list[Phase]:
        later, branches = self.task.index > 0, self.feature_parts()
        guides = [self.predictor, self.merge, self.merged_head] if later else []
        phase = Phase(
            "main" if later else "initial",
            self.options.main_schedule() if later else self.options.initial_schedule(),
            nn.ModuleList([self.network, self.agnostic, self.projector, *guides]),
            self.loss,
            frozen=branches[:-1],
            before_step=self.both_views,
            whole_batch=True,
            relative_cost=4 / len(branches) + 2 / 3 * later,
        )
        return [phase]

    def both_views(self, step: StepContext) -> dict[str, Any]:
        """Return the doubled batch, and what the frozen networks make of it."""
        images = torch.cat([step.batch.images, step.second_view()])
        fixed = {"images": images, "old": [part(images) for part in self.feature_parts()[:-1]]}
        if self.task.index:
            fixed["embedding"] = self.old_projector(self.old_agnostic(images))
        return fixed

    def loss(self, batch: Batch) -> Tensor:
        options, fixed, labels = self.options, batch.constants, batch.labels.repeat(2)
        features, tokens = features_and_tokens(self.feature_parts()[-1], fixed["images"])
        agnostic, agnostic_tokens = features_and_tokens(self.agnostic, fixed["images"])
        logits = self.network.head(torch.cat([*fixed["old"], features], 1))
        learned, embedding = F.cross_entropy(logits, labels), self.projector(agnostic)
        contrast = options.contrast_factor * info_nce(embedding, embedding, options.infonce_temp)
        if self.task.index == 0:
            return named_sum(classification=learned, contrast=contrast)
        predicted = self.old_projector(self.predictor(agnostic))
        kept = info_nce(predicted, fixed["embedding"], options.infonce_kd_temp)
        old_or_new = (labels - self.task.known + 1).clamp_min(0)

        def held(name: str, value: Tensor) -> Tensor:
            """What takes no gradient keeps its first pass's value, so a step has one objective."""
            return fixed.setdefault(name, value.detach())

        first, share, temperature = self.task.first_taught, self.task.old_share, options.kd_temp
        new = (labels >= first).to(learned.dtype)
        weights = new / new.sum().clamp_min(1)
        merged = self.merged_head(self.merge(tokens, held("tokens", agnostic_tokens)))
        errors = F.cross_entropy(merged, (labels - first).clamp_min(0), reduction="none")
        merged_loss = (weights * errors).sum()
        target = held("target", merged / temperature).softmax(1)
        gaps = F.kl_div((logits[:, first:] / temperature).log_softmax(1), target, reduction="none")
        transfer = held("better", merged_loss < learned) * (weights * gaps.sum(1)).sum()
        return named_sum(
            classification=learned,
            auxiliary=options.aux_factor
            * F.cross_entropy(self.network.auxiliary(features), old_or_new),
            contrast=(1 - share) * contrast,
            prediction=share * options.contrast_factor * options.contrast_kd_factor * kept,
            merged=options.trans_cls_factor * merged_loss,
            transfer=options.transfer_factor * transfer,
        )
