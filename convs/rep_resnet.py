"""ResNets with a side branch on each convolution, for SSRE (Zhu et al., CVPR 2022)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .backbone import Backbone, BackboneSpec, StagedBackbone, register_backbone
from .layers import Conv, ConvNorm, Norm, has_hooks
from .resnet import NARROW, WIDE, _stages, _stem


class BiasedConv(Conv):
    """A `Conv` with a bias, drawn from U(±1/√fan_in)."""

    bias: nn.Parameter

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, size, stride)
        bound = (inputs * size * size) ** -0.5
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return self.with_weights(x, self.weight, self.bias)


class AdaptedConvNorm(nn.Module):
    """BN(conv(x) + adapter(x)). The 1×1 adapter runs as part of the 3×3 kernel's centre tap."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = BiasedConv(inputs, outputs, 3, stride)
        self.adapter = BiasedConv(inputs, outputs, 1, stride)
        self.norm = Norm(outputs)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if has_hooks(self.conv, self.adapter, self.norm):
            return self.norm(self.conv(x) + self.adapter(x), shortcut)
        weight, bias = self._joined()
        if self.norm.training:
            return self.norm(self.conv.with_weights(x, weight, bias), shortcut)
        scale, shift = self.norm.frozen_affine()
        weight = weight * scale.view(-1, 1, 1, 1)
        return self.conv.with_weights(x, weight, bias * scale + shift, shortcut, relu=True)

    @torch.no_grad()
    def merge(self) -> None:
        """Move the adapter into the 3×3 convolution, which leaves the function as it is."""
        for parameter, joined in zip(self.conv.parameters(), self._joined(), strict=True):
            parameter.copy_(joined)
        for parameter in self.adapter.parameters():
            parameter.zero_()

    def _joined(self) -> tuple[Tensor, Tensor]:
        centre = F.pad(self.adapter.weight, (1, 1, 1, 1))
        return self.conv.weight + centre, self.conv.bias + self.adapter.bias


class AdaptedBlock(nn.Module):
    """A basic block with adapters. Its projection has a bias, and no BatchNorm."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = AdaptedConvNorm(inputs, outputs, stride)
        self.second = AdaptedConvNorm(outputs, outputs)
        self.shortcut = BiasedConv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), self.shortcut(x))


def _register(name: str, widths: tuple[int, ...], depth: int) -> None:
    @register_backbone(f"{name}_rep")
    def build(spec: BackboneSpec) -> Backbone:
        stem = _stem(spec, widths[0], ConvNorm)
        return StagedBackbone(stem, [*_stages(widths, depth, AdaptedBlock)], widths[-1])


for _depth in (1, 2, 3, 5):
    _register(f"resnet{6 * _depth + 2}", NARROW, _depth)
_register("resnet18", WIDE, 2)
