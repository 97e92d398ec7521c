"""Classifier heads that grow with the classes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LinearHead(nn.Linear):
    """A linear classifier with weights U(±√(3/d)) and zero bias."""

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="linear")
        nn.init.zeros_(self.bias)

    @torch.no_grad()
    def grown(self, classes: int, features: int | None = None) -> "LinearHead":
        """Return a fresh, larger head whose top-left block is this one."""
        head = LinearHead(features or self.in_features, classes).to(self.weight)
        head.weight[: self.out_features, : self.in_features] = self.weight
        head.bias[: self.out_features] = self.bias
        return head

    @torch.no_grad()
    def align(self, known: int, factor: float = 1.0) -> None:
        """Scale the new rows by factor·mean‖old row‖ / mean‖new row‖ (Zhao et al., CVPR 2020)."""
        norms = self.weight.norm(dim=1)
        self.weight[known:] *= factor * norms[:known].mean() / norms[known:].mean()


class CosineHead(nn.Module):
    """Local similarity classifier (Douillard et al., ECCV 2020).

    With s the cosines between the features and a class's proxies, its logit is σ·Σ softmax(s)·s.
    """

    def __init__(self, features: int, classes: int, proxies: int) -> None:
        super().__init__()
        self.features, self.proxies = features, proxies
        self.old: nn.Parameter | None = None
        self.new = self._draw(classes)
        self.sigma = nn.Parameter(torch.ones(1))

    def add_classes(self, count: int) -> None:
        """Move all proxies into the old block and draw a new one."""
        self.old = nn.Parameter(self._all_proxies().detach().clone())
        self.new = self._draw(count)

    def forward(self, features: Tensor) -> Tensor:
        cosines = F.linear(F.normalize(features, dim=1), F.normalize(self._all_proxies(), dim=1))
        cosines = cosines.unflatten(1, (-1, self.proxies))
        return self.sigma * (cosines.softmax(2) * cosines).sum(2)

    def _all_proxies(self) -> Tensor:
        return self.new if self.old is None else torch.cat([self.old, self.new])

    def _draw(self, classes: int) -> nn.Parameter:
        bound = self.features**-0.5
        return nn.Parameter(
            torch.empty(classes * self.proxies, self.features).uniform_(-bound, bound)
        )
