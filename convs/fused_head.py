"""BEEF's head, which joins one small classifier for each task."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .heads import LinearHead


class FusedHead(nn.Module):
    """Reads the older backbones' features f and the newest one's g (Wang et al., ICLR 2023).

    `linear` gives v = [u, forward(g)]. u has one entry for each group of old classes, and then one
    for each new class. An old class c of group j has the logit V_c·f + b_c + (1 + α_j)·u_j + β_j,
    and a new class has its entry of u. V and b are fixed.
    """

    #: Each class's entry of u.
    entries: Tensor
    old_weight: Tensor
    old_bias: Tensor
    alpha: nn.Parameter
    beta: nn.Parameter

    def __init__(self, width: int, groups: list[int], new: int) -> None:
        """Take the width of g, the size of each group, and the number of new classes."""
        super().__init__()
        sizes = torch.tensor(groups + [1] * new)
        self.groups, self.new, self.width = len(groups), new, width
        self.linear = LinearHead(width, len(sizes) + int(sizes.sum()))
        self.register_buffer("entries", torch.repeat_interleave(sizes), persistent=False)

    @torch.no_grad()
    def grown(self, groups: list[int], new: int, keep_bias: bool) -> "FusedHead":
        """Return the next task's head, whose V and b are all that this one has learned."""
        head = FusedHead(self.width, groups, new).to(self.linear.weight)
        weight, bias = self._merged()
        head.register_buffer("old_weight", F.pad(weight, (0, 0, 0, new)))
        head.register_buffer("old_bias", F.pad(bias * keep_bias, (0, new)))
        head.alpha = nn.Parameter(bias.new_zeros(len(groups)))
        head.beta = nn.Parameter(bias.new_zeros(len(groups)))
        return head

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, *self._merged())

    def _merged(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the one linear layer that the head amounts to."""
        weight, bias = self.linear.weight[self.entries], self.linear.bias[self.entries]
        if not self.groups:
            return weight, bias
        alpha, beta = (F.pad(p, (0, self.new))[self.entries] for p in (self.alpha, self.beta))
        weight = torch.cat([self.old_weight, (1 + alpha[:, None]) * weight], 1)
        return weight, self.old_bias + (1 + alpha) * bias + beta
