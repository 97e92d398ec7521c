import json

import numpy as np
import pytest
import torch
from helpers import DATA
from torch.nn import functional as F

from flad.models import distillation, foster, podnet
from flad.models.core.exemplars import herd, unit_rows

CASES = {case["name"]: case for case in json.loads((DATA / "losses.json").read_text())["cases"]}


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def near(value):
    return pytest.approx(value, abs=1e-7)


def test_distillation():
    case = CASES["distillation"]
    assert distillation(tensor(case["student"]), tensor(case["teacher"]), case["T"]) == near(
        case["value"]
    )


def test_podnet_classification():
    case = CASES["podnet classification"]
    assert podnet.classification_loss(tensor(case["logits"]), torch.tensor(case["labels"])) == near(
        case["value"]
    )


def test_podnet_spatial():
    case = CASES["podnet spatial"]
    targets = [podnet.pooled(tensor(stage)) for stage in case["teacher"]]
    assert podnet.spatial_loss(list(map(tensor, case["student"])), targets) == near(case["value"])


def test_podnet_spatial_has_a_finite_hessian_at_distance_zero():
    maps = torch.rand(2, 3, 4, 4)
    _, product = torch.autograd.functional.hvp(
        lambda m: podnet.spatial_loss([m], [podnet.pooled(maps)]), maps, torch.ones_like(maps)
    )
    assert not product.any()


def test_foster_compression():
    case = CASES["foster compression"]
    weights = foster.class_weights(tensor(case["class_counts"]), case["beta"])
    target = foster.balanced_target(tensor(case["teacher"]), weights, case["T"])
    assert F.cross_entropy(tensor(case["student"]) / case["T"], target) == near(case["value"])
    weights = foster.class_weights(tensor([20] * 10 + [500] * 10), 0.96)
    assert weights[[0, -1]].tolist() == pytest.approx([1.2837, 0.7163], abs=1e-4)


def test_herding():
    case = CASES["herding"]
    features = tensor(case["features"])
    (order,) = herd([features], len(case["order"]))
    assert order.tolist() == case["order"]
    mean = unit_rows(unit_rows(features[order]).sum(0, keepdim=True))[0]
    assert mean.tolist() == near(case["class_mean"])


def test_batched_herding_equals_the_greedy_definition_for_unequal_classes():
    classes = [torch.randn(size, 5) for size in (30, 3, 1, 17)]
    for features, order in zip(classes, herd(classes, 10), strict=True):
        vectors, chosen = F.normalize(features.double()).numpy(), []
        for k in range(1, min(10, len(vectors)) + 1):
            gaps = np.linalg.norm(vectors.mean(0) - (vectors[chosen].sum(0) + vectors) / k, axis=1)
            gaps[chosen] = np.inf
            chosen.append(int(gaps.argmin()))
        assert order.tolist() == chosen


def test_herding_ties_go_to_the_earliest():
    assert herd([torch.ones(4, 2)], 3)[0].tolist() == [0, 1, 2]
