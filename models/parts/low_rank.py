"""Low-rank updates of a frozen ViT's attention, one for each task."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...convs import Backbone
from ...convs.vit import TokenViT


class Factors(nn.Module):
    """Adds Σ_j α_j·B_j·A_j·u to a projection of u (Hu et al., ICLR 2022).

    `down` is the newest A and `up` the newest B. The earlier ones are joined in buffers.
    """

    old_down: Tensor
    old_up: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("old_down", torch.zeros(0, width))
        self.register_buffer("old_up", torch.zeros(width, 0))
        self.down, self.up = (
            nn.Parameter(torch.zeros(0, width)),
            nn.Parameter(torch.zeros(width, 0)),
        )

    def add_task(self, rank: int) -> None:
        """Fix the newest term, and start another with A from U(±1/√d) and B = 0."""
        width = len(self.up)
        self.old_down = torch.cat([self.old_down, self.down])
        self.old_up = torch.cat([self.old_up, self.up], 1)
        self.down = nn.Parameter(torch.empty(rank, width).uniform_(-1, 1) / width**0.5)
        self.up = nn.Parameter(torch.zeros(width, rank))

    def forward(self, inputs: Tensor, outputs: Tensor, scales: Tensor | None = None) -> Tensor:
        down, up = torch.cat([self.old_down, self.down]), torch.cat([self.old_up, self.up], 1)
        return outputs + F.linear(F.linear(inputs, down), up if scales is None else up * scales)


class LowRankViT(Backbone):
    """A frozen ViT with `Factors` for some of the queries, keys and values of every block."""

    def __init__(self, vit: TokenViT, projections: Sequence[str]) -> None:
        super().__init__()
        self.vit, self.feature_size = vit, vit.feature_size
        self._sites = [f"blocks.{n}.attn.{name}" for n in range(vit.depth) for name in projections]
        self.factors = nn.ModuleList(Factors(vit.feature_size) for _ in self._sites)

    def by_site(self) -> dict[str, Factors]:
        own = (module for module in self.factors if isinstance(module, Factors))
        return dict(zip(self._sites, own, strict=True))

    def scales(self) -> Tensor | None:
        """Return α for each row of the joined A, or None if all are 1."""
        return None

    def forward(self, images: Tensor) -> Tensor:
        return self.vit.tokens(images, self.inserts())[:, 0]

    def inserts(self) -> dict[str, partial[Tensor]]:
        scales = self.scales()
        return {site: partial(each, scales=scales) for site, each in self.by_site().items()}
