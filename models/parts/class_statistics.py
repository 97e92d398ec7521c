"""What a learner keeps of a class in place of its images."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from .exact import exact_product
from .prototypes import by_class


class ClassStatistics(nn.Module):
    """Each class's prototype μ_c, and its covariance Σ_c: the `full` matrix or its diagonal."""

    counts: Tensor
    means: Tensor
    #: Σ (f − μ_c)(f − μ_c)ᵀ over a class's images.
    scatter: Tensor

    def __init__(self, features: int, classes: int, full: bool = False) -> None:
        super().__init__()
        self.full = full
        self.register_buffer("counts", torch.zeros(classes))
        self.register_buffer("means", torch.zeros(classes, features))
        self.register_buffer("scatter", torch.zeros(classes, *[features] * (1 + full)))

    def grown(self, classes: int) -> Self:
        larger = type(self)(self.means.shape[1], classes, self.full).to(self.means)
        for new, old in zip(larger.buffers(), self.buffers(), strict=True):
            new[: len(old)] = old
        return larger

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Pool these features with any that their classes had before (Chan et al., 1979)."""
        for label, rows in by_class(features, labels).items():
            earlier, mean = float(self.counts[label]), rows.mean(0)
            share, shift = len(rows) / (earlier + len(rows)), mean - self.means[label]
            spread = torch.cat([rows - mean, (earlier * share) ** 0.5 * shift[None]])
            scatter = exact_product(spread.T, spread) if self.full else spread.square().sum(0)
            self.scatter[label] += scatter
            self.means[label] += share * shift
            self.counts[label] += len(rows)

    def covariances(self, classes: Tensor | slice) -> Tensor:
        """Return Σ_c with the divisor n − 1. It is zero for a class of one image."""
        divisors = (self.counts[classes] - 1).clamp_min(1)
        return self.scatter[classes] / divisors.view(-1, *[1] * (1 + self.full))

    def draw(self, count: int, ridge: float, scales: Sequence[float] = ()) -> tuple[Tensor, Tensor]:
        """Return `count` vectors of each class from N(s_c·μ_c, Σ_c + ridge·I), and their labels."""
        vectors = []
        for label, mean in enumerate(self.means):
            covariance = self.covariances(slice(label, label + 1))[0]
            noise = torch.randn(count, len(mean)).to(mean)
            if self.full:
                # A Cholesky factor would fail where rounding has left an eigenvalue below −ridge.
                values, axes = torch.linalg.eigh(covariance.double())
                noise = noise @ (axes * (values.clamp_min(0) + ridge).sqrt() @ axes.T).to(mean)
            else:
                noise = noise * (covariance + ridge).sqrt()
            vectors.append((scales[label] if scales else 1) * mean + noise)
        return torch.cat(vectors), torch.arange(len(self.means)).repeat_interleave(count)


def recency(homes: Sequence[int]) -> list[float]:
    """Return s_c, which rises from 0.9 to 1 with the task that brought class c."""
    return [0.9 + 0.1 * (home + 1) / (max(homes) + 1) for home in homes]
