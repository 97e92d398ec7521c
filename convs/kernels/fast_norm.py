"""Training-mode BatchNorm + shortcut + ReLU as one operation, with its own second derivative."""

from typing import Any

from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from . import Kernels, selected_kernels
from .norm_kernels import Running, Saved
from .tensors import dense


def normalise(
    x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, running: Running, relu: bool
) -> Tensor:
    """Return relu(BatchNorm(x) + shortcut) with batch statistics, and update the running ones."""
    result: Tensor = _Norm.apply(x, weight, bias, shortcut, running, relu)
    return result


def _plain(tensor: Any) -> Any:
    """Give kernels one layout and no autograd flags: any variety would cost a compilation."""
    return None if tensor is None else dense(tensor.detach())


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
        ctx.kernels, ctx.has_shortcut = selected_kernels(), shortcut is not None
        y, mean, invstd = ctx.kernels.norm_forward(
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
        gradients = chosen.norm_backward(_plain(grad), Saved(*map(_plain, saved)), has_shortcut)
        ctx.kernels = chosen
        ctx.save_for_backward(grad, *gradients[1:3], *saved)
        return gradients

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, sum_gx, sum_g, *saved = map(_plain, ctx.saved_tensors)
        for_grad, for_x, for_weight = ctx.kernels.norm_second_order(
            grad, Saved(*saved), (sum_gx, sum_g), tuple(map(_plain, cotangents))
        )
        return None, None, for_grad, for_x, None, for_weight, None, None
