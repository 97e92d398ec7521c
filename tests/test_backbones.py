"""Backbones and heads."""

import pytest
import torch
from torch.nn import functional as F

from flad.convs import BACKBONES, BackboneSpec, CosineHead, LinearHead, create_backbone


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
