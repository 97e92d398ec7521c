"""Prototypes: the mean feature of each class."""

from typing import Self

import torch
from torch import Tensor

from ...convs.heads import ScaledCosineHead


def by_class(features: Tensor, labels: Tensor) -> dict[int, Tensor]:
    """Return the rows of `features` under each label that occurs, in rising order."""
    labels, order = labels.cpu().sort(stable=True)
    classes, counts = labels.unique_consecutive(return_counts=True)
    return dict(zip(classes.tolist(), features[order].split(counts.tolist()), strict=True))


def pool_means(means: Tensor, counts: Tensor, features: Tensor, labels: Tensor) -> None:
    """Add features to each class's mean and count, in place."""
    for label, rows in by_class(features, labels).items():
        earlier = counts[label] * means[label]
        counts[label] += len(rows)
        means[label] = (earlier + rows.sum(0)) / counts[label]


class PrototypeHead(ScaledCosineHead):
    """A cosine head whose rows are set to prototypes (Qi et al., CVPR 2018)."""

    #: How many images each row is the mean of.
    counts: Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features, classes)
        self.register_buffer("counts", torch.zeros(classes))

    def grown(self, classes: int, features: int | None = None) -> Self:
        head = super().grown(classes, features)
        head.counts[: len(self.counts)] = self.counts
        return head

    @torch.no_grad()
    def imprint(self, features: Tensor, labels: Tensor) -> None:
        """Set w_c to the mean of all the features that class c has been given, now or before."""
        pool_means(self.weight, self.counts, features, labels)
