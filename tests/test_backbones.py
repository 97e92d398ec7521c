"""The fast layers against stock PyTorch, in float64."""

import copy
import sys

import pytest
import torch
from helpers import ROOT, tiny, train
from torch import nn
from torch.nn import functional as F

from flad.convs import BACKBONES, BackboneSpec, CosineHead, LinearHead, create_backbone, layers
from flad.convs.fast_norm import FUSABLE, NATIVE, compiled_kernels, use_kernels
from flad.optimizers import Derivatives, ParameterSpace, create_optimizer
from flad.runner import compilation

CPU = torch.device("cpu")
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
    assert_matches_stock(monkeypatch, model, x, NATIVE, *([FUSABLE] if training else []))


@pytest.mark.parametrize("frozen", ["stem", "stages.1", "stages.2"])
def test_frozen_parts_pass_second_derivatives_through(frozen, monkeypatch):
    model = create_backbone("resnet8").to(memory_format=torch.channels_last)
    model.get_submodule(frozen).requires_grad_(False).eval()
    assert_matches_stock(monkeypatch, model, torch.randn(3, 3, 8, 8, dtype=torch.float64), NATIVE)


def test_compiled_kernels_equal_stock_layers(monkeypatch):
    if not compilation.compiler_works(CPU):
        pytest.skip("needs a C++ compiler")
    block = create_backbone("resnet8").stages[0]
    x = torch.randn(4, 16, 6, 6, dtype=torch.float64)
    assert_matches_stock(monkeypatch, block, x, compiled_kernels())


def test_fusable_variance_survives_a_large_mean():
    norm, x = layers.Norm(2, relu=False), torch.randn(16, 2, 8, 8) + 3000
    with use_kernels(FUSABLE):
        assert norm(x).std().item() == pytest.approx(1, abs=1e-3)


def test_without_a_compiler_the_run_goes_on_and_says_so_once(monkeypatch, caplog):
    def broken(*_, **__):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", broken)
    compilation.compiler_works.cache_clear()
    try:
        results = train(tiny(compile=True))
    finally:
        compilation.compiler_works.cache_clear()
    assert not any(phase["compiled"] for phase in results["phases"])
    assert caplog.text.count("torch.compile does not work") == 1


def test_auto_compiles_long_phases_only(monkeypatch):
    monkeypatch.setattr(compilation, "compiler_works", lambda device: True)
    model, step = create_backbone("resnet32"), 128 * 32 * 32
    assert compilation.should_compile("auto", model, 9000 * step, CPU)
    assert not compilation.should_compile("auto", model, 100 * step, CPU)
    assert not compilation.should_compile(False, model, 9000 * step, CPU)


def count(module):
    return sum(p.numel() for p in module.parameters())


def test_parameter_counts_are_pycils():
    counts = {"resnet32": 463_504, "cosine_resnet32": 466_256, "resnet18": 11_168_832}
    assert {name: count(create_backbone(name)) for name in counts} == counts
    assert count(create_backbone("cosine_resnet18", BackboneSpec(3, 224, 224))) == 11_176_512
    assert list(map(count, create_backbone("memo_resnet32").split())) == [112_016, 351_488]
    assert list(map(count, create_backbone("memo_resnet18").split())) == [2_782_784, 8_393_728]


@pytest.mark.parametrize("name", sorted(BACKBONES))
def test_one_small_odd_image_trains(name):
    model = create_backbone(name, BackboneSpec(1, 8, 11))
    features = model(torch.randn(1, 1, 8, 11))
    features.sum().backward()
    assert features.shape == (1, model.feature_size)
    assert all(p.grad.isfinite().all() for p in model.parameters())
    maps = model.features_and_maps(torch.randn(4, 1, 8, 11))[1]
    assert not maps or bool((maps[-1] < 0).any()) == name.startswith("cosine")


def test_linear_head_grows_around_its_old_block():
    old = LinearHead(4, 3)
    old.bias.data.normal_()
    new = old.grown(5, 9)
    assert torch.equal(new.weight[:3, :4], old.weight) and torch.equal(new.bias[:3], old.bias)
    assert new.weight[:3, 4:].all() and not new.bias[3:].any()
    assert LinearHead(300, 300).weight.abs().max().item() == pytest.approx(0.1, rel=0.01)


def test_cosine_head_formula():
    head, feature = CosineHead(4, 1, proxies=3), torch.randn(1, 4)
    head.add_classes(1)
    head.sigma.data.fill_(2)
    cosines = [F.cosine_similarity(feature, block) for block in (head.old, head.new)]
    torch.testing.assert_close(
        head(feature)[0], torch.stack([2 * s @ s.softmax(0) for s in cosines])
    )


@pytest.mark.parametrize("rule", ["sgd", "sam", "cflat", "gam", "flad"])
def test_the_benchmarks_baseline_takes_the_same_steps(rule, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import textbook

    del sys.modules["textbook"]
    ours = nn.Sequential(create_backbone("resnet32"), LinearHead(64, 3)).double()
    theirs = textbook.resnet32(3).double()
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        b.data.copy_(a)
    x, y = torch.randn(4, 3, 8, 8, dtype=torch.float64), torch.tensor([0, 1, 2, 0])
    create_optimizer(rule, ours, lr=0.01, weight_decay=2e-4).step(
        lambda: F.cross_entropy(ours(x), y)
    )
    textbook.Textbook(rule, theirs, 0.01).step(lambda: F.cross_entropy(theirs(x), y))
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
