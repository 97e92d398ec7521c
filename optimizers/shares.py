"""A batch in shares, taken one after another, by several processes, or both.

With weights aᵢ, the loss is Σ aᵢ·Lᵢ / Σ aᵢ. Its gradient and Hessian products are the same sums,
and a rule sees only those. Adding up whole steps would be another algorithm, m-sharpness.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .closure import Closure, call_closure
from .hessian import Derivatives, twice_differentiable
from .peers import Peers
from .probe import Probe, RandomState, drawing_from
from .vectors import unit


class Share(NamedTuple):
    """A part of a batch: a closure that returns its mean loss, and its number of images."""

    closure: Closure
    weight: float = 1


def checked_shares(shares: Iterable[Closure | tuple[Closure, float]]) -> list[Share]:
    """Return the shares that have any weight. A bare closure has the weight 1."""
    listed = [Share(*share) if isinstance(share, tuple) else Share(share) for share in shares]
    if not all(callable(share.closure) and share.weight >= 0 for share in listed):
        raise TypeError("Each share must be a closure, or a closure and a weight of at least 0.")
    return [share for share in listed if share.weight]


class SummingProbe(Probe):
    """A `Probe` whose passes add up `shares`, which it goes through once in each pass.

    Every share starts from the same buffers, and those that the first one leaves are kept.
    """

    def __init__(self, shares: Iterable[Any], peers: Peers | None, *rest: Any, **more: Any) -> None:
        super().__init__(lambda: NotImplemented, *rest, **more)
        self._shares, self._peers, self._evaluated = shares, peers, False
        self._buffers_after.save()
        #: Where the loss's own random stream stands, if the rule draws from another.
        self._own_draws: RandomState | None = None
        if peers and peers.seeds_differ:
            self._own_draws = RandomState(self._space.device)
            peers.seed_alike(self._space.device, self.step)

    def _gradient(self, offset: Tensor | None) -> Tensor:
        return self._sum_gradients(offset, second_order=False)[0]

    def gradient_and_sharpness(self, offset: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The product needs the whole gradient first, so all shares but the last are run again."""
        gradient, weight, taken, derivatives = self._sum_gradients(offset, second_order=True)
        along, product = unit(gradient), self._space.zeros()
        for share, draws in reversed(taken):
            if derivatives is None:
                with drawing_from(draws):
                    derivatives = self._evaluate(share, second_order=True)[1]
            if not self.step:
                derivatives.require_exact()
            product += derivatives.hessian_product(along).mul_(share.weight)
            derivatives = None
        if self._peers:
            self._peers.add_up(product)
        self.hessian_products += 1
        return gradient, product.div_(weight)

    def restore(self, succeeded: bool) -> None:
        super().restore(succeeded)
        if self._own_draws:
            self._own_draws.restore()
        if succeeded and self._peers:
            self._peers.share_buffers(self._model)

    def _sum_gradients(
        self, offset: Tensor | None, second_order: bool
    ) -> tuple[Tensor, Tensor, list[tuple[Share, RandomState]], Derivatives | None]:
        """Return g, the total weight, each share with its draws, and the last share's graph."""
        self._move_to(offset)
        space, taken, last = self._space, [], None
        # One tensor, so that the processes exchange one message.
        sizes = [space.size, 1, 1, len(space.parameters)]
        sums = torch.zeros(sum(sizes), dtype=space.dtype, device=space.device)
        gradient, loss, weight, reached = sums.split(sizes)
        with self._draws_of_the_loss():
            shares = checked_shares(self._shares)
            if not shares and not self._peers:
                raise ValueError("step() needs at least one share with a weight above 0.")
            for number, share in enumerate(shares, 1):
                taken.append((share, RandomState(space.device)))
                value, last = self._evaluate(share, second_order and number == len(shares))
                gradient += last.gradient.mul_(share.weight)
                loss += value.to(loss.dtype).reshape(1) * share.weight
                weight += share.weight
                self._note_reached(last.reached)
        if self._peers:
            # A process that reaches every parameter need not wait for its GPU to learn more.
            everywhere = all(self.reached)
            reached += 1 if everywhere else reached.new_tensor(self.reached)
            self._peers.add_up(sums)
            if not everywhere:
                self._note_reached((reached > 0).tolist())
        if self.loss is None:
            self.loss = (loss / weight)[0]
        self.gradients += 1
        return gradient.div_(weight), weight, taken, last

    def _evaluate(self, share: Share, second_order: bool) -> tuple[Tensor, Derivatives]:
        if self._evaluated:
            self._buffers_before.restore()
        with twice_differentiable() if second_order else nullcontext():
            loss = call_closure(share.closure, self._space.parameters)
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
