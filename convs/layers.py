"""The convolution and BatchNorm layers that the backbones are made of."""

import torch
from torch import Tensor, nn

from .kernels import selected_kernels
from .kernels.fast_conv import convolve
from .kernels.fast_norm import normalise
from .kernels.tensors import finish


class Conv(nn.Conv2d):
    """A same-padded convolution without bias, drawn from N(0, 2/(k²·c_out)) (He et al., 2015)."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, size, stride, size // 2, bias=False)
        self.geometry = ((stride, stride), (size // 2, size // 2))

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        return self.with_weights(x, self.weight)

    def with_weights(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        shortcut: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        """Return x ⋆ weight + bias + shortcut, through a ReLU if asked for."""
        if not torch.is_grad_enabled():
            return selected_kernels().conv_forward(x, weight, self.geometry, bias, shortcut, relu)
        y = convolve(x, weight, self.geometry)
        return finish(y if bias is None else y.add_(bias.view(1, -1, 1, 1)), shortcut, relu)


class Norm(nn.BatchNorm2d):
    """BatchNorm, then an optional shortcut, then an optional ReLU."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def __init__(self, channels: int, relu: bool = True) -> None:
        super().__init__(channels)
        self.relu = relu

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        # One image with a 1×1 map has no variance, so it uses the running statistics too.
        if not self.training or x.numel() == x.shape[1]:
            scale, shift = (values.view(1, -1, 1, 1) for values in self.frozen_affine())
            return finish(torch.addcmul(shift, x, scale), shortcut, self.relu)
        self.num_batches_tracked.add_(1)
        running = (self.running_mean, self.running_var, self.momentum, self.eps)
        return normalise(x, self.weight, self.bias, shortcut, running, self.relu)

    def frozen_affine(self) -> tuple[Tensor, Tensor]:
        """Return the scale and shift that the running statistics amount to."""
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return scale, self.bias - self.running_mean.clone() * scale


def has_hooks(*layers: nn.Module) -> bool:
    """Say whether someone watches these layers, so that each must be called by itself."""
    return any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)


class ConvNorm(nn.Module):
    """`Conv` then `Norm`. In eval mode the norm is folded into the convolution's weights."""

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int = 1, relu: bool = True
    ) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, size, stride)
        self.norm = Norm(outputs, relu)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if self.norm.training or has_hooks(self.conv, self.norm):
            return self.norm(self.conv(x), shortcut)
        scale, shift = self.norm.frozen_affine()
        weight = self.conv.weight * scale.view(-1, 1, 1, 1)
        return self.conv.with_weights(x, weight, shift, shortcut, self.norm.relu)
