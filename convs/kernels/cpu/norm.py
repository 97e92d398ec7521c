"""The kernels of `norm_kernels` in C++, for the shapes that they take."""

import torch
from torch import Tensor

from .. import norm_kernels as native
from ..norm_kernels import Running, Saved
from .library import PANEL, accepts, call


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, running: Running, relu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    running_mean, running_var, momentum, eps = running
    if not _suits(x, (shortcut,), (weight, bias, running_mean, running_var)):
        return native.native_forward(x, weight, bias, shortcut, running, relu)
    results = _image_like(x), x.new_empty(len(weight)), x.new_empty(len(weight))
    statistics = running_mean, running_var, float(momentum), float(eps)
    _call("norm_forward", x, x, weight, bias, shortcut, *statistics, relu, *results)
    return results


def backward(grad: Tensor, saved: Saved, has_shortcut: bool) -> tuple[Tensor | None, ...]:
    if not _suits(saved.x, (grad, saved.y), (saved.weight, saved.mean, saved.invstd)):
        return native.native_backward(grad, saved, has_shortcut)
    results = (
        _image_like(grad),
        torch.empty_like(saved.mean),
        torch.empty_like(saved.mean),
        _image_like(grad) if has_shortcut else None,
    )
    _call("norm_backward", grad, grad, *saved, *results)
    return results


def second_order(
    grad: Tensor,
    saved: Saved,
    first_sums: tuple[Tensor, Tensor],
    cotangents: tuple[Tensor, Tensor, Tensor, Tensor | None],
) -> tuple[Tensor, Tensor, Tensor]:
    v, a, b, r = cotangents
    if not _suits(saved.x, (grad, saved.y, v, r), (saved.weight, *first_sums, a, b)):
        return native.second_order(native.native_sums, grad, saved, first_sums, cotangents)
    results = _image_like(grad), _image_like(grad), torch.empty_like(saved.mean)
    _call("norm_second_order", grad, grad, *saved, *first_sums, *cotangents, *results)
    return results


def _suits(x: Tensor, images: tuple[Tensor | None, ...], per_channel: tuple[Tensor, ...]) -> bool:
    return (
        x.dim() == 4
        and x.numel() > x.shape[1]
        and x.shape[1] % PANEL == 0
        and accepts(x, *images, *per_channel)
        and all(image is None or image.shape == x.shape for image in images)
        and all(values.shape == x.shape[1:2] and values.is_contiguous() for values in per_channel)
    )


def _image_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last)


def _call(name: str, like: Tensor, *arguments: Tensor | float | None) -> None:
    channels = like.shape[1]
    call(name, torch.get_num_threads(), like.numel() // channels, channels, *arguments)
