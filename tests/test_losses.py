import json

import numpy as np
import pytest
import torch
from helpers import DATA, tiny
from torch.nn import functional as F

from flad import Batch, Task
from flad.models import distillation, foster, podnet
from flad.models.core.exemplars import herd, unit_rows
from flad.models.core.state import begin_task
from flad.runner.config.resolution import load_config
from flad.runner.training.plan import new_learner
from flad.utils.data.image_files import InputFormat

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


def wave(*shape, shift=0):
    count = torch.Size(shape).numel()
    return (torch.arange(count, dtype=torch.float64) * 1.7 + shift).pow(1.1).sin().view(shape)


def in_its_second_task(name, known=2, **keys):
    """A learner of four classes whose network gives the same logits for any images."""
    learner = new_learner(load_config(tiny(name, **keys)), InputFormat(8, 8, 1))
    for task in (Task(0, 0, known, planned_tasks=1), Task(1, known, 4)):
        begin_task(learner, task, torch.device("cpu"))
    learner.double().network.head.forward = lambda _: wave(4, 4, shift=2)
    return learner, Batch(torch.zeros(4, 1, 8, 8).double(), torch.tensor([2, 3, 3, 2]))


def test_l2p_pulls_keys_as_pilot_does():
    """The numbers in this test and the next are from LAMDA-PILOT 5240714's own training steps."""
    losses = []
    for pull in (True, False):
        learner, batch = in_its_second_task("l2p", pull_constraint=pull)
        learner.pool.keys.data, queries = wave(3, 48), F.normalize(wave(4, 48, shift=1))
        batch = batch._replace(constants=(queries, learner.pool.nearest(queries)))
        losses.append(learner.loss(batch).item())
    plain = F.cross_entropy(wave(4, 4, shift=2)[:, 2:], batch.labels - 2)
    assert losses == [near(1.170104107908127), near(plain.item())]


def test_coda_prompt_penalises_overlap_as_pilot_does():
    learner, batch = in_its_second_task("coda_prompt", prompt_param=[1, 2, 0.1])
    for task, parts in enumerate(learner.components.tasks):
        for shift, part in enumerate(parts):
            part.data = wave(5, 2, part.shape[2], shift=shift)[:, task, None] / 5
    assert learner.loss(batch._replace(constants=wave(4, 48))).item() == near(1.5015275035771416)


def test_bic_weighs_its_losses_as_pycil_does():
    """The first two numbers are from PyCIL f3509b8's own training steps."""
    learner, batch = in_its_second_task("bic", known=3, split_ratio=0.5, double_softmax=True)
    assert learner.loss(batch._replace(constants=wave(4, 3))).item() == near(1.3886266451069849)
    batch = batch._replace(constants=wave(4, 4, shift=2))
    assert learner.correction_loss(batch).item() == near(1.4946789776604676)
    once, _ = in_its_second_task("bic", known=3, split_ratio=0.5)
    assert once.correction_loss(batch).item() == near(F.cross_entropy(*batch[:0:-1]).item())
