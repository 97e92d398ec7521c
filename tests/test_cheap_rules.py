"""Rules whose steps differ or keep state, and weight averaging."""

import json
from pathlib import Path

import pytest
import torch
from helpers import (
    DATA,
    AtPhases,
    assert_same_run,
    final_state,
    learner_of,
    tiny,
    train,
    with_stops,
)
from test_optimizers import BATCHES, derivatives, reference_model, take_steps, trained, weights

import flad
from flad.optimizers import create_optimizer
from flad.runner.training.observers import Observer

REFERENCE = json.loads((DATA / "more-optimizer-steps.json").read_text())
TWELVE = BATCHES * 4


def assert_weights(found, expected):
    torch.testing.assert_close(
        found, torch.as_tensor(expected, dtype=found.dtype), rtol=0, atol=1e-9
    )


def small(learner="replay", **changes):
    return tiny(learner, convnet_type="mlp", hidden_sizes=[16], max_classes=4) | changes


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["name"])
def test_reference_steps(case):
    model, counts = reference_model(), []
    optimizer = create_optimizer(case["name"], model, **case["options"])
    for batch in TWELVE:
        take_steps(model, optimizer, [batch])
        counts.append(optimizer.tally.gradients - sum(counts))
    assert_weights(weights(model), case["final"])
    assert counts == case["gradients"]


@pytest.mark.parametrize("case", REFERENCE["averages"], ids=lambda case: case["name"])
def test_reference_averages(case):
    model, options = reference_model(), dict(case["options"])
    optimizer = create_optimizer("sgd", model, average_decay=options.pop("decay"), **options)
    take_steps(model, optimizer, TWELVE)
    assert_weights(weights(optimizer.average.model), case["final"])


@pytest.mark.parametrize("name", ["flad", "gam"])
def test_a_period_against_a_dense_hessian(name):
    w, m, n = weights(reference_model()), 0, 0
    for step, batch in enumerate(TWELVE[:7]):
        d, h = derivatives(w, *batch)
        if name == "flad":
            m = 0.9 * m + 0.1 * d
            d = derivatives(w + 0.2 * (d - m) / (d - m).norm(), *batch)[0]
        if step % 3 == 0:
            n = 0.9 * n + 0.1 * h if name == "flad" else 0
            d = d + 3 * 0.04 * derivatives(w + 0.2 * (h - n) / (h - n).norm(), *batch)[1]
        w = w - 0.1 * d
    model = reference_model()
    optimizer = create_optimizer(name, model, lr=0.1, period=3)
    assert_weights(take_steps(model, optimizer, TWELVE[:7]), w)


@pytest.mark.parametrize(("name", "options"), [("gsam", {"alpha": 0}), ("looksam", {"period": 1})])
def test_special_cases_are_sam(name, options):
    assert_weights(trained(name, **options), trained("sam"))


def test_state_advances_on_the_rules_own_steps_only():
    model = reference_model()
    optimizer = create_optimizer("looksam", model, lr=0.1, period=2)
    for sharp in (False, True, False, False, True, True):
        optimizer.sharp = sharp
        take_steps(model, optimizer, BATCHES[:1])
    assert optimizer.tally[:3] == (3, 3 + 2 + 1 + 2, 0)


def test_momentum_sam_needs_a_momentum():
    with pytest.raises(ValueError, match="momentum above 0"):
        create_optimizer("msam", reference_model(), lr=0.1)
    with pytest.raises(flad.InputError, match="momentum above 0"):
        train(small(optimizer={"name": "msam", "momentum": 0}))


def test_momentum_sam_leaves_statistics_that_fit_the_weights():
    # One batch holds all images, so the statistics have one right value.
    config = tiny(optimizer="msam", max_classes=2, batch_size=24, crop_padding=0, flip=False)
    images = []
    results = train(config, observers=[AtPhases(lambda view, _: images.append(view.scenario))])
    stem = learner_of(results).network.backbone.stem
    stem = next(m for m in stem.modules() if hasattr(m, "norm"))
    batch = next(images[0].train[0].training_batches(24))
    found = stem.conv(batch.images).mean((0, 2, 3))
    torch.testing.assert_close(stem.norm.running_mean, found, rtol=1e-4, atol=1e-5)
    (phase,) = results["phases"]
    assert phase["forward_passes"] == phase["steps"] + 1 == phase["backward_passes"] + 1


@pytest.mark.parametrize(
    "section",
    [
        {"name": "flad", "period": 3, "transition": 0.5, "order": "base_first"},
        {"name": "looksam", "period": 3},
        {"name": "cflat_plus", "level": 1.5, "midpoint": 0, "feedback": 0.5},
        {"name": "msam", "average_decay": 0.7},
    ],
    ids=lambda section: section["name"],
)
def test_resume_is_exact_with_counters_and_averages(section):
    config = small("wa", optimizer=section | {"lr": 0.02}, epoch_scale=0.02)
    (resumed, stops), unbroken = with_stops(config, 5), train(config, "unbroken")
    assert stops >= 2
    assert_same_run(resumed, unbroken)
    for key in ("forward_passes", "hessian_products"):
        assert [p[key] for p in resumed["phases"]] == [p[key] for p in unbroken["phases"]]


def test_a_run_evaluates_the_average_of_the_weights_that_plain_training_visits():
    class Recorder(Observer):
        visited = []

        def wants_step(self, view):
            self.visited.append(view.learner.network.backbone.state_dict())
            self.visited[-1] = {k: v.clone() for k, v in self.visited[-1].items()}
            return False

    # Without a memory, the exemplars cannot make the two runs differ.
    plain = train(small("finetune"), observers=[Recorder()])
    expected, *later = [*Recorder.visited, learner_of(plain).network.backbone.state_dict()]
    for state in later:
        expected = {key: 0.8 * value + 0.2 * state[key] for key, value in expected.items()}
    averaged = train(small("finetune", optimizer={"name": "sgd", "average_decay": 0.8}))
    torch.testing.assert_close(dict(learner_of(averaged).network.backbone.state_dict()), expected)
    assert [p["final_loss"] for p in averaged["phases"]] == [
        p["final_loss"] for p in plain["phases"]
    ]


COUNTING = """
import torch, flad

@flad.register_optimizer("counting")
class Counting(flad.Rule):
    @property
    def passes(self):
        return flad.Passes(gradients=2)

    def search(self, probe):
        gradient = probe.gradient()
        count = probe.store("count", probe.recall("count", default=0) + 1)
        size = probe.store("size", probe.recall("size", default=torch.ones(())) + gradient.norm())
        return probe.gradient(gradient / size) if count % 4 == 0 else gradient
"""


def test_a_plugins_numbers_are_saved_and_its_passes_counted():
    Path("rule.py").write_text(COUNTING)
    config = small(plugins=["rule.py"], optimizer="counting", steps=10, epoch_scale=1)
    resumed, unbroken = with_stops(config, 7)[0], train(config, "unbroken")
    torch.testing.assert_close(final_state(resumed["folder"]), final_state(unbroken["folder"]))
    assert [phase["forward_passes"] for phase in resumed["phases"]] == [12, 12]


def test_a_value_that_cannot_be_saved_is_refused_at_the_first_step():
    Path("rule.py").write_text(COUNTING.replace('"count", default=0) + 1', '"count", default=[])'))
    with pytest.raises(TypeError, match="a tensor or a Python number"):
        train(small(plugins=["rule.py"], optimizer="counting"))
