"""Classifier heads that grow with the classes."""

from typing import Self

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
        self.align_rows(torch.arange(known, self.out_features), factor)

    @torch.no_grad()
    def align_rows(self, labels: Tensor, factor: float = 1.0) -> None:
        """Do the same for the rows of these labels, against all other rows."""
        chosen = torch.isin(torch.arange(self.out_features), labels).to(self.weight.device)
        if not chosen.all():
            norms = self.weight.norm(dim=1)
            self.weight[chosen] *= factor * norms[~chosen].mean() / norms[chosen].mean()


class ScaledCosineHead(nn.Module):
    """z_c = σ·cos(f, w_c), with rows drawn from U(±1/√d) and σ from 1 (Hou et al., CVPR 2019)."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        bound = features**-0.5
        self.weight = nn.Parameter(torch.empty(classes, features).uniform_(-bound, bound))
        self.sigma = nn.Parameter(torch.ones(1))

    @torch.no_grad()
    def grown(self, classes: int, features: int | None = None) -> Self:
        """Return a fresh, larger head with this one's σ, whose top-left block is this one."""
        known, width = self.weight.shape
        head = type(self)(features or width, classes).to(self.weight)
        head.weight[:known, :width] = self.weight
        head.sigma.copy_(self.sigma)
        return head

    def forward(self, features: Tensor) -> Tensor:
        return self.sigma * cosines(features, self.weight)


def cosines(rows: Tensor, others: Tensor) -> Tensor:
    """Return the cosine between each of `rows` and each of `others`."""
    return F.linear(F.normalize(rows, dim=1), F.normalize(others, dim=1))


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
        similar = cosines(features, self._all_proxies()).unflatten(1, (-1, self.proxies))
        return self.sigma * (similar.softmax(2) * similar).sum(2)

    def _all_proxies(self) -> Tensor:
        return self.new if self.old is None else torch.cat([self.old, self.new])

    def _draw(self, classes: int) -> nn.Parameter:
        bound = self.features**-0.5
        shape = classes * self.proxies, self.features
        return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
