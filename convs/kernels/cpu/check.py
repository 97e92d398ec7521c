"""A trial of the C++ kernels, because each machine builds them with its own compiler."""

from typing import Any

import torch
from torch import Tensor

from .. import CPU_KERNELS, NATIVE, Kernels
from ..norm_kernels import Saved
from .conv import SAME
from .library import build


def check_cpu_kernels() -> None:
    """Build the kernels, and raise an error unless each agrees with PyTorch's."""
    build(torch.float32)
    for found, expected in zip(_trial(CPU_KERNELS), _trial(NATIVE), strict=True):
        if not (found - expected).norm() <= 1e-4 * expected.norm():
            raise ArithmeticError("the compiled kernels disagree with PyTorch's")


def _trial(kernels: Kernels) -> list[Any]:
    random = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, dtype=torch.float32)

    # Enough images for every thread to have its tiles.
    x, y, grad, v = draw(4, 3 * torch.get_num_threads(), 32, 9, 10)
    filters = draw(32, 32, 3, 3)
    weight, bias, mean, invstd, a, b = draw(6, 32)
    saved, running = Saved(x, y, weight, mean, invstd), (mean.clone(), invstd.abs(), 0.1, 1e-5)
    first = kernels.norm_backward(grad, saved, True)
    return [
        kernels.conv_forward(x, filters, SAME, bias, y, True),
        *kernels.conv_backward(grad, x, filters, SAME, (True, True)),
        *kernels.norm_forward(x, weight, bias, y, running, True),
        *running[:2],
        *first,
        *kernels.norm_second_order(grad, saved, first[1:3], (v, a, b, y)),
    ]
