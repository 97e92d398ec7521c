"""Which of a plugin's parameters a phase trains."""

import copy
from dataclasses import replace

import pytest
import torch
from helpers import assert_same_run, learner_of, tiny, train, with_stops
from torch import nn
from torch.nn import functional as F

import flad
from flad.runner.check import check


class Auxiliary(flad.ExemplarLearner):
    def before_task(self):
        super().before_task()
        if self.task.index == 0:
            self.temperature = nn.Parameter(torch.ones(()))

    def grow(self):
        super().grow()
        self.aux = flad.LinearHead(self.network.backbone.feature_size, self.task.total)
        self.first = self.aux.weight.detach().clone()

    def loss(self, batch):
        logits, features, _ = self.network(batch.images)
        auxiliary = F.cross_entropy(self.aux(features), batch.labels)
        return F.cross_entropy(logits / self.temperature, batch.labels) + auxiliary


def trained(kind, **changes):
    flad.register_learner("mine")(kind)
    return train(tiny("mine", **changes))


@pytest.mark.parametrize("optimizer", ["sgd", "flad", {"name": "sgd", "average_decay": 0.5}])
def test_the_usual_phase_trains_modules_and_parameters_beside_the_network(optimizer):
    learner = learner_of(trained(Auxiliary, optimizer=optimizer))
    assert not torch.equal(learner.aux.weight, learner.first)
    assert learner.temperature != 1


def test_such_a_learner_resumes_exactly():
    whole = trained(Auxiliary)
    stopped, stops = with_stops(tiny("mine", prefix="stopped"), 3)
    assert stops
    assert_same_run(whole, stopped)


def test_what_the_learner_froze_stays_as_it_is():
    class Frozen(Auxiliary):
        def grow(self):
            super().grow()
            self.aux.requires_grad_(False)
            if self.task.index == 1:
                self.network.backbone.requires_grad_(False)

    results = trained(Frozen)
    first, last = learner_of(results, 0), learner_of(results)
    assert torch.equal(last.aux.weight, last.first)
    backbones = (list(each.network.backbone.parameters()) for each in (first, last))
    torch.testing.assert_close(*backbones, rtol=0, atol=0)
    assert not torch.equal(first.network.head.weight, last.network.head.weight[:2])


def test_a_plain_copy_serves_as_a_teacher():
    class Copying(flad.ExemplarLearner):
        def grow(self):
            self.old = copy.deepcopy(self.network)
            super().grow()

        def loss(self, batch):
            with torch.no_grad():
                old = self.old(batch.images).logits
            logits = self.network(batch.images).logits
            return F.cross_entropy(logits, batch.labels) + flad.distillation(logits, old, 2.0)

    ours, icarl = trained(Copying), train(tiny("icarl", epochs=170))
    states = (learner_of(results).network.state_dict() for results in (ours, icarl))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_parameter_that_no_phase_trains_is_named(caplog):
    class Forgetful(Auxiliary):
        def phases(self):
            return [replace(self.usual_phase(), model=self.network)]

    trained(Forgetful)
    assert "depends on 'aux.bias', 'aux.weight', 'temperature', which no" in caplog.text
    problems = (problem for _, problem in check("mine") if problem)
    assert "aux.weight" in next(problems)


def test_a_phase_with_no_group_is_refused():
    class Empty(flad.Learner):
        def phases(self):
            return [replace(self.usual_phase(), groups=[])]

    with pytest.raises(flad.InputError, match="it must train something"):
        trained(Empty)


def test_freezing_that_a_resumed_run_would_forget_is_refused():
    class Late(flad.Learner):
        def after_task(self, data):
            self.network.backbone.requires_grad_(False)

    with pytest.raises(flad.InputError, match="froze parameters outside before_task"):
        trained(Late)
