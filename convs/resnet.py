"""Residual networks (He et al., CVPR 2016 and ECCV 2016), in PyCIL's variants."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .backbone import BACKBONES, Backbone, BackboneSpec, StagedBackbone, register_backbone
from .layers import Conv, ConvNorm, Norm

NARROW, WIDE = (16, 32, 64), (64, 128, 256, 512)
#: The blocks in each stage of ResNet-34 and ResNet-50.
DEEP = (3, 4, 6, 3)


class PadShortcut(nn.Module):
    """Keeps every other row and column, and appends as many zero channels again."""

    def forward(self, x: Tensor) -> Tensor:
        # A slice's gradient is laid out in the order of its axes, so put the channels last.
        kept = x.permute(0, 2, 3, 1)[:, ::2, ::2]
        return F.pad(kept, (0, x.shape[1])).permute(0, 3, 1, 2)


class Block(nn.Module):
    """conv, BN, ReLU, conv, BN, add the shortcut, ReLU."""

    def __init__(self, inputs: int, outputs: int, project: bool) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = ConvNorm(inputs, outputs, 3, stride)
        self.second = ConvNorm(outputs, outputs, 3)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            self.shortcut = ConvNorm(inputs, outputs, 1, 2, False) if project else PadShortcut()

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), self.shortcut(x))


class Bottleneck(nn.Module):
    """Convolutions of size 1, 3 and 1, through a quarter of the width. The second one strides."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        # The first stage widens the stem's output fourfold, and keeps its resolution.
        stride, narrow = 2 if outputs == 2 * inputs else 1, outputs // 4
        self.first = ConvNorm(inputs, narrow, 1)
        self.second = ConvNorm(narrow, narrow, 3, stride)
        self.third = ConvNorm(narrow, outputs, 1)
        self.shortcut: nn.Module = nn.Identity()
        if inputs != outputs:
            self.shortcut = ConvNorm(inputs, outputs, 1, stride, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.third(self.second(self.first(x)), self.shortcut(x))


class AttentiveBottleneck(Bottleneck):
    """A bottleneck whose branch y is weighted by channel, then by place (CBAM; Woo et al., 2018).

    The channels' weights are σ(MLP(mean y) + MLP(max y)), pooled over the places. The places'
    weights are σ of a 7×7 convolution of [mean y, max y], pooled over the channels.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.third.norm.relu, hidden = False, outputs // 16
        self.channels = nn.Sequential(Conv(outputs, hidden, 1), nn.ReLU(), Conv(hidden, outputs, 1))
        self.places = Conv(2, 1, 7)

    def forward(self, x: Tensor) -> Tensor:
        y = self.third(self.second(self.first(x)))
        mean, largest = y.mean((2, 3), keepdim=True), y.amax((2, 3), keepdim=True)
        y = y * (self.channels(mean) + self.channels(largest)).sigmoid()
        y = y * self.places(torch.stack([y.mean(1), y.amax(1)], 1)).sigmoid()
        return F.relu(y + self.shortcut(x))


class PreActivationBlock(nn.Module):
    """BN, ReLU, conv, BN, ReLU, conv, add the shortcut."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.norm = Norm(inputs)
        self.first = ConvNorm(inputs, outputs, 3, stride)
        self.second = Conv(outputs, outputs, 3)
        self.projection = Conv(inputs, outputs, 1, 2) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.norm(x)
        shortcut = x if self.projection is None else self.projection(activated)
        return self.second(self.first(activated)) + shortcut


def _stem(spec: BackboneSpec, width: int, layer: type[ConvNorm] | type[Conv]) -> nn.Module:
    kind = spec.stem
    if kind == "auto":
        kind = "7x7" if min(spec.height, spec.width) >= 128 else "3x3"
    size, stride = (7, 2) if kind == "7x7" else (3, 1)
    first = layer(spec.channels, width, size, stride)
    return first if kind == "3x3" else nn.Sequential(first, nn.MaxPool2d(3, 2, 1))


def _stages(
    widths: tuple[int, ...],
    depth: int | tuple[int, ...],
    block: Callable[[int, int], nn.Module],
    stem_width: int | None = None,
) -> list[nn.Sequential]:
    depths = (depth,) * len(widths) if isinstance(depth, int) else depth
    ends = pairwise((stem_width or widths[0], *widths))
    return [
        nn.Sequential(block(inputs, outputs), *(block(outputs, outputs) for _ in range(count - 1)))
        for (inputs, outputs), count in zip(ends, depths, strict=True)
    ]


def _basic_resnet(
    spec: BackboneSpec, widths: tuple[int, ...], depth: int | tuple[int, ...], cosine: bool = False
) -> Backbone:
    project = cosine or widths == WIDE
    stem = _stem(spec, widths[0], ConvNorm)
    stages = _stages(widths, depth, lambda inputs, outputs: Block(inputs, outputs, project))
    backbone = StagedBackbone(stem, [*stages], widths[-1])
    return _signed(backbone) if cosine else backbone


def _resnet50(spec: BackboneSpec, block: type[Bottleneck] = Bottleneck) -> StagedBackbone:
    widths = tuple(4 * width for width in WIDE)
    stem = _stem(spec, WIDE[0], ConvNorm)
    return StagedBackbone(stem, [*_stages(widths, DEEP, block, WIDE[0])], widths[-1])


def _signed(backbone: StagedBackbone) -> StagedBackbone:
    """Drop the last ReLU: a cosine head needs features of either sign."""
    *_, last = (layer for layer in backbone.modules() if isinstance(layer, Norm) and layer.relu)
    last.relu = False
    return backbone


def _register_family(name: str, widths: tuple[int, ...], depth: int) -> None:
    def build_for_memo(spec: BackboneSpec) -> Backbone:
        # PyCIL's memo_resnet18 has the ImageNet stem on every data set.
        spec = replace(spec, stem="7x7") if widths == WIDE and spec.stem == "auto" else spec
        return _basic_resnet(spec, widths, depth)

    register_backbone(name)(lambda spec: _basic_resnet(spec, widths, depth))
    register_backbone(f"cosine_{name}")(lambda spec: _basic_resnet(spec, widths, depth, True))
    register_backbone(f"memo_{name}")(build_for_memo)


for _depth in (1, 2, 3, 5):
    _register_family(f"resnet{6 * _depth + 2}", NARROW, _depth)
_register_family("resnet18", WIDE, 2)
register_backbone("resnet34")(lambda spec: _basic_resnet(spec, WIDE, DEEP))
register_backbone("cosine_resnet34")(lambda spec: _basic_resnet(spec, WIDE, DEEP, cosine=True))
register_backbone("resnet50")(_resnet50)
register_backbone("cosine_resnet50")(lambda spec: _signed(_resnet50(spec)))
register_backbone("resnet50_cbam")(lambda spec: _resnet50(spec, AttentiveBottleneck))
# In PyCIL the blocks of these two own attention layers, but never call them.
register_backbone("resnet18_cbam")(BACKBONES["resnet18"])
register_backbone("resnet34_cbam")(BACKBONES["resnet34"])


@register_backbone("resnet20_b")
def resnet20_b(spec: BackboneSpec) -> Backbone:
    """With projection shortcuts, which are option B of He et al., as few-shot papers use it."""
    stem = _stem(spec, NARROW[0], ConvNorm)
    stages = _stages(NARROW, 3, lambda inputs, outputs: Block(inputs, outputs, project=True))
    return StagedBackbone(stem, [*stages], NARROW[-1])


@register_backbone("preact_resnet18")
def preact_resnet18(spec: BackboneSpec) -> Backbone:
    stages = _stages(WIDE, 2, PreActivationBlock)
    stages[-1].append(Norm(WIDE[-1]))
    return StagedBackbone(_stem(spec, WIDE[0], Conv), [*stages], WIDE[-1])
