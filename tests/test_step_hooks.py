"""What a learner can reach within a step, and phases without images or without steps."""

import copy
import gc
import logging
import weakref
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import MINI, assert_same_run, cli, learner_of, tiny, train, with_stops, write_config
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_pre_hook

import flad
from flad import ExemplarLearner, Learner, Phase, Schedule, named_sum, note, register_learner
from flad.runner.config import without
from flad.runner.config.resolution import load_config
from flad.runner.training.feature_cache import FeatureCache
from flad.runner.training.plan import plan_run
from flad.runner.training.sharing import Sharing, phase_keys
from flad.utils.data.task_samples import union

SMALL = {"convnet_type": "mlp", "hidden_sizes": [8], "max_classes": 4, "batch_size": 10}


def learner_with(**changes):
    """Register Replay with these fields in every phase, each a function of the learner."""

    @register_learner("hooked")
    class Hooked(ExemplarLearner):
        def phases(self):
            fields = {name: make(self) for name, make in changes.items()}
            return [replace(phase, **fields) for phase in super().phases()]

    return tiny("hooked", **SMALL)


def test_hooks_see_the_rows_the_place_and_the_first_passes_outputs():
    seen = []

    def loss_of(learner):
        def loss(batch):
            logits = learner.network(batch.images).logits
            note(logits=logits)
            return F.cross_entropy(logits, batch.labels)

        return loss

    def after_step(step):
        plain = next(step.data.select(step.rows).batches())
        assert torch.equal(plain.images, step.batch.images)  # The digits are not augmented.
        assert torch.equal(step.outputs["logits"], step.batch.constants)
        seen.append((step.epoch, step.epochs, step.number))

    config = learner_with(
        loss=loss_of,
        before_step=lambda learner: lambda step: learner.network(step.batch.images).logits,
        after_step=lambda _: after_step,
    )
    train(config | {"optimizer": "cflat", "max_classes": 2})
    assert seen == [(epoch, 2, number) for epoch in range(2) for number in range(3)]


def test_views_are_independent_unless_fixed_and_a_hook_leaves_the_modes_alone():
    views, fixed, modes = [], [], []

    def hook_of(learner):
        def before_step(step):
            modes.append(learner.network.training)
            views.append(torch.equal(step.second_view(), step.batch.images))
            fixed.append(step.augmented(step.data.new.rows, fixed=True).images)
            flad.infer(learner.network, step.data.new)

        return before_step

    train(learner_with(before_step=hook_of) | {"crop_padding": 2, "max_classes": 2})
    assert len(views) == 6 and not any(views) and all(modes)
    assert all(torch.equal(images, fixed[0]) for images in fixed)


@pytest.mark.parametrize("rule", ["sgd", "sam"])
def test_doubling_the_direction_doubles_the_rate(rule):
    def run(config, lr):
        section = {"name": rule, "lr": lr, "weight_decay": 0.0}
        return learner_of(train(config | {"optimizer": section})).network.state_dict()

    doubled = run(learner_with(direction=lambda _: lambda found, batch: 2 * found), 0.05)
    torch.testing.assert_close(doubled, run(learner_with(after=lambda _: None), 0.1))


@pytest.mark.parametrize("keys", [{}, {"name": "flad"}, {"clip_norm": 1.0}, {"average_decay": 0.9}])
@pytest.mark.parametrize("learner", ["replay", "agem"])
def test_a_finished_phases_optimizer_is_freed_without_the_collector(learner, keys):
    def count(optimizer, *_):
        if isinstance(optimizer, torch.optim.SGD):
            alive.add(optimizer)
            counts.append(len(alive))

    config = tiny(learner, optimizer={"name": "sgd"} | keys, **SMALL)
    train(config, "imports")  # A first optimizer is held by the frames of torch's late imports.
    alive, counts = weakref.WeakSet(), []
    gc.disable()
    try:
        with register_optimizer_step_pre_hook(count):
            train(config)
    finally:
        gc.enable()
    assert set(counts) == {1}


def test_a_gradient_from_the_step_is_laid_out_like_the_direction():
    compared = []

    def hook_of(learner):
        return lambda step: step.gradient(lambda: learner.loss(step.batch))

    def direction(found, batch):
        compared.append(torch.allclose(found, batch.constants, atol=1e-6))
        return found

    config = learner_with(before_step=hook_of, direction=lambda _: direction)
    train(without(config, "hidden_sizes") | MINI)
    assert compared and all(compared)


def test_named_terms_add_up_in_results_and_log_and_survive_a_stop():
    config = tiny("icarl", **SMALL)
    whole, (stopped, _) = train(config, "whole"), with_stops(config, 2)
    phase = whole["phases"][1]
    assert list(phase["final_terms"]) == ["classification", "distillation"]
    assert sum(phase["final_terms"].values()) == pytest.approx(phase["final_loss"])
    assert stopped["phases"][1]["final_terms"] == phase["final_terms"]
    shown = f"distillation {phase['final_terms']['distillation']:.4f})"
    assert shown in Path(whole["folder"], "train.log").read_text()
    assert named_sum(a=torch.tensor(1.0), b=torch.tensor(2.0)) == 3  # Also outside a step.


@pytest.mark.parametrize("redraw", [False, True])
def test_a_head_learns_from_vectors_and_resumes_exactly(redraw):
    drawn = Mock()

    @register_learner("probe")
    class Probe(Learner):
        def phases(self):
            schedule = Schedule(3, 0.5, 0.0, 16)
            return [Phase("head", schedule, self.network.head, features=self.noisy, redraw=redraw)]

        def noisy(self, data):
            features = flad.features_of(self.network.backbone, data.seen)
            noise = torch.randn_like(features)
            drawn(float(noise[0, 0]))
            return features + 0.01 * noise, data.seen.labels

    config = tiny("probe", **SMALL | {"hidden_sizes": [64], "epoch_scale": 1})
    whole = train(config, "whole")
    assert len({call.args for call in drawn.call_args_list}) == (6 if redraw else 2)
    assert whole["acc"] > 70 and [p["steps"] for p in whole["phases"]] == [6, 9]
    assert_same_run(whole, with_stops(config, 4)[0])


def test_prototypes_need_no_step_and_the_rule_is_said_to_be_idle(capsys, caplog):
    config = tiny("simplecil", **SMALL, init_epoch=0, optimizer="flad", steps=5)
    results = train(config)
    assert "flad has nothing to act on: simplecil takes no gradient step" in caplog.text
    assert [(p["steps"], p["final_loss"]) for p in results["phases"]] == [(0, None)] * 2
    network = learner_of(results).network
    samples = union(flad.load(results["folder"]).scenario().train)
    features = flad.infer(network, samples)[1]
    means = [features[samples.labels == label].mean(0) for label in range(4)]
    torch.testing.assert_close(network.head.weight.data, torch.stack(means))
    assert cli(capsys, "--config", write_config(config), "--dry-run")[1].count("prototypes") == 2


def test_a_rule_that_only_the_first_task_has_use_for_is_pointed_out(caplog):
    with caplog.at_level(logging.WARNING):
        train(tiny("simplecil", **SMALL, optimizer="sam"))
    assert "sam acts up to task 0 only" in caplog.text


def test_test_features_are_reused_until_a_weight_moves():
    results = train(tiny("simplecil", **SMALL, init_epoch=0))
    learner, cache, passed = learner_of(results), FeatureCache(lambda *_, **__: nullcontext()), []
    tests = flad.load(results["folder"]).scenario().test
    plain = copy.deepcopy(learner.network)
    learner.network.backbone.register_forward_hook(lambda _, __, out: passed.append(len(out)))
    cache.infer(learner, tests[:1])
    torch.testing.assert_close(cache.infer(learner, tests), flad.infer(plain, union(tests)))
    assert passed == [20, 20]
    next(learner.network.backbone.parameters()).data[0, 0] += 1e-4
    cache.infer(learner, tests)
    assert passed == [20] * 4


@pytest.mark.parametrize("learner", ["derpp", "simplecil"])
def test_a_shared_phase_brings_what_its_hooks_kept(learner):
    def shared(rule):
        config = tiny(learner, **SMALL, optimizer={"name": rule, "apply_to": "incremental"})
        checked = load_config(config)
        keys = phase_keys(checked, plan_run(checked, Path("data")))
        return config, train(config, sharing=Sharing(Path("phases"), keys))

    shared("sgd")
    config, results = shared("sam")
    assert results["phases"][0]["shared"]
    assert_same_run(results, train(config, "alone"))


def test_a_dry_run_costs_phases_with_hooks_or_without_steps(capsys):
    axes = {"model_name": ["derpp", "simplecil"]}
    grid = write_config({"base": tiny(**SMALL), "axes": axes}, "grid.json")
    code, out, _ = cli(capsys, "sweep", "--config", grid, "--dry-run")
    assert code == 0 and "derpp" in out and "simplecil" in out


def test_a_plugin_takes_the_place_of_a_built_in_namesake_but_not_of_another_plugin():
    @register_learner("der_pp")
    class Mine(Learner):
        pass

    assert load_config(tiny("DER++", **SMALL)).learner is Mine
    with pytest.raises(flad.InputError, match="already taken"):
        register_learner("derpp")(type("Other", (Learner,), {"__module__": __name__}))
