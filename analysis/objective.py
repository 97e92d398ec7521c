"""A loss over fixed batches, as a function of some of a model's parameters."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..optimizers import BufferCopy, Derivatives, ParameterSpace, twice_differentiable
from ..utils.modes import undisturbed
from ..utils.seeding import seed_globally


def _size(batch: Any) -> int:
    if isinstance(batch, Tensor):
        return len(batch)
    return _size(next(iter(batch.values() if isinstance(batch, Mapping) else batch)))


class Objective:
    """L(w) = Σ n_b·loss(batch b) / Σ n_b, with n_b the length of the batch's first tensor.

    `loss` returns a batch's mean loss. Without `batches` it takes no argument. Vectors are flat
    (see `space`), and offsets are relative to the model's weights. Every measure leaves the
    weights, buffers, gradients, modes and random state as they were.

    `keep_graphs` saves a third of each Hessian product, but holds every batch's graph in memory.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        batches: Iterable[Any] | None = None,
        parameters: Iterable[Tensor] | None = None,
        train_mode: bool = False,
        keep_graphs: bool = False,
    ) -> None:
        self.model, self._loss, self._train_mode = model, loss, train_mode
        self._arguments = [()] if batches is None else [(batch,) for batch in batches]
        if not self._arguments:
            raise ValueError("The objective needs at least one batch.")
        self.sizes = [_size(arguments) if arguments else 1 for arguments in self._arguments]
        self._shares = [size / sum(self.sizes) for size in self.sizes]
        trainable = (p for p in model.parameters() if p.requires_grad)
        self.space = ParameterSpace(trainable if parameters is None else parameters)
        self._keep_graphs = keep_graphs or len(self.sizes) == 1
        self._graphs: dict[int, Derivatives] = {}
        self._active = self._checked = self._differentiates = False

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Prepare the model once for many evaluations, and put everything back afterwards."""
        if self._active:
            yield
            return
        buffers = BufferCopy(self.model).save()
        with undisturbed(self.model), twice_differentiable(), torch.enable_grad():
            self.model.train(self._train_mode).requires_grad_(False)
            for parameter in self.space.parameters:
                parameter.requires_grad_(True)
            self._active = True
            try:
                yield
            finally:
                self._active = False
                self._graphs.clear()
                buffers.restore()

    def value(self, offset: Tensor | None = None) -> float:
        with self._at(offset):
            if not self._differentiates:
                try:
                    with torch.no_grad():
                        return self._mean_loss()
                except RuntimeError:
                    # The loss may take a gradient of its own, as a gradient penalty does.
                    self._differentiates = True
            return self._mean_loss()

    def gradient(self, offset: Tensor | None = None) -> Tensor:
        with self._at(offset):
            return self._mean(self.batch_gradient)

    def batch_gradient(self, batch: int) -> Tensor:
        with self.measuring():
            return Derivatives(self._batch_loss(batch), self.space).gradient

    def hessian_product(self, vector: Tensor, offset: Tensor | None = None) -> Tensor:
        keep = self._keep_graphs and offset is None

        def product(batch: int) -> Tensor:
            kept = self._graphs.get(batch)
            derivatives = kept or Derivatives(self._batch_loss(batch), self.space, True)
            if not self._checked:
                derivatives.require_exact()
                self._checked = True
            if keep:
                self._graphs[batch] = derivatives
            return derivatives.hessian_product(vector, keep_graph=keep)

        with self._at(offset):
            return self._mean(product)

    def random_vector(self, generator: torch.Generator) -> Tensor:
        """Draw a standard normal vector."""
        vector = torch.randn(self.space.size, generator=generator, dtype=self.space.dtype)
        return vector.to(self.space.device)

    def _mean_loss(self) -> float:
        shares = enumerate(self._shares)
        return float(sum(share * self._batch_loss(batch).detach() for batch, share in shares))

    def _mean(self, of_batch: Callable[[int], Tensor]) -> Tensor:
        total = self.space.zeros()
        for batch, share in enumerate(self._shares):
            total.add_(of_batch(batch), alpha=share)
        return total

    def _batch_loss(self, batch: int) -> Tensor:
        # The same dropout masks every time, or the Hessian would not be one matrix.
        seed_globally(self.space.device, "objective", batch)
        return self._loss(*self._arguments[batch])

    @contextmanager
    def _at(self, offset: Tensor | None) -> Iterator[None]:
        with self.measuring():
            if offset is None:
                yield
                return
            self._graphs.clear()
            weights = self.space.read()
            self.space.write(weights + offset)
            try:
                yield
            finally:
                self.space.write(weights)
