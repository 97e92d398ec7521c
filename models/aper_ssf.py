"""Adapt and merge, with scales and shifts."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from ..convs.vit import TokenViT
from . import Epochs, register_learner
from .aper_adapter import APERAdapter
from .core.pretrained import PretrainedLearner, TuningOptions
from .parts.reference_keys import adam_as_adamw, without_keys


class ScaleShift(nn.Module):
    """γ ⊙ x + β, from γ ~ N(1, 0.02²) and β ~ N(0, 0.02²) (Lian et al., NeurIPS 2022)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(1 + 0.02 * torch.randn(width))
        self.shift = nn.Parameter(0.02 * torch.randn(width))

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        return torch.addcmul(self.shift, outputs, self.scale)


@register_learner("aper_ssf")
class APERSSF(APERAdapter):
    """APER with a scale and shift after every layer, in place of adapters (Zhou et al., 2024)."""

    class Options(TuningOptions):
        defaults = {"batch_size": 48}

        tuned_epoch: Epochs = Field(20, description="Epochs in which task 0 is learned.")

    trial_keys = PretrainedLearner.trial_keys

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return without_keys(values, "ffn_num", "vpt_type", "prompt_token_num")

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        return adam_as_adamw(values)

    def adapted(self, vit: TokenViT) -> TokenViT:
        width = vit.feature_size
        layers = {"norm1": width, "attn.qkv": 3 * width, "attn.proj": width, "norm2": width}
        layers |= {"mlp.fc1": vit.mlp_size, "mlp.fc2": width}
        sites = {f"blocks.{n}.{name}": layers[name] for n in range(vit.depth) for name in layers}
        sites = {"patch_embed": width, **sites, "norm": width}
        return TokenViT(vit.frozen, {site: ScaleShift(size) for site, size in sites.items()})
