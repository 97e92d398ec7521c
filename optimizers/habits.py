"""Errors for habits from ordinary training loops, which would give a wrong step here."""

import gc
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

_SCALED = (
    "GradScaler cannot unscale the gradients that this optimizer takes itself. Return the plain "
    "loss from the closure, and use bfloat16 autocast, which needs no scaler."
)


class Habits:
    """Watches one optimizer's steps."""

    def __init__(self) -> None:
        self._left: dict[Tensor, int] = {}
        self._first_step = self._first_loss = True

    def after_step(self, parameters: Sequence[Tensor]) -> None:
        """Note the gradients that the step leaves behind, to tell them from the caller's."""
        self._left = {p.grad: p.grad._version for p in parameters if p.grad is not None}

    def before_step(self, parameters: Sequence[Tensor], scaled: bool, alone: bool) -> None:
        """`alone` says that the step takes gradients which no other process will hear of."""
        gradients = (p.grad for p in parameters if p.grad is not None)
        if scaled:
            raise RuntimeError(_SCALED)
        if any(self._left.get(g) != g._version and g.abs().sum() != 0 for g in gradients):
            raise RuntimeError(
                "The parameters have gradients from a backward() before step(), which it cannot "
                "use. Put the whole loss into the closure, give step() a list of closures to "
                "accumulate, and pass clip_norm to create_optimizer to clip. If those gradients "
                "are for something else, call zero_grad() first."
            )
        if alone and self._first_step and _wrapped_for_several_processes(parameters):
            raise RuntimeError(
                "This optimizer was made from the model inside DistributedDataParallel, so the "
                "processes would drift apart. Create it from the wrapped model."
            )
        self._first_step &= not alone
        self._left = {}

    def checked(self, closure: Any) -> Any:
        """Return the closure, or its shares, so that the very first loss is looked at."""
        if not self._first_loss:
            return closure
        if not callable(closure):
            if isinstance(closure, tuple) and len(closure) == 2 and not callable(closure[1]):
                return self.checked(closure[0]), closure[1]
            return [*map(self.checked, closure)] if isinstance(closure, list | tuple) else closure

        def watched() -> Any:
            loss = closure()
            if self._first_loss and _is_scaled(loss):
                raise RuntimeError(_SCALED)
            self._first_loss = False
            return loss

        return watched


def _is_scaled(loss: Any) -> bool:
    """Say whether one of the last operations multiplied it by a large power of two in a tensor."""
    node = getattr(loss, "grad_fn", None)
    for _ in range(3):
        multiplies = node and node.name() == "MulBackward0"
        factor = getattr(node, "_saved_other", None) if multiplies else None
        if isinstance(factor, Tensor) and factor.dtype == torch.float32 and factor.numel() == 1:
            mantissa, exponent = math.frexp(float(factor.detach()))
            if not factor.requires_grad and mantissa == 0.5 and exponent > 7:
                return True
        node = node.next_functions[0][0] if node and node.next_functions else None
    return False


def _wrapped_for_several_processes(parameters: Iterable[Tensor]) -> bool:
    group = torch.distributed
    if not (group.is_available() and group.is_initialized() and group.get_world_size() > 1):
        return False
    wrappers = (each for each in gc.get_objects() if type(each) is DistributedDataParallel)
    return any(not {*parameters}.isdisjoint(wrapper.parameters()) for wrapper in wrappers)
