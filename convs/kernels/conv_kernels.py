"""A convolution and its backward pass on PyTorch's native kernels, without dilation or groups."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .tensors import finish

Geometry = tuple[tuple[int, ...], tuple[int, ...]]  # stride, padding
Pair = tuple[Tensor | None, Tensor | None]


def native_forward(
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Return x ⋆ weight + bias + addend, through a ReLU if asked for."""
    return finish(F.conv2d(x, weight, bias, *geometry), addend, relu)


def native_backward(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: tuple[bool, bool]
) -> Pair:
    """Return the gradients of x and the weight, or None for one that is not wanted."""
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
        grad, x, weight, None, *geometry, (1, 1), False, (0, 0), 1, (*wanted, False)
    )
    return grad_x if wanted[0] else None, grad_weight if wanted[1] else None
