"""Convolution with a hand-derived second derivative.

Stock double backward finds the weight's term by a convolution with batch and channels swapped, for
which the libraries have no good kernel. Here it is an ordinary backward pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional as F

Geometry = tuple[tuple[int, ...], tuple[int, ...]]  # stride, padding
Pair = tuple[Tensor | None, Tensor | None]


def convolve(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Return x ⋆ weight, without bias, dilation or groups."""
    if torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type):
        # Cast out here, where autograd differentiates the cast.
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight = x.to(dtype), weight.to(dtype)
    result: Tensor = _Convolution.apply(x, weight, geometry)
    return result


def _backward(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: Any) -> Pair:
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
        grad, x, weight, None, *geometry, (1, 1), False, (0, 0), 1, (*wanted, False)
    )
    return grad_x if wanted[0] else None, grad_weight if wanted[1] else None


class _Convolution(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return F.conv2d(x, weight, None, *geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        run = _ConvolutionBackward.apply if torch.is_grad_enabled() else _backward
        x, weight = ctx.saved_tensors
        return *run(grad, x, weight, ctx.geometry, ctx.needs_input_grad[:2]), None


class _ConvolutionBackward(Function):
    """The backward pass, which is linear in each argument.

    For cotangents u of ∂x and v of ∂w, its scalar is ⟨grad, u ⋆ w + x ⋆ v⟩. So grad receives two
    forward convolutions, and x and w receive one backward pass with (u, v) in their place.
    """

    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: Any
    ) -> Pair:
        ctx.save_for_backward(grad, x, weight)
        ctx.geometry = geometry
        ctx.set_materialize_grads(False)
        return _backward(grad, x, weight, geometry, wanted)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, u: Tensor | None, v: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, x, weight = ctx.saved_tensors
        needs_grad, needs_x, needs_weight = ctx.needs_input_grad[:3]
        for_grad = None
        for left, right in ((u, weight), (x, v)):
            if needs_grad and left is not None and right is not None:
                term = F.conv2d(left, right, None, *ctx.geometry)
                for_grad = term if for_grad is None else for_grad.add_(term)
        wanted = (needs_x and v is not None, needs_weight and u is not None)
        pair: Pair = (None, None)
        if any(wanted):
            u, v = x if u is None else u, weight if v is None else v
            pair = _backward(grad, u, v, ctx.geometry, wanted)
        return for_grad, *pair, None, None
