"""The kernels of `conv_kernels` by Winograd's method, for the shapes that it suits."""

import math

import torch
from torch import Tensor

from ..conv_kernels import Geometry, Pair, native_backward, native_forward
from .library import PANEL, accepts, call

#: Stride 1 and padding 1, the only geometry that the kernels take.
SAME = ((1, 1), (1, 1))


def forward(
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    shape = (x.shape[0], weight.shape[0], *x.shape[2:])
    if not (
        _suits(x, weight, geometry)
        and accepts(x, weight, bias, addend)
        and (bias is None or bias.shape == shape[1:2])
        and (addend is None or addend.shape == shape)
    ):
        return native_forward(x, weight, geometry, bias, addend, relu)
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    filters = weight.permute(2, 3, 1, 0).reshape(-1)
    call("convolve", torch.get_num_threads(), *_sizes(x, weight), x, filters, bias, addend, relu, y)
    return y


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: tuple[bool, bool]
) -> Pair:
    if not (_suits(x, weight, geometry) and accepts(grad, x, weight)):
        return native_backward(grad, x, weight, geometry, wanted)
    grad_weight = _weight_gradient(grad, x, weight) if wanted[1] else None
    grad_x = forward(grad, weight.flip(2, 3).transpose(0, 1), geometry) if wanted[0] else None
    return grad_x, grad_weight


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    threads, (outputs, inputs) = torch.get_num_threads(), weight.shape[:2]
    shares = x.new_zeros(threads, 3, 3, inputs, outputs)
    call("filter_gradient", threads, *_sizes(x, weight), x, grad, shares)
    return torch.empty_like(weight).copy_(shares.sum(0).permute(3, 2, 0, 1))


def _sizes(x: Tensor, weight: Tensor) -> tuple[int, ...]:
    return x.shape[0], *x.shape[2:], x.shape[1], weight.shape[0]


def _suits(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    outputs, inputs = weight.shape[:2]
    return (
        x.dim() == 4
        and geometry == SAME
        and weight.shape[1:] == (x.shape[1], 3, 3)
        and inputs % PANEL == outputs % PANEL == 0
        and not torch.is_autocast_enabled("cpu")
        and repays(x, max(inputs, outputs))
    )


def repays(x: Tensor, channels: int) -> bool:
    """Say whether each thread gets enough 4×4 tiles to repay transforming the filter."""
    images, _, height, width = x.shape
    tiles = images * math.ceil(height / 4) * math.ceil(width / 4)
    return min(height, width) > 2 and tiles >= torch.get_num_threads() * max(16, channels // 8)
