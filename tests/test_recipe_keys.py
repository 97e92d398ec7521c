"""The keys that give every learner the same recipe, each against a loop in plain PyTorch."""

import copy
import math
from dataclasses import dataclass, replace

import pytest
import torch
from helpers import AtPhases, assert_same_run, learner_of, tiny, train, with_stops
from torch.nn import functional as F

from flad import ExemplarLearner, Learner, Schedule, register_learner
from flad.models.core.smoothing import LabelSmoothing
from flad.runner.config.resolution import load_config

SMALL = {"convnet_type": "mlp", "hidden_sizes": [8], "max_classes": 4}


def test_clipping_warm_up_cosine_smoothing_and_the_backbone_rate():
    start = {}

    def remember(view, phase):
        start["network"] = copy.deepcopy(view.learner.network)
        start["batch"] = next(view.scenario.train[0].batches())

    section = {"clip_norm": 0.1, "warmup_epochs": 2, "lr_schedule": "cosine"}
    config = tiny(**SMALL, increment=4, batch_size=48, epoch_scale=1, init_epoch=5)
    config |= {"label_smoothing": 0.2, "optimizer": section | {"backbone_lr_scale": 0.3}}
    found = learner_of(train(config, observers=[AtPhases(remember)])).network

    network, (images, labels, _) = start["network"], start["batch"]
    groups = [{"params": network.backbone.parameters()}, {"params": network.head.parameters()}]
    optimizer = torch.optim.SGD(groups, momentum=0.9, weight_decay=5e-4)
    for epoch, warm in enumerate([1 / 3, 2 / 3, 1, 1, 1]):
        for group, rate in zip(optimizer.param_groups, (0.03, 0.1), strict=True):
            group["lr"] = rate * warm * (1 + math.cos(math.pi * epoch / 5)) / 2
        optimizer.zero_grad()
        F.cross_entropy(network(images).logits, 0.8 * F.one_hot(labels) + 0.05).backward()
        assert torch.nn.utils.clip_grad_norm_(network.parameters(), 0.1) > 0.1
        optimizer.step()
    torch.testing.assert_close(found.state_dict(), network.state_dict(), rtol=1e-5, atol=1e-7)


def test_smoothing_spares_soft_targets_and_says_where_it_finds_nothing(caplog):
    logits, soft = torch.randn(3, 4), torch.rand(3, 4).softmax(1)
    with LabelSmoothing(0.3):
        found = F.cross_entropy(input=logits, target=soft)
    assert found == F.cross_entropy(logits, soft)
    train(tiny("foster", **SMALL, label_smoothing=0.1))
    idle = [r.args[0] for r in caplog.records if r.msg.startswith("label_smoothing has no")]
    assert idle == ["compression"]


def test_a_balanced_sampler_draws_the_few_exemplars_as_often_as_new_images():
    labels = []

    @register_learner("counting")
    class Counting(ExemplarLearner):
        def constants(self, batch):
            labels.append(batch.labels)

    config = tiny("counting", **SMALL, train_per_class=100, memory_size=4, sampler="balanced")
    train(config | {"epoch_scale": 0.03})
    counts = torch.cat(labels).bincount()
    assert counts.sum() == 5 * 204 and (counts - 255).abs().max() < 55


def test_random_exemplars_follow_the_seed_and_not_the_network():
    def chosen(selection, lr):
        config = tiny(**SMALL, exemplar_selection=selection, optimizer={"lr": lr})
        return [rows.tolist() for rows in learner_of(train(config)).exemplars]

    first = chosen("random", 0.1)
    assert first == chosen("random", 0.01) != chosen("herding", 0.1)
    assert [len(set(rows)) for rows in first] == [6] * 4
    assert all(row // 12 == label for label, rows in enumerate(first) for row in rows)


def test_all_of_them_resume_exactly_under_a_rule():
    section = {"name": "flad", "clip_norm": 0.5, "warmup_epochs": 50, "backbone_lr_scale": 0.5}
    config = tiny("icarl", **SMALL, optimizer=section, label_smoothing=0.1, sampler="balanced")
    config |= {"exemplar_selection": "random"}
    assert_same_run(train(config, "whole"), with_stops(config, 3)[0])


def test_a_schedule_has_a_floor_and_a_curve_of_its_own_yields_to_the_key():
    floored = Schedule(4, 0.1, 0, 10, "cosine", min_lr=0.02, drop_last=True)
    assert [0.1 * floored.factor(epoch) for epoch in (0, 2, 4)] == pytest.approx([0.1, 0.06, 0.02])
    assert (floored.first_step(3, 25), replace(floored, drop_last=False).first_step(3, 25)) == (
        6,
        9,
    )

    @dataclass(frozen=True)
    class Own(Schedule):
        def factor(self, epoch):
            return 7

    for key, expected in (("learner", 7), ("cosine", 0.5)):
        choice = load_config(tiny(optimizer={"lr_schedule": key})).optimizer
        assert choice.adjust(Own(4, 0.1, 0, 10)).factor(2) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("section", "name", "base"),
    [
        ({}, "adam", "adam"),
        ("plain", "adam", "adam"),
        ("sam", "sam", "adam"),
        ("sgd", "sgd", "sgd"),
    ],
)
def test_a_rule_runs_over_the_learners_own_base(section, name, base):
    @register_learner("adaptive")
    class Adaptive(Learner):
        optimizer_defaults = {"base": "adam", "eps": 1e-3}

    config = load_config(tiny("adaptive", optimizer=section))
    assert (config.optimizer.options.name, config.optimizer.options.base) == (name, base)
    assert load_config(config.values()).identity() == config.identity()
