"""Convolution with a hand-derived second derivative.

Stock double backward finds the weight's term by a convolution with batch and channels swapped, for
which the libraries have no good kernel. Here it is an ordinary backward pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function

from . import NATIVE, Kernels, selected_kernels
from .conv_kernels import Geometry, Pair


def convolve(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Return x ⋆ weight, without bias, dilation or groups."""
    if torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type):
        # Cast out here, where autograd differentiates the cast.
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight = x.to(dtype), weight.to(dtype)
    result: Tensor = _Convolution.apply(x, weight, geometry)
    return result


class _Convolution(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.kernels, ctx.geometry = selected_kernels(), geometry
        return ctx.kernels.conv_forward(x, weight, geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = grad, *ctx.saved_tensors, ctx.geometry, ctx.needs_input_grad[:2]
        if torch.is_grad_enabled():
            return *_ConvolutionBackward.apply(*arguments, ctx.kernels), None
        return *ctx.kernels.conv_backward(*arguments), None


class _ConvolutionBackward(Function):
    """The backward pass, which is linear in each argument.

    For cotangents u of ∂x and v of ∂w, its scalar is ⟨grad, u ⋆ w + x ⋆ v⟩. So grad receives two
    forward convolutions, and x and w receive one backward pass with (u, v) in their place.
    """

    @staticmethod
    def forward(
        ctx: Any,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        geometry: Geometry,
        wanted: Any,
        kernels: Kernels,
    ) -> Pair:
        ctx.save_for_backward(grad, x, weight)
        ctx.kernels, ctx.geometry = kernels, geometry
        ctx.set_materialize_grads(False)
        return kernels.conv_backward(grad, x, weight, geometry, wanted)

    @staticmethod
    def backward(ctx: Any, u: Tensor | None, v: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, x, weight = ctx.saved_tensors
        needs_grad, needs_x, needs_weight = ctx.needs_input_grad[:3]
        # A loss that takes a gradient of its own has this pass differentiated too.
        kernels, for_grad = NATIVE if torch.is_grad_enabled() else ctx.kernels, None
        for left, right in ((u, weight), (x, v)):
            if needs_grad and left is not None and right is not None:
                for_grad = kernels.conv_forward(left, right, ctx.geometry, addend=for_grad)
        wanted = (needs_x and v is not None, needs_weight and u is not None)
        pair: Pair = (None, None)
        if any(wanted):
            u, v = x if u is None else u, weight if v is None else v
            pair = kernels.conv_backward(grad, u, v, ctx.geometry, wanted)
        return for_grad, *pair, None, None, None
