"""Adapt and merge, with visual prompts."""

from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ..convs.vit import TokenViT
from . import register_learner
from .aper_adapter import APERAdapter
from .aper_ssf import APERSSF
from .core.pretrained import PretrainedLearner
from .parts.reference_keys import adam_as_adamw, as_in_pilot, without_keys


class Prompt(nn.Module):
    """Tokens after the image's own, in place of any earlier prompt's (Jia et al., ECCV 2022)."""

    def __init__(self, rows: Tensor, replaces: bool) -> None:
        super().__init__()
        self.rows, self.replaces = nn.Parameter(rows), replaces

    def forward(self, inputs: Tensor, tokens: Tensor) -> Tensor:
        own = tokens[:, : -len(self.rows)] if self.replaces else tokens
        return torch.cat([own, self.rows.expand(own.shape[0], -1, -1).to(own.dtype)], 1)


@register_learner("aper_vpt")
class APERVPT(APERAdapter):
    """APER with prompts in place of adapters (Zhou et al., IJCV 2024)."""

    class Options(APERSSF.Options):
        vpt_type: Literal["deep", "shallow"] = Field(
            "deep", description="A prompt for every block, or one that passes through all."
        )
        prompt_token_num: PositiveInt = Field(5, le=1000, description="Tokens of a prompt.")
        zero_prompts: bool = Field(
            False,
            description="Start them at 0 as PILOT does, so that a prompt's tokens stay equal.",
        )

    trial_keys = PretrainedLearner.trial_keys

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return as_in_pilot(without_keys(values, "ffn_num"), zero_prompts=True)

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        return adam_as_adamw(values)

    def adapted(self, vit: TokenViT) -> TokenViT:
        options, width = self.options, vit.feature_size
        later = range(vit.depth - 1 if options.vpt_type == "deep" else 0)
        sites = ["tokens", *(f"blocks.{number}" for number in later)]
        bound = 0 if options.zero_prompts else (3 / width) ** 0.5
        rows = bound * (2 * torch.rand(len(sites), options.prompt_token_num, width) - 1)
        prompts = {s: Prompt(r.clone(), s != "tokens") for s, r in zip(sites, rows, strict=True)}
        return TokenViT(vit.frozen, prompts)
