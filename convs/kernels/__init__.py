"""The sets of kernels that the layers can run on. All compute the same mathematics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import conv_kernels, norm_kernels
from .cpu import conv as cpu_conv
from .cpu import norm as cpu_norm


class Kernels(NamedTuple):
    conv_forward: Callable[..., Tensor]
    conv_backward: Callable[..., conv_kernels.Pair]
    norm_forward: Callable[..., Any]
    norm_backward: Callable[..., Any]
    norm_second_order: Callable[..., Any]


#: PyTorch's own kernels, which need no compiler.
NATIVE = Kernels(
    conv_kernels.native_forward,
    conv_kernels.native_backward,
    norm_kernels.native_forward,
    norm_kernels.native_backward,
    partial(norm_kernels.second_order, norm_kernels.native_sums),
)
#: BatchNorm written out for `torch.compile` to fuse.
FUSABLE = NATIVE._replace(
    norm_forward=norm_kernels.fusable_forward,
    norm_backward=norm_kernels.fusable_backward,
    norm_second_order=partial(norm_kernels.second_order, norm_kernels.fusable_sums),
)
#: C++ for the CPU. It hands other devices, types and shapes to `NATIVE`.
CPU_KERNELS = Kernels(
    cpu_conv.forward, cpu_conv.backward, cpu_norm.forward, cpu_norm.backward, cpu_norm.second_order
)
_selected: ContextVar[Kernels] = ContextVar("kernels", default=NATIVE)


def fuse(kernel: Callable[..., Any], backend: str = "inductor") -> Callable[..., Any]:
    """Compile a kernel anew for each shape.

    That keeps rounding independent of which shapes came first, as resume needs.
    """
    compiled = torch.compile(kernel, dynamic=False, fullgraph=True, backend=backend)

    def call(*arguments: Any) -> Any:
        # The limits are per thread, and a GPU's backward pass has a thread of its own.
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, 256)
        config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, 1024)
        return compiled(*arguments)

    return call


@cache
def fused_kernels() -> Kernels:
    """Return `FUSABLE` under `torch.compile`. Each kernel compiles when it first meets a shape."""
    names = "norm_forward", "norm_backward", "norm_second_order"
    return FUSABLE._replace(**{name: fuse(getattr(FUSABLE, name)) for name in names})


def choose_kernels(compiled: bool, device: torch.device, recurring_shape: bool = True) -> Kernels:
    """Return a device's kernels. A GPU compiles anew for each shape, so rare ones go plain."""
    if compiled and device.type == "cpu":
        return CPU_KERNELS
    return fused_kernels() if compiled and recurring_shape else NATIVE


def selected_kernels() -> Kernels:
    return _selected.get()


@contextmanager
def use_kernels(chosen: Kernels) -> Iterator[None]:
    """Choose the kernels of forward passes made inside the block, and of their derivatives."""
    token = _selected.set(chosen)
    try:
        yield
    finally:
        _selected.reset(token)
