"""The toolbox on a GPU, real or pretend. test_pretend_gpu.py runs this file without a real one."""

import importlib
import logging
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import (
    BASIC,
    FIVE,
    MAIN_RULES,
    MINI,
    final_state,
    learner_of,
    tiny,
    train,
    write_images,
)
from ranks import Launched

import flad
from flad import ExemplarLearner, Rule, register_learner, register_optimizer
from flad.convs import kernels
from flad.models import LEARNERS
from flad.models.parts.class_statistics import ClassStatistics
from flad.models.ranpac import ProjectedHead
from flad.runner.config.plugins import load_learners
from flad.runner.training import evaluation
from flad.runner.training.device import cuda_graph
from flad.runner.training.device.setup import configured
from flad.runner.training.observers import Observer
from flad.runner.training.signals import Interrupted

load_learners()
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PRETEND = "pretend_gpu" in sys.modules
real = pytest.mark.skipif(PRETEND, reason="needs a real GPU")
#: The pretend GPU is slow, so by default it takes fewer tests, and a few learners of each family.
FEW = [*sorted({*BASIC} - {"finetune", "joint"}), "derpp", "il2a", "acil", "l2p", "ranpac", "slca"]
FEW += ["inflora", "mos"]
EVERY = not PRETEND or bool(os.getenv("FLAD_TEST_EVERY_LEARNER"))
thorough = pytest.mark.skipif(not EVERY, reason="set FLAD_TEST_EVERY_LEARNER=1")


def on_gpu(learner="replay", **changes):
    """Four epochs a phase with a short last batch, a falling rate, and a switch half-way."""
    settings = {"device": "cuda", "precision": "fp32", "batch_size": 10, "epoch_scale": 0.025}
    if PRETEND:
        own = learner in LEARNERS and "convnet_type" in LEARNERS[learner].trial_keys
        settings |= {"max_classes": 4, "train_per_class": 10, "epoch_scale": 0.012} | (
            {} if own else MINI
        )
        settings |= {"steps": 3, "epoch_scale": 1} if own else {}
    return tiny(learner, **settings | {"deterministic": True} | changes)


def assert_graph_matches_eager(config, captured=True):
    graphed, eager = train(config, "graphed"), train(config | {"cuda_graph": False}, "eager")
    assert any(phase["cuda_graph"] for phase in graphed["phases"]) or not captured
    assert not any(phase["cuda_graph"] for phase in eager["phases"])
    torch.testing.assert_close(*(final_state(run["folder"]) for run in (graphed, eager)))
    for key in ("forward_passes", "hessian_products"):
        assert [p[key] for p in graphed["phases"]] == [p[key] for p in eager["phases"]]
    return eager


@pytest.mark.parametrize(
    "name",
    [*FIVE, "gam_accelerated", "adam", "asam", "gsam", "fsam", "msam"] if EVERY else ["adam"],
)
def test_graph_survives_schedules_transition_short_batches_and_growth(name, caplog):
    section = {"name": name, "transition": 0.5, "rho_schedule": "fourth_root", "lr": 0.01}
    keys = {"train_per_class": 12, "epoch_scale": 0.025}
    assert_graph_matches_eager(on_gpu("icarl", optimizer=section, **keys))
    assert "cannot run as a CUDA graph" not in caplog.text


@thorough
@pytest.mark.parametrize(
    "section",
    [
        {"name": "flad", "period": 3},
        {"name": "gam", "period": 2},
        {"name": "looksam", "period": 3},
        {"name": "sgd", "average_decay": 0.8},
    ],
    ids=lambda section: section["name"],
)
def test_graphs_follow_steps_that_differ_and_averages(section):
    assert_graph_matches_eager(on_gpu(optimizer=section | {"lr": 0.01}, epoch_scale=0.05))


@pytest.mark.parametrize("rule", ["sgd", "flad"] if EVERY else ["flad"])
@pytest.mark.parametrize("learner", sorted(LEARNERS) if EVERY else FEW)
def test_every_learner_with_graphs_and_compilation_follows_eager_steps(learner, rule, caplog):
    extra = {"foster": {"oofc": "az"}, "bic": {"split_ratio": 0.4}}.get(learner, {})
    config = on_gpu(learner, optimizer={"name": rule, "lr": 0.003, "apply_to": "all"}, **extra)
    # Others have step hooks, draw random numbers or take no step, and then run without a graph.
    eager = assert_graph_matches_eager(config | {"compile": False}, learner in BASIC)
    compiled = train(config | {"compile": True}) if EVERY else None
    assert "its replay differs" not in caplog.text
    assert learner not in BASIC or "cannot run as a CUDA graph" not in caplog.text
    if not compiled:
        return
    if learner in BASIC:
        assert compiled["phases"][0]["compiled"] and compiled["phases"][0]["cuda_graph"]
    # Fused kernels round differently, and herding may then choose other exemplars.
    losses = [[p["final_loss"] or 0 for p in run["phases"]] for run in (compiled, eager)]
    assert losses[0][0] == pytest.approx(losses[1][0], rel=0.01)
    assert losses[0] == pytest.approx(losses[1], rel=0.1)


@real
def test_a_large_backbone_compiles_for_all_its_shapes():
    config = on_gpu(optimizer="flad", convnet_type="resnet18", image_size=32, max_classes=2)
    assert train(config | {"compile": True})["phases"][0]["compiled"]


@thorough
def test_a_plugins_python_counter_is_never_replayed():
    @register_optimizer("alternating")
    class Alternating(Rule):
        def search(self, probe):
            return probe.gradient() * (probe.step % 4 == 3)

    graphed = train(on_gpu(optimizer="alternating"))
    assert not any(phase["cuda_graph"] for phase in graphed["phases"])


def test_adam_and_a_callers_precision_setting_pass_in_silence(recwarn):
    with torch.backends.flags(fp32_precision="tf32"):
        train(on_gpu(optimizer={"name": "adam", "lr": 0.001}, max_classes=2, compile=True))
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert not [warning for warning in recwarn if "capturable" in str(warning.message)]


@thorough
def test_a_rejected_graph_leaves_the_kept_ones_sound(monkeypatch, caplog):
    def reject_the_second(*arguments):
        calls.append(agree(*arguments))
        if len(calls) == 3:
            raise RuntimeError("rejected")

    calls, agree = [], cuda_graph._require_agreement
    monkeypatch.setattr(cuda_graph, "_require_agreement", reject_the_second)
    assert_graph_matches_eager(on_gpu(epoch_scale=0.05, train_per_class=12))
    assert "runs eagerly: rejected" in caplog.text


@thorough
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_reduced_precision_learns_and_keeps_float32_weights(precision):
    results = train(on_gpu(optimizer="flad", precision=precision, train_per_class=80))
    assert results["top1"][0] > 90 and results["precision"] == precision
    assert {p.dtype for p in learner_of(results).parameters()} == {torch.float32}


@thorough
def test_a_disagreeing_graph_falls_back_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(cuda_graph, "TOLERANCE", -1.0)
    with caplog.at_level(logging.WARNING):
        refused = train(on_gpu(), "refused")
    assert "runs eagerly" in caplog.text
    eager = train(on_gpu(cuda_graph=False), "eager")
    torch.testing.assert_close(*(final_state(run["folder"]) for run in (refused, eager)))


def test_a_loss_that_reads_from_the_gpu_runs_eagerly(caplog):
    @register_learner("reads_back")
    class ReadsBack(ExemplarLearner):
        def loss(self, batch):
            loss = super().loss(batch)
            return loss / max(1.0, loss.item())

    results = train(on_gpu("reads_back"))
    assert [phase["cuda_graph"] for phase in results["phases"]][:2] == [True, False]
    assert "reads from the GPU" in caplog.text


@thorough
@pytest.mark.parametrize("section", ["entropy", {"name": "flad", "direction": "random"}])
def test_rules_that_draw_random_numbers_run_eagerly(section):
    results = train(on_gpu(optimizer=section, max_classes=2))
    assert not results["phases"][0]["cuda_graph"]


class StopAt(Observer):
    def __init__(self, step):
        self.step = step

    def wants_step(self, view):
        if view.progress.run_steps == self.step:
            signal.raise_signal(signal.SIGTERM)
        return False


@pytest.mark.parametrize("base", ["sgd", "adam"] if EVERY else ["sgd"])
def test_a_run_moves_between_devices(base):
    config = on_gpu(optimizer={"name": "flad", "base": base, "lr": 0.01, "period": 2})
    for step, device in ((2, "cuda"), (6, "cpu")):
        with pytest.raises(Interrupted):
            train(config | {"device": device}, observers=[StopAt(step)])
    moved, unbroken = train(config), train(config, "unbroken")
    assert [p["steps"] for p in moved["phases"]] == [p["steps"] for p in unbroken["phases"]]
    assert moved["phases"][0]["final_loss"] == pytest.approx(
        unbroken["phases"][0]["final_loss"], rel=0.2
    )


@thorough
def test_observers_and_resume_leave_a_deterministic_run_as_it_was():
    config = on_gpu("memo", optimizer="flad")
    watched = config | {"step_eval": {"every": 3}, "track_flatness": {"every": 2, "probes": 2}}
    with pytest.raises(Interrupted):
        train(watched, observers=[StopAt(7)])
    torch.testing.assert_close(*(final_state(train(c)["folder"]) for c in (config, watched)))


def test_streamed_images_reach_the_graph(tmp_path):
    data = {"dataset": "folder", "data_path": write_images("own", "abcdef", 15), "image_size": 12}
    assert_graph_matches_eager(on_gpu(**data, stream=True, num_workers=2))


def test_named_augmentations_keep_the_graph_and_the_images_of_a_cpu():
    config = on_gpu(augmentations=["autoaugment", "cutout"], num_workers=1, max_classes=2)
    losses = assert_graph_matches_eager(config), train(config | {"device": "cpu"}, "cpu")
    assert losses[0]["phases"][0]["final_loss"] == pytest.approx(
        losses[1]["phases"][0]["final_loss"], rel=0.02
    )


@pytest.mark.parametrize("name", MAIN_RULES if EVERY else ["msam"])
def test_every_rule_finishes_with_compiled_kernels(name, monkeypatch):
    """A compiled kernel that met a new momentum in each batch would be compiled again each time."""

    def forward(*arguments):
        momenta.add(arguments[4][2])
        return fused.norm_forward(*arguments)

    fused, momenta = kernels.fused_kernels(), set()
    monkeypatch.setattr(kernels, "fused_kernels", lambda: fused._replace(norm_forward=forward))
    config = on_gpu(optimizer={"name": name, "lr": 0.01}, compile=True, max_classes=2)
    assert train(config)["phases"][0]["compiled"]
    assert momenta == {0.1}


def test_a_parameter_whose_first_gradient_comes_late_trains_as_on_a_cpu():
    @register_learner("late")
    class Late(flad.Learner):
        def before_task(self):
            super().before_task()
            self.network.extra = torch.nn.Parameter(torch.ones(2))

        def phases(self):
            return [replace(self.usual_phase(), loss=self.loss, before_step=lambda s: s.epoch)]

        def loss(self, batch):
            late = self.network.extra.square().sum() if batch.constants else 0
            return super().loss(batch) + late

    config = on_gpu("late", max_classes=2)
    runs = [train(config | {"device": device}, device) for device in ("cuda", "cpu")]
    ours, theirs = (learner_of(run).network.extra.cpu() for run in runs)
    torch.testing.assert_close(ours, theirs)
    assert ours.max() < 1


@pytest.mark.parametrize(
    ("learner", "deterministic", "expected"),
    [
        ("replay", True, (False, False)),
        ("replay", False, (True, True)),
        ("il2a", False, (True, False)),
    ],
)
def test_kernels_are_repeatable_on_request_and_tuned_only_for_shapes_that_recur(
    learner, deterministic, expected
):
    class Switches(Observer):
        def wants_step(self, view):
            cuda = torch.backends.cuda
            fused = cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled()
            seen.add((fused, torch.backends.cudnn.benchmark))
            return False

    seen = set()
    train(on_gpu(learner, deterministic=deterministic, max_classes=2), observers=[Switches()])
    assert seen == {expected}


def test_statistics_keep_full_precision_under_tf32():
    features = 100 + torch.randn(64, 32)
    statistics, head = ClassStatistics(32, 1, True).cuda(), ProjectedHead(32, 16).cuda()
    with configured(torch.device("cuda", 0), "tf32", None):
        statistics.add(features.cuda(), torch.zeros(64).long().cuda())
        projected = head.project(features.cuda()).cpu()
    exact = (features.double() @ head.projection.cpu().double()).relu().float()
    assert torch.equal(projected, exact)
    found = statistics.covariances(slice(1))[0].cpu().double()
    torch.testing.assert_close(found, features.double().T.cov(), rtol=0, atol=1e-5)


def test_evaluate_allows_a_gpu_one_changed_answer_and_says_why(monkeypatch, caplog):
    def changed(learner, logits, features):
        logits = logits.clone()
        logits[:count] = -logits[:count]
        return scores_from(learner, logits, features)

    results, scores_from = train(on_gpu(max_classes=2, epoch_scale=0.1)), evaluation.scores_from
    monkeypatch.setattr(evaluation, "scores_from", changed)
    for count in (1, 5):
        assert flad.evaluate(results["folder"])["reproduced"] == (count == 1)
    assert caplog.text.count("may round differently") == 1


def test_analyze_finds_what_a_cpu_finds():
    folder = train(on_gpu(max_classes=2))["folder"]
    keys = {"measures": ["eigenvalues", "trace"], "top_k": 1, "probes": 2, "resolution": 3}
    ours, theirs = (flad.analyze(folder, keys, device=device)[0] for device in ("cuda", "cpu"))
    assert ours["eigenvalues"] == pytest.approx(theirs["eigenvalues"], rel=0.02)
    assert ours["trace"]["value"] == pytest.approx(theirs["trace"]["value"], rel=0.01)
    assert Path(folder, "landscape.png").exists()


@real
@pytest.mark.parametrize(("learner", "rule"), [("l2p", "flad"), ("slca", "sgd")])
def test_a_vit_of_real_size_trains_and_repeats(learner, rule):
    vit = {"convnet_type": "timm:vit_base_patch16_224", "pretrained": False, "max_classes": 2}
    config = on_gpu(learner, optimizer=rule, steps=3, batch_size=24, epoch_scale=1) | vit
    runs = [train(config, output) for output in ("first", "second")]
    assert not runs[0]["phases"][0]["cuda_graph"] or rule == "sgd"
    torch.testing.assert_close(*(final_state(run["folder"]) for run in runs), rtol=0, atol=0)


def in_a_team(config):
    if config.pop("pretend"):
        importlib.import_module("pretend_gpu").install()
    return train(config, "two")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_take_the_steps_of_one_that_accumulates():
    config = on_gpu("icarl", optimizer={"name": "flad", "lr": 0.01}, max_classes=4)
    launched = Launched(in_a_team, config | {"pretend": PRETEND})
    alone, (together, _) = train(config | {"accumulate": 2}), launched.results()
    assert together["hardware"] | {"device": "cuda", "processes": 2} == together["hardware"]
    states = (final_state(run["folder"]) for run in (together, alone))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(not PRETEND, reason="tests the pretend GPU itself")
def test_a_tensor_that_is_left_on_the_cpu_is_caught():
    @register_learner("forgetful")
    class Forgetful(ExemplarLearner):
        def loss(self, batch):
            return (self.network(batch.images).logits * torch.ones(self.task.total)).mean()

    train(on_gpu("forgetful", device="cpu"), "cpu")
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        train(on_gpu("forgetful"))
