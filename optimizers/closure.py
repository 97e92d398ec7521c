"""Calling the user's loss."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Closure = Callable[[], Tensor]


def call_closure(closure: Closure, parameters: Sequence[Tensor]) -> Tensor:
    """Return the closure's loss, or explain how it broke the contract. Gradients must be None."""
    with torch.enable_grad():
        loss = closure()
    if any(p.grad is not None for p in parameters):
        raise RuntimeError(
            "The closure called backward(). It must only return the loss: "
            "this optimizer computes the gradients itself."
        )
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise RuntimeError(
            "The closure must return the loss as a scalar tensor that depends on a trainable "
            "parameter, without calling backward(), item() or detach()."
        )
    return loss
