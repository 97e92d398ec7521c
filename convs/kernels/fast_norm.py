"""Training-mode BatchNorm + shortcut + ReLU as one operation, with its own second derivative."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function

from . import Kernels, selected_kernels
from .norm_kernels import Running, Saved, differentiable_second_order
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
        ctx.settings = selected_kernels(), shortcut is not None, running[3]
        y, mean, invstd = ctx.settings[0].norm_forward(
            *map(_plain, (x, weight, bias, shortcut)), running, relu
        )
        ctx.save_for_backward(x, y if relu else None, weight, mean, invstd)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, *rest = ctx.saved_tensors
        # y only supplies the ReLU's mask, which is piecewise constant.
        gradients = _NormBackward.apply(ctx.settings, grad, x, _plain(y), *rest)
        return *gradients, None, None


class _NormBackward(Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Kernels, bool, float], grad: Tensor, *saved: Any) -> Any:
        chosen, has_shortcut, ctx.eps = settings
        gradients = chosen.norm_backward(_plain(grad), Saved(*map(_plain, saved)), has_shortcut)
        ctx.kernels = chosen
        ctx.save_for_backward(grad, *gradients[1:3], *saved)
        return gradients

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # The loss takes a gradient of its own.
            grad, _, _, *saved = ctx.saved_tensors
            found = differentiable_second_order(grad, Saved(*saved), ctx.eps, cotangents)
        else:
            grad, sum_gx, sum_g, *saved = map(_plain, ctx.saved_tensors)
            found = ctx.kernels.norm_second_order(
                grad, Saved(*saved), (sum_gx, sum_g), tuple(map(_plain, cotangents))
            )
        for_grad, for_x, for_weight = found
        return None, for_grad, for_x, None, for_weight, None, None
