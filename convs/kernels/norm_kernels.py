"""The arithmetic of training-mode BatchNorm + shortcut + ReLU, to second order.

Each piece has a form built on PyTorch's native kernels and a form for `torch.compile` to fuse.
Notation, per channel: s = 1/√(var + ε), x̂ = (x − mean)·s, ⟨u⟩ is the mean over batch and positions,
and P(u) = u − ⟨u⟩ − x̂·⟨u·x̂⟩. The backward pass is ∂x = γ·s·P(g), with g the gradient after the
ReLU's mask (Ioffe and Szegedy, 2015).
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .tensors import finish

Running = tuple[Tensor, Tensor, float, float]  # mean, variance, momentum, ε
Sums = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Saved(NamedTuple):
    """What the forward pass leaves for its derivatives. `y` is None without a ReLU."""

    x: Tensor
    y: Tensor | None
    weight: Tensor
    mean: Tensor
    invstd: Tensor


def _channels(values: Tensor) -> Tensor:
    return values.view(1, -1, 1, 1)


def _masked(grad: Tensor, y: Tensor | None) -> Tensor:
    return grad if y is None else torch.ops.aten.threshold_backward(grad, y, 0)


def _total(values: Tensor) -> Tensor:
    # Image by image first: channels alone are too few to share between threads.
    return values.sum((2, 3)).sum(0)


def native_forward(
    x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, running: Running, relu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the batch mean and s, and update the running statistics."""
    y, mean, invstd = torch.native_batch_norm(x, weight, bias, *running[:2], True, *running[2:])
    return finish(y, shortcut, relu), mean, invstd


def fusable_forward(
    x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, running: Running, relu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    running_mean, running_var, momentum, eps = running
    count = x.numel() // x.shape[1]
    wide = x.to(weight.dtype)
    # One pass gives both moments. Centring on the first image's mean keeps them from cancelling.
    pivot = wide[0].mean((1, 2))
    centred = wide - _channels(pivot)
    offset = _total(centred) / count
    variance = (_total(centred.square()) / count - offset.square()).clamp_min(0)
    mean, invstd = pivot + offset, (variance + eps).rsqrt()
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * (count / (count - 1)), momentum)
    y = (wide - _channels(mean)) * _channels(invstd * weight) + _channels(bias)
    if shortcut is not None:
        y = y + shortcut
    return (y.relu() if relu else y).to(x.dtype), mean, invstd


def native_backward(grad: Tensor, saved: Saved, has_shortcut: bool) -> tuple[Tensor | None, ...]:
    """Return the gradients of x, γ, β and the shortcut."""
    g = _masked(grad, saved.y)
    gradients = torch.ops.aten.native_batch_norm_backward(
        g, saved.x, saved.weight, None, None, saved.mean, saved.invstd, True, 0.0, (True,) * 3
    )
    return *gradients, g if has_shortcut else None


def fusable_backward(grad: Tensor, saved: Saved, has_shortcut: bool) -> tuple[Tensor | None, ...]:
    x, y, weight, mean, invstd = saved
    count = x.numel() // x.shape[1]
    g = _masked(grad, y)
    sum_gx, sum_g = fusable_sums(g, x, mean, invstd)
    scale = weight * invstd
    grad_x = _combine(saved, -scale * sum_g / count, -scale * sum_gx / count, (scale, g))
    return grad_x.to(x.dtype), sum_gx, sum_g, g if has_shortcut else None


def native_sums(u: Tensor, x: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, Tensor]:
    """Return Σ u·(x − mean)·invstd and Σ u, per channel."""
    _, weighted, plain = torch.ops.aten.native_batch_norm_backward(
        u, x, torch.ones_like(mean), None, None, mean, invstd, True, 0.0, (False, True, True)
    )
    return weighted, plain


def fusable_sums(u: Tensor, x: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, Tensor]:
    wide = u.to(mean.dtype)
    return _total(wide * (x - _channels(mean))) * invstd, _total(wide)


def second_order(
    sums: Sums,
    grad: Tensor,
    saved: Saved,
    first_sums: tuple[Tensor, Tensor],
    cotangents: tuple[Tensor, Tensor, Tensor, Tensor | None],
) -> tuple[Tensor, Tensor, Tensor]:
    """Differentiate the backward pass, given cotangents v, a, b, r of ∂x, ∂γ, ∂β and ∂shortcut.

    With c = ⟨v·g⟩ − ⟨v⟩·⟨g⟩ − ⟨v·x̂⟩·⟨g·x̂⟩, and N values per channel:

        for grad:  mask·(γ·s·P(v) + a·x̂ + b + r)
        for x:     a·s·P(g) − γ·s²·(c·x̂ + ⟨g·x̂⟩·P(v) + ⟨v·x̂⟩·P(g))
        for γ:     N·s·c
    """
    x, y, weight, mean, invstd = saved
    v, a, b, r = cotangents
    count = x.numel() // x.shape[1]
    g = _masked(grad, y)
    gx_mean, g_mean = (total / count for total in first_sums)
    vx_mean, v_mean = (total / count for total in sums(v, x, mean, invstd))
    covariance = sums(v, g, g_mean, torch.ones_like(mean))[0] / count
    c = covariance - vx_mean * gx_mean
    scale = weight * invstd

    for_grad = _combine(saved, b - scale * v_mean, a - scale * vx_mean, (scale, v))
    if r is not None:
        for_grad.add_(r)
    of_g, of_v = invstd * (a - scale * vx_mean), -invstd * scale * gx_mean
    constant = -of_g * g_mean - of_v * v_mean
    slope = -of_g * gx_mean - of_v * vx_mean - invstd * scale * c
    for_x = _combine(saved, constant, slope, (of_g, g), (of_v, v))
    return _masked(for_grad.to(x.dtype), y), for_x.to(x.dtype), count * invstd * c


def differentiable_second_order(
    grad: Tensor, saved: Saved, eps: float, cotangents: tuple[Tensor | None, ...]
) -> tuple[Tensor, ...]:
    """Like `second_order`, but slow and with derivatives of its own."""

    def backward(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        count, g = x.numel() // x.shape[1], _masked(grad, saved.y)
        centred = x - _channels(_total(x) / count)
        s = (_total(centred.square()) / count + eps).rsqrt()
        normal = centred * _channels(s)
        sum_gx, sum_g = _total(g * normal), _total(g)
        grad_x = _channels(weight * s) * (
            g - (_channels(sum_g) + normal * _channels(sum_gx)) / count
        )
        pairs = zip((grad_x, sum_gx, sum_g, g), cotangents, strict=True)
        return torch.stack([(a * b).sum() for a, b in pairs if b is not None]).sum()

    return torch.func.grad(backward, argnums=(0, 1, 2))(grad, saved.x, saved.weight)


def _combine(
    saved: Saved, constant: Tensor, slope: Tensor, *terms: tuple[Tensor, Tensor]
) -> Tensor:
    """Return constant + slope·x̂ + Σ factor·tensor, with per-channel coefficients."""
    slope = slope * saved.invstd
    total = torch.addcmul(_channels(constant - slope * saved.mean), saved.x, _channels(slope))
    for factor, tensor in terms:
        total.addcmul_(tensor, _channels(factor))
    return total
