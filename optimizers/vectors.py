"""A set of parameters seen as one flat vector."""

from collections.abc import Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor


def unit(vector: Tensor) -> Tensor:
    """Return v / (‖v‖ + 1e-12), which is zero for a zero vector."""
    return vector / (norm(vector) + 1e-12)


def norm(vector: Tensor) -> Tensor:
    """Return ‖v‖. `sum` adds pairwise, so it stays accurate over millions of float32 entries."""
    return vector.square().sum().sqrt()


def orthogonal(vector: Tensor, other: Tensor) -> Tensor:
    """Return a⊥b = a − (a·unit(b))·unit(b), the part of `vector` at right angles to `other`."""
    along = unit(other)
    return vector - along.mul_(along.dot(vector))


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target with one multi-tensor call."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(list(targets), list(sources))


@torch.no_grad()
def copy_overlap(target: Tensor, source: Tensor) -> Tensor:
    """Copy the top-left block that both have into `target`, and return it."""
    if target.dim() == source.dim():
        block = tuple(slice(min(sizes)) for sizes in zip(target.shape, source.shape, strict=True))
        target[block].copy_(source[block])
    return target


class ParameterSpace:
    """Converts between one tensor per parameter and one flat vector of at least float32.

    A vector holds each parameter's entries in memory order, so channels-last weights are copied
    without a transpose. Use `split` to read it by parameter.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(parameters)
        if not self.parameters:
            raise ValueError("No parameter requires a gradient.")
        if len({p.device for p in self.parameters}) > 1:
            raise ValueError("All trainable parameters must be on one device.")
        self.device = self.parameters[0].device
        self.dtype = reduce(torch.promote_types, (p.dtype for p in self.parameters), torch.float32)
        self._sizes = [p.numel() for p in self.parameters]
        self._strides = [torch.empty_like(p, device="meta").stride() for p in self.parameters]
        self.size = sum(self._sizes)

    def zeros(self) -> Tensor:
        return torch.zeros(self.size, dtype=self.dtype, device=self.device)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Return views of `vector` shaped like the parameters."""
        parts = vector.contiguous().split(self._sizes)
        layout = zip(parts, self.parameters, self._strides, strict=True)
        return [part.as_strided(p.shape, stride) for part, p, stride in layout]

    def flatten(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """Join one tensor per parameter into a new vector. None counts as zero."""
        sources = [tensor for tensor in tensors if tensor is not None]
        new = torch.empty if len(sources) == len(self.parameters) else torch.zeros
        vector = new(self.size, dtype=self.dtype, device=self.device)
        pairs = zip(self.split(vector), tensors, strict=True)
        copy_all([part for part, tensor in pairs if tensor is not None], sources)
        return vector

    def read(self) -> Tensor:
        """Return a copy of the weights."""
        return self.flatten(self.parameters)

    def write(self, weights: Tensor) -> None:
        """Set the weights."""
        copy_all(self.parameters, self.split(weights))
        # Autocast would otherwise go on using its casts of the previous weights.
        torch.clear_autocast_cache()

    @torch.no_grad()
    def add(self, offset: Tensor) -> None:
        """Move the weights by `offset`."""
        torch._foreach_add_(self.parameters, self.split(offset))
        torch.clear_autocast_cache()
