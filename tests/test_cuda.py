import logging
import signal

import pytest
import torch
from helpers import BASIC, FIVE, final_state, learner_of, tiny, train, write_images

from flad import ExemplarLearner, Rule, register_learner, register_optimizer
from flad.models import LEARNERS
from flad.runner.config.plugins import load_learners
from flad.runner.training.device import cuda_graph
from flad.runner.training.observers import Observer
from flad.runner.training.signals import Interrupted

load_learners()
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(learner="replay", **changes):
    """Four epochs a phase with a short last batch, a falling rate, and a switch half-way."""
    settings = {"device": "cuda", "precision": "fp32", "batch_size": 10, "epoch_scale": 0.025}
    return tiny(learner, **settings | {"deterministic": True} | changes)


def assert_graph_matches_eager(config, captured=True):
    graphed, eager = train(config, "graphed"), train(config | {"cuda_graph": False}, "eager")
    assert any(phase["cuda_graph"] for phase in graphed["phases"]) or not captured
    assert not any(phase["cuda_graph"] for phase in eager["phases"])
    torch.testing.assert_close(*(final_state(run["folder"]) for run in (graphed, eager)))
    for key in ("forward_passes", "hessian_products"):
        assert [p[key] for p in graphed["phases"]] == [p[key] for p in eager["phases"]]
    return eager


@pytest.mark.parametrize("name", [*FIVE, "gam_accelerated", "adam", "asam", "gsam", "fsam", "msam"])
def test_graph_survives_schedules_transition_short_batches_and_growth(name, caplog):
    section = {"name": name, "transition": 0.5, "rho_schedule": "fourth_root", "lr": 0.01}
    assert_graph_matches_eager(on_gpu("icarl", optimizer=section))
    assert "cannot run as a CUDA graph" not in caplog.text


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


@pytest.mark.parametrize("rule", ["sgd", "flad"])
@pytest.mark.parametrize("learner", sorted(LEARNERS))
def test_every_learner_with_graphs_and_compilation_follows_eager_steps(learner, rule, caplog):
    extra = {"foster": {"oofc": "az"}, "bic": {"split_ratio": 0.4}}.get(learner, {})
    config = on_gpu(learner, optimizer={"name": rule, "lr": 0.003, "apply_to": "all"}, **extra)
    # Others have step hooks, draw random numbers or take no step, and then run without a graph.
    eager = assert_graph_matches_eager(config | {"compile": False}, learner in BASIC)
    compiled = train(config | {"compile": True})
    assert "its replay differs" not in caplog.text
    if learner in BASIC:
        assert "cannot run as a CUDA graph" not in caplog.text
        assert compiled["phases"][0]["compiled"] and compiled["phases"][0]["cuda_graph"]
    # Fused kernels round differently, and herding may then choose other exemplars.
    losses = [[p["final_loss"] or 0 for p in run["phases"]] for run in (compiled, eager)]
    assert losses[0][0] == pytest.approx(losses[1][0], rel=0.01)
    assert losses[0] == pytest.approx(losses[1], rel=0.1)


def test_a_large_backbone_compiles_for_all_its_shapes():
    config = on_gpu(optimizer="flad", convnet_type="resnet18", image_size=32, max_classes=2)
    assert train(config | {"compile": True})["phases"][0]["compiled"]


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


def test_a_rejected_graph_leaves_the_kept_ones_sound(monkeypatch, caplog):
    def reject_the_second(*arguments):
        calls.append(agree(*arguments))
        if len(calls) == 3:
            raise RuntimeError("rejected")

    calls, agree = [], cuda_graph._require_agreement
    monkeypatch.setattr(cuda_graph, "_require_agreement", reject_the_second)
    assert_graph_matches_eager(on_gpu(epoch_scale=0.05))
    assert "runs eagerly: rejected" in caplog.text


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_reduced_precision_learns_and_keeps_float32_weights(precision):
    results = train(on_gpu(optimizer="flad", precision=precision, train_per_class=80))
    assert results["top1"][0] > 90 and results["precision"] == precision
    assert {p.dtype for p in learner_of(results).parameters()} == {torch.float32}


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
    assert [phase["cuda_graph"] for phase in results["phases"]] == [True, False, False]
    assert "reads from the GPU" in caplog.text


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


@pytest.mark.parametrize("base", ["sgd", "adam"])
def test_a_run_moves_between_devices(base):
    config = on_gpu("podnet", optimizer={"name": "flad", "base": base, "lr": 0.01})
    for step, device in ((4, "cuda"), (20, "cpu")):
        with pytest.raises(Interrupted):
            train(config | {"device": device}, observers=[StopAt(step)])
    moved, unbroken = train(config), train(config, "unbroken")
    assert [p["steps"] for p in moved["phases"]] == [p["steps"] for p in unbroken["phases"]]
    assert moved["phases"][0]["final_loss"] == pytest.approx(
        unbroken["phases"][0]["final_loss"], rel=0.2
    )


def test_observers_and_resume_leave_a_deterministic_run_as_it_was():
    config = on_gpu("memo", optimizer="flad")
    watched = config | {"step_eval": {"every": 3}, "track_flatness": {"every": 2, "probes": 2}}
    with pytest.raises(Interrupted):
        train(watched, observers=[StopAt(17)])
    torch.testing.assert_close(*(final_state(train(c)["folder"]) for c in (config, watched)))


def test_streamed_images_reach_the_graph(tmp_path):
    data = {"dataset": "folder", "data_path": write_images("own", "abcdef", 15), "image_size": 12}
    assert_graph_matches_eager(on_gpu(**data, stream=True, num_workers=2))
