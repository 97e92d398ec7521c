"""A batch in micro-batches, taken one after another, by several processes, or both.

With weights aᵢ, the loss is Σ aᵢ·Lᵢ / Σ aᵢ. Its gradient and Hessian products are the same sums,
and a rule sees only those. Adding up whole steps would be another algorithm, m-sharpness.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .closure import Closure, call_closure
from .distributed import Communicator
from .hessian import Derivatives, twice_differentiable
from .probe import Probe, RandomState, drawing_from
from .vectors import unit


class MicroBatch(NamedTuple):
    """A part of a batch: a closure that returns its mean loss, and its number of images."""

    closure: Closure
    weight: float = 1


def checked_micro_batches(
    micro_batches: Iterable[Closure | tuple[Closure, float]],
) -> list[MicroBatch]:
    """Return the micro-batches that have any weight. A bare closure has the weight 1."""
    listed = [
        MicroBatch(*micro_batch) if isinstance(micro_batch, tuple) else MicroBatch(micro_batch)
        for micro_batch in micro_batches
    ]
    if not all(callable(micro_batch.closure) and micro_batch.weight >= 0 for micro_batch in listed):
        raise TypeError(
            "Each micro-batch must be a closure, or a closure and a weight of at least 0."
        )
    return [micro_batch for micro_batch in listed if micro_batch.weight]


class AccumulatingProbe(Probe):
    """A `Probe` whose passes add up `micro_batches`, which it goes through once in each pass.

    Every micro-batch starts from the same buffers, and those that the first one leaves are kept.
    """

    def __init__(
        self,
        micro_batches: Iterable[Any],
        communicator: Communicator | None,
        *rest: Any,
        **more: Any,
    ) -> None:
        super().__init__(lambda: NotImplemented, *rest, **more)
        self._micro_batches, self._communicator, self._evaluated = (
            micro_batches,
            communicator,
            False,
        )
        self._buffers_after.save()
        #: Where the loss's own random stream stands, if the rule draws from another.
        self._own_draws: RandomState | None = None
        if communicator and communicator.seeds_differ:
            self._own_draws = RandomState(self._space.device)
            communicator.sync_seed(self._space.device, self.step)

    def _gradient(self, offset: Tensor | None) -> Tensor:
        return self._sum_gradients(offset, second_order=False)[0]

    def gradient_and_sharpness(self, offset: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The product needs the whole gradient first, so all parts but the last are run again."""
        gradient, weight, taken, derivatives = self._sum_gradients(offset, second_order=True)
        along, product = unit(gradient), self._space.zeros()
        for micro_batch, draws in reversed(taken):
            if derivatives is None:
                with drawing_from(draws):
                    derivatives = self._evaluate(micro_batch, second_order=True)[1]
            if not self.step:
                derivatives.require_exact()
            product += derivatives.hessian_product(along).mul_(micro_batch.weight)
            derivatives = None
        if self._communicator:
            self._communicator.all_reduce(product)
        self.hessian_products += 1
        return gradient, product.div_(weight)

    def restore(self, succeeded: bool) -> None:
        super().restore(succeeded)
        if self._own_draws:
            self._own_draws.restore()
        if succeeded and self._communicator:
            self._communicator.broadcast_buffers(self._model)

    def _sum_gradients(
        self, offset: Tensor | None, second_order: bool
    ) -> tuple[Tensor, Tensor, list[tuple[MicroBatch, RandomState]], Derivatives | None]:
        """Return g, the total weight, each micro-batch with its draws, and the last one's graph."""
        self._move_to(offset)
        space, taken, last = self._space, [], None
        # One tensor, so that the processes exchange one message.
        sizes = [space.size, 1, 1, len(space.parameters)]
        sums = torch.zeros(sum(sizes), dtype=space.dtype, device=space.device)
        gradient, loss, weight, reached = sums.split(sizes)
        with self._draws_of_the_loss():
            micro_batches = checked_micro_batches(self._micro_batches)
            if not micro_batches and not self._communicator:
                raise ValueError("step() needs at least one micro-batch with a weight above 0.")
            for number, micro_batch in enumerate(micro_batches, 1):
                taken.append((micro_batch, RandomState(space.device)))
                value, last = self._evaluate(
                    micro_batch, second_order and number == len(micro_batches)
                )
                gradient += last.gradient.mul_(micro_batch.weight)
                loss += value.to(loss.dtype).reshape(1) * micro_batch.weight
                weight += micro_batch.weight
                self._note_reached(last.reached)
        if self._communicator:
            # A process that reaches every parameter need not wait for its GPU to learn more.
            everywhere = all(self.reached)
            reached += 1 if everywhere else reached.new_tensor(self.reached)
            self._communicator.all_reduce(sums)
            if not everywhere:
                self._note_reached((reached > 0).tolist())
        if self.loss is None:
            self.loss = (loss / weight)[0]
        self.gradients += 1
        return gradient.div_(weight), weight, taken, last

    def _evaluate(self, micro_batch: MicroBatch, second_order: bool) -> tuple[Tensor, Derivatives]:
        if self._evaluated:
            self._buffers_before.restore()
        with twice_differentiable() if second_order else nullcontext():
            loss = call_closure(micro_batch.closure, self._space.parameters)
        if not self._evaluated:
            self._evaluated = True
            self._buffers_after.save()
        with torch.enable_grad():
            return loss.detach(), Derivatives(loss, self._space, second_order)

    @contextmanager
    def _draws_of_the_loss(self) -> Iterator[None]:
        replayed = None if self.loss is None else self._random
        with drawing_from(replayed or self._own_draws):
            yield
            if self._own_draws and not replayed:
                self._own_draws = RandomState(self._space.device)
