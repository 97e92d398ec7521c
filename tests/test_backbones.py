"""Backbones and heads."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import interrupted, learner_of, tiny, train, write_images
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torchvision.models import resnet

import flad
from flad.convs import BACKBONES, BackboneSpec, CosineHead, LinearHead, create_backbone
from flad.convs.resnet import AttentiveBottleneck, Bottleneck


def count(module):
    return sum(p.numel() for p in module.parameters())


def test_parameter_counts_are_pycils():
    counts = {"resnet32": 463_504, "cosine_resnet32": 466_256, "resnet18": 11_168_832}
    assert {name: count(create_backbone(name)) for name in counts} == counts
    assert count(create_backbone("cosine_resnet18", BackboneSpec(3, 224, 224))) == 11_176_512
    assert list(map(count, create_backbone("memo_resnet32").split())) == [112_016, 351_488]
    assert list(map(count, create_backbone("memo_resnet18").split())) == [2_782_784, 8_393_728]


def test_the_deeper_resnets_have_pycils_parameter_counts():
    counts = {
        "resnet18_cbam": 11_168_832,
        "resnet34": 21_276_992,
        "resnet34_cbam": 21_276_992,
        "resnet50": 23_500_352,
        "resnet50_cbam": 26_016_864,
    }
    with torch.device("meta"):
        assert {name: count(create_backbone(name)) for name in counts} == counts


@pytest.mark.parametrize(("inputs", "stride"), [(8, 1), (16, 2), (32, 1)])
def test_a_bottleneck_is_torchvisions(inputs, stride):
    shortcut = nn.Sequential(nn.Conv2d(inputs, 32, 1, stride, bias=False), nn.BatchNorm2d(32))
    theirs = resnet.Bottleneck(inputs, 8, stride, None if inputs == 32 else shortcut)
    ours, x = Bottleneck(inputs, 32), torch.randn(3, inputs, 6, 6)
    vector_to_parameters(parameters_to_vector(theirs.parameters()), ours.parameters())
    torch.testing.assert_close(ours(x), theirs(x))


def test_attention_follows_its_formula_and_has_exact_hessian_products():
    block, x = AttentiveBottleneck(16, 32).double(), torch.randn(2, 16, 4, 4).double()
    y = block.third(block.second(block.first(x)))
    down, up = (block.channels[i].weight.flatten(1) for i in (0, 2))
    pooled = torch.stack([y.flatten(2).mean(2), y.flatten(2).max(2).values])
    y = y * ((pooled @ down.T).relu() @ up.T).sum(0).sigmoid()[..., None, None]
    planes = torch.cat([y.mean(1, keepdim=True), y.max(1, keepdim=True).values], 1)
    y = y * F.conv2d(planes, block.places.weight, padding=3).sigmoid()
    torch.testing.assert_close(block(x), (y + block.shortcut(x)).relu())

    def loss(*weights):
        named = dict(zip(dict(block.named_parameters()), weights, strict=True))
        return torch.func.functional_call(block, named, x).square().mean()

    assert torch.autograd.gradgradcheck(loss, tuple(block.parameters()), fast_mode=True)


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


@pytest.mark.parametrize("size", [(32, 32), (500, 500), (90, 400)])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_published_resizing_is_timms_own(size, interpolation, monkeypatch):
    import timm

    model = timm.create_model("test_vit", num_classes=0)
    model.pretrained_cfg |= {"interpolation": interpolation, "crop_pct": 0.9}
    monkeypatch.setattr(timm, "create_model", Mock(return_value=model))
    pixels = np.random.default_rng(0).integers(60, 200, (*size, 3), np.uint8)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = transform(Image.fromarray(pixels))[None]

    def gap(timm_resize):
        spec = BackboneSpec(3, *size, (0.3,), (0.2,), timm_resize=timm_resize)
        backbone = create_backbone("timm:test_vit", spec)
        backbone.model = torch.nn.Identity()
        images = (torch.tensor(pixels).permute(2, 0, 1)[None] / 255 - 0.3) / 0.2
        return (backbone(images) - expected).abs().max() * 255 * model.pretrained_cfg["std"][0]

    assert gap("published") < 1.5 < 20 < gap("bilinear")  # Pillow rounds to 8 bits, twice.


def test_a_backbone_made_after_a_resume_or_in_an_extension_is_pretrained():
    Path("second.py").write_text(
        """
import flad, torch

@flad.register_backbone("marked")
class Marked(flad.Backbone):
    def __init__(self, spec):
        super().__init__()
        self.feature_size = spec.channels * spec.height * spec.width
        self.register_buffer("pretrained", torch.tensor(spec.pretrained))

    def forward(self, images):
        return images.flatten(1)

@flad.register_learner("second")
class Second(flad.Learner):
    def grow(self):
        super().grow()
        self.network.backbone = self.new_backbone()
"""
    )
    config = tiny("second", convnet_type="marked", plugins=["second.py"], max_classes=4)
    interrupted(config, 2)
    resumed = train(config)
    extended = flad.extend(resumed["folder"], write_images("new", "xy", 5), quiet=True)
    assert all(learner_of(run).network.backbone.pretrained for run in (resumed, extended))
    assert not learner_of(train(config | {"pretrained": False})).network.backbone.pretrained
