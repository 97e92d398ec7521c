"""LUCIR and TEEN against their papers' formulas, written out image by image."""

import math

import pytest
import torch
from helpers import learner_of, tiny, train
from torch.nn import functional as F

from flad import Batch, features_of
from flad.runner.training.observers import Observer

MLP = {"convnet_type": "mlp", "hidden_sizes": [16]}


def cosine(a, b):
    return a @ b / (a.norm() * b.norm())


@pytest.mark.parametrize("labels", [[0, 3, 4, 5, 1, 6], [4, 5, 6, 4, 5, 6]])
def test_lucirs_loss_and_its_frozen_rows(labels):
    results = train(tiny("lucir", init_cls=4, increment=3, max_classes=7, **MLP))
    before, learner = (learner_of(results, task) for task in (0, 1))
    head, images = learner.network.head, torch.randn(6, 1, 8, 8)
    assert torch.equal(head.old, before.network.head.new) and head.sigma != 1
    features, old = learner.network(images).features, before.network(images).features
    usual, margins = [], []
    for f, earlier, label in zip(features, old, labels, strict=True):
        scores = torch.stack([cosine(f, row) for row in (*head.old, *head.new)])
        kept = 5 * math.sqrt(4 / 3) * (1 - cosine(f, earlier))
        usual.append(kept - (head.sigma * scores).log_softmax(0)[label])
        if label < 4:
            margins += [max(0, 0.5 - scores[label] + rival) for rival in sorted(scores[4:])[1:]]
    batch = learner.usual_phase().prepare(Batch(images, torch.tensor(labels)))
    expected = sum(usual) / 6 + sum(margins) / max(1, len(margins))
    torch.testing.assert_close(learner.loss(batch), expected)


def test_teen_calibrates_later_prototypes_by_the_first_tasks_alone():
    means = []

    class Means(Observer):
        def task_finished(self, view, record):
            new = view.scenario.train[view.learner.task.index]
            features = features_of(view.learner.network.backbone, new)
            means.extend(features[new.labels == label].mean(0) for label in new.labels.unique())

    keys = {"init_cls": 4, "max_classes": 8, "shots": 3, "shift_weight": 0.4, "softmax_t": 5}
    results = train(tiny("teen", **keys, **MLP), observers=[Means()])
    rows = [mean / mean.norm() for mean in means]
    for label in range(4, 8):
        weights = torch.stack([5 * cosine(rows[label], base) for base in rows[:4]]).softmax(0)
        borrowed = sum(weight * base for weight, base in zip(weights, rows[:4], strict=True))
        rows[label] = 0.6 * rows[label] + 0.4 * F.normalize(borrowed, dim=0)
    logits, features, _ = learner_of(results).network(torch.randn(3, 1, 8, 8))
    expected = torch.tensor([[16 * cosine(f, row).item() for row in rows] for f in features])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert [phase["steps"] > 0 for phase in results["phases"]] == [True, False, False, False]
