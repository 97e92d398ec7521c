"""TagFex's attention over the feature maps of two backbones."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..utils.errors import InputError
from .backbone import Backbone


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
        queries, own = self.specific(self.specific_norm(specific)).tensor_split(
            [specific.shape[2]], 2
        )
        keys, values = torch.cat([own, self.agnostic(self.agnostic_norm(agnostic))], 1).chunk(2, 2)
        by_head = (
            x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in (queries, keys, values)
        )
        return F.scaled_dot_product_attention(*by_head).mean(2).flatten(1)
