"""Residual networks (He et al., CVPR 2016 and ECCV 2016), in PyCIL's variants."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from .backbone import Backbone, BackboneSpec, StagedBackbone, register_backbone
from .layers import Conv, ConvNorm, Norm

NARROW, WIDE = (16, 32, 64), (64, 128, 256, 512)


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
            self.shortcut = (
                ConvNorm(inputs, outputs, 1, 2, relu=False) if project else PadShortcut()
            )

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), self.shortcut(x))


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
    widths: tuple[int, ...], depth: int, block: Callable[[int, int], nn.Module]
) -> list[nn.Sequential]:
    return [
        nn.Sequential(block(inputs, outputs), *(block(outputs, outputs) for _ in range(depth - 1)))
        for inputs, outputs in pairwise((widths[0], *widths))
    ]


def _register_family(name: str, widths: tuple[int, ...], depth: int) -> None:
    def build(spec: BackboneSpec, cosine: bool = False) -> Backbone:
        project = cosine or widths == WIDE
        stem = _stem(spec, widths[0], ConvNorm)
        stages = _stages(widths, depth, lambda inputs, outputs: Block(inputs, outputs, project))
        last = stages[-1][-1]
        assert isinstance(last, Block)
        # A cosine head needs features of either sign.
        last.second.norm.relu = not cosine
        return StagedBackbone(stem, [*stages], widths[-1])

    def build_for_memo(spec: BackboneSpec) -> Backbone:
        # PyCIL's memo_resnet18 has the ImageNet stem on every data set.
        return build(replace(spec, stem="7x7") if widths == WIDE and spec.stem == "auto" else spec)

    register_backbone(name)(build)
    register_backbone(f"cosine_{name}")(lambda spec: build(spec, cosine=True))
    register_backbone(f"memo_{name}")(build_for_memo)


for _depth in (1, 2, 3, 5):
    _register_family(f"resnet{6 * _depth + 2}", NARROW, _depth)
_register_family("resnet18", WIDE, 2)


@register_backbone("preact_resnet18")
def preact_resnet18(spec: BackboneSpec) -> Backbone:
    stages = _stages(WIDE, 2, PreActivationBlock)
    stages[-1].append(Norm(WIDE[-1]))
    return StagedBackbone(_stem(spec, WIDE[0], Conv), [*stages], WIDE[-1])
