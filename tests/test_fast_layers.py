"""The fast layers against stock PyTorch, in float64."""

import copy
from functools import partial

import pytest
import torch
from helpers import CAN_COMPILE
from torch import nn
from torch.nn import functional as F

from flad.convs import create_backbone, layers
from flad.convs.kernels import CPU_KERNELS, FUSABLE, NATIVE, fuse, fused_kernels, use_kernels
from flad.optimizers import Derivatives, ParameterSpace

pytestmark = pytest.mark.usefixtures("winograd_at_any_size")
COMPILED = [CPU_KERNELS] if CAN_COMPILE else []
NETWORKS = ["resnet8", "resnet14", "resnet20", "resnet32", "resnet18", "preact_resnet18"]


def use_stock_layers(monkeypatch):
    def norm(self, x, shortcut=None):
        y = nn.BatchNorm2d.forward(self, x) + (0 if shortcut is None else shortcut)
        return F.relu(y) if self.relu else y

    monkeypatch.setattr(layers.Conv, "forward", nn.Conv2d.forward)
    monkeypatch.setattr(layers.Norm, "forward", norm)
    monkeypatch.setattr(layers.ConvNorm, "forward", lambda s, x, cut=None: s.norm(s.conv(x), cut))


def to_second_order(model, x):
    model, random = copy.deepcopy(model), torch.Generator().manual_seed(1)
    space = ParameterSpace(p for p in model.parameters() if p.requires_grad)
    output = model(x)
    found = Derivatives(output.sin().sum(), space, second_order=True)
    product = found.hessian_product(torch.randn(space.size, generator=random).to(x.dtype))
    with torch.no_grad():
        return [output.detach(), found.gradient, product, model(x), *model.buffers()]


def assert_matches_stock(monkeypatch, model, x, *kernel_sets):
    for module in model.double().modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.data.uniform_(0.5, 1.5)
            module.bias.data -= 1
    found = []
    for kernels in kernel_sets:
        with use_kernels(kernels):
            found.append(to_second_order(model, x))
    use_stock_layers(monkeypatch)
    expected = to_second_order(model, x)
    for tensors in found:
        for ours, stock in zip(tensors, expected, strict=True):
            assert (ours - stock).abs().max() <= 1e-9 * stock.abs().max()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", [*NETWORKS, "cosine_resnet32", "memo_resnet18"])
def test_fast_paths_equal_stock_layers(name, training, monkeypatch):
    model, x = create_backbone(name).train(training), torch.randn(4, 3, 9, 9, dtype=torch.float64)
    if name.endswith("18"):  # Its last two stages repeat the second, with 94% of the weights.
        del model.stages[2:]
    assert_matches_stock(monkeypatch, model, x, NATIVE, *COMPILED, *([FUSABLE] if training else []))


@pytest.mark.parametrize("frozen", ["stem", "stages.1", "stages.2"])
def test_frozen_parts_pass_second_derivatives_through(frozen, monkeypatch):
    model = create_backbone("resnet8").to(memory_format=torch.channels_last)
    model.get_submodule(frozen).requires_grad_(False).eval()
    assert_matches_stock(
        monkeypatch, model, torch.randn(3, 3, 8, 8, dtype=torch.float64), NATIVE, *COMPILED
    )


def test_fused_kernels_equal_stock_layers(monkeypatch):
    # This traces each kernel as one graph. The CUDA tests run the code that is generated from it.
    monkeypatch.setattr("flad.convs.kernels.fuse", partial(fuse, backend="aot_eager"))
    block = create_backbone("resnet8").stages[0]
    x = torch.randn(4, 16, 6, 6, dtype=torch.float64)
    assert_matches_stock(monkeypatch, block, x, fused_kernels.__wrapped__())


@pytest.mark.parametrize("kernels", [FUSABLE, *COMPILED])
def test_variance_survives_a_large_mean(kernels):
    norm, x = layers.Norm(16, relu=False), torch.randn(16, 16, 8, 8) + 3000
    with use_kernels(kernels):
        assert norm(x).std().item() == pytest.approx(1, abs=1e-3)
