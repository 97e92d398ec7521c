"""Training-mode BatchNorm + shortcut + ReLU as one operation, with its own second derivative."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from . import norm_kernels as kernels
from .norm_kernels import Running, Saved


class Kernels(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    second_order: Callable[..., Any]


NATIVE = Kernels(
    kernels.native_forward,
    kernels.native_backward,
    partial(kernels.second_order, kernels.native_sums),
)
FUSABLE = Kernels(
    kernels.fusable_forward,
    kernels.fusable_backward,
    partial(kernels.second_order, kernels.fusable_sums),
)
_selected: ContextVar[Kernels] = ContextVar("kernels", default=NATIVE)


@cache
def compiled_kernels() -> Kernels:
    """Return the fused kernels. Each compiles when it first meets a shape."""
    config = torch._dynamo.config
    # A kernel per shape keeps rounding independent of which shapes came first, as resume needs.
    config.recompile_limit = max(config.recompile_limit, 256)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, 1024)
    return Kernels(*(torch.compile(piece, dynamic=False, fullgraph=True) for piece in FUSABLE))


@contextmanager
def use_kernels(chosen: Kernels) -> Iterator[None]:
    """Choose the kernels of forward passes made inside the block, and of their derivatives."""
    token = _selected.set(chosen)
    try:
        yield
    finally:
        _selected.reset(token)


def normalise(
    x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, running: Running, relu: bool
) -> Tensor:
    """Return relu(BatchNorm(x) + shortcut) with batch statistics, and update the running ones."""
    result: Tensor = _Norm.apply(x, weight, bias, shortcut, running, relu)
    return result


def _plain(tensor: Any) -> Any:
    """Give kernels one layout and no autograd flags: any variety would cost a compilation."""
    if tensor is None:
        return None
    layout = torch.channels_last if tensor.dim() == 4 else torch.contiguous_format
    return tensor.detach().contiguous(memory_format=layout)


class _Norm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        shortcut: Tensor | None,
        running: Running,
        relu: bool,
    ) -> Tensor:
        ctx.kernels, ctx.has_shortcut = _selected.get(), shortcut is not None
        y, mean, invstd = ctx.kernels.forward(
            *map(_plain, (x, weight, bias, shortcut)), running, relu
        )
        ctx.save_for_backward(x, y if relu else None, weight, mean, invstd)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, *rest = ctx.saved_tensors
        # y only supplies the ReLU's mask, which is piecewise constant.
        gradients = _NormBackward.apply(ctx.kernels, ctx.has_shortcut, grad, x, _plain(y), *rest)
        return *gradients, None, None


class _NormBackward(Function):
    @staticmethod
    def forward(ctx: Any, chosen: Kernels, has_shortcut: bool, grad: Tensor, *saved: Any) -> Any:
        gradients = chosen.backward(_plain(grad), Saved(*map(_plain, saved)), has_shortcut)
        ctx.kernels = chosen
        ctx.save_for_backward(grad, *gradients[1:3], *saved)
        return gradients

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, sum_gx, sum_g, *saved = map(_plain, ctx.saved_tensors)
        for_grad, for_x, for_weight = ctx.kernels.second_order(
            grad, Saved(*saved), (sum_gx, sum_g), tuple(map(_plain, cotangents))
        )
        return None, None, for_grad, for_x, None, for_weight, None, None
