"""The loss along lines and planes through the weights (Li et al., NeurIPS 2018)."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..utils.seeding import generator
from .objective import Objective
from .spectrum import progress


def filter_normalised_direction(objective: Objective, seed: int = 0) -> Tensor:
    """Draw a Gaussian direction whose filters have the norms of the weights' filters.

    Biases and BatchNorm parameters get zero, unless they are all there is.
    """
    direction = objective.random_vector(generator("direction", seed))
    parameters = objective.space.parameters
    any_filters = any(weight.dim() > 1 for weight in parameters)
    for part, weight in zip(objective.space.split(direction), parameters, strict=True):
        if weight.dim() <= 1 and any_filters:
            part.zero_()
            continue
        within = tuple(range(1, weight.dim())) or None
        norms = [torch.linalg.vector_norm(t, 2, within, True) for t in (weight.detach(), part)]
        part.mul_(norms[0] / norms[1])
    return direction


def loss_landscape(
    objective: Objective, directions: Sequence[Tensor], axes: Sequence[Sequence[float]]
) -> np.ndarray:
    """Return L(w + Σ a_i·direction_i) on a grid, indexed in the order of `axes`."""
    points, losses = list(product(*axes)), []
    with objective.measuring(), progress("Landscape", len(points)) as bar:
        for point in points:
            steps = [a * direction for a, direction in zip(point, directions, strict=True)]
            losses.append(objective.value(torch.stack(steps).sum(0)))
            bar.update()
    return np.reshape(losses, [len(axis) for axis in axes])


class Plane(NamedTuple):
    """Two unit directions, a path's coordinates along them, and their shares of its variation."""

    directions: Tensor
    coordinates: list[list[float]]
    explained: list[float]


def principal_plane(offsets: Tensor) -> Plane:
    """Find the plane through the final weights that best fits a path, given as rows w_i − w."""
    if len(offsets) < 2:
        raise ValueError("A plane needs at least two points besides the final weights.")
    # The points are few and very long, so their Gram matrix stands in for an SVD.
    columns = (part.double() for part in offsets.split(2**20, dim=1))
    gram = torch.stack([part @ part.T for part in columns]).sum(0)
    variances, mixtures = torch.linalg.eigh(gram)
    right = F.normalize(mixtures.flip(1)[:, :2].T.to(offsets.dtype) @ offsets, eps=1e-30)
    shares = variances.flip(0)[:2].clamp_min(0) / gram.trace()
    return Plane(right, (offsets @ right.T).tolist(), shares.tolist())
