import logging
import signal

import pytest
import torch
from helpers import FIVE, SIX, final_state, learner_of, tiny, train, write_images

from flad import ExemplarLearner, register_learner
from flad.runner.training import cuda_graph
from flad.runner.training.observers import Observer
from flad.runner.training.signals import Interrupted

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(learner="replay", **changes):
    """Four epochs a phase with a short last batch, a falling rate, and a switch half-way."""
    settings = {"device": "cuda", "precision": "fp32", "batch_size": 10, "epoch_scale": 0.025}
    return tiny(learner, **settings | {"deterministic": True} | changes)


def assert_graph_matches_eager(config):
    graphed, eager = train(config, "graphed"), train(config | {"cuda_graph": False}, "eager")
    assert any(phase["cuda_graph"] for phase in graphed["phases"])
    assert not any(phase["cuda_graph"] for phase in eager["phases"])
    torch.testing.assert_close(*(final_state(run["folder"]) for run in (graphed, eager)))


@pytest.mark.parametrize("name", [*FIVE, "gam_accelerated", "adam"])
def test_graph_survives_schedules_transition_short_batches_and_growth(name, caplog):
    section = {"name": name, "transition": 0.5, "rho_schedule": "fourth_root", "lr": 0.01}
    assert_graph_matches_eager(on_gpu("icarl", optimizer=section))
    assert "cannot run as a CUDA graph" not in caplog.text


@pytest.mark.parametrize("learner", [*SIX, "der", "bic", "ewc", "lwf"])
def test_every_learner_is_captured_under_flad(learner, caplog):
    extra = {"foster": {"oofc": "az"}, "bic": {"split_ratio": 0.4}}.get(learner, {})
    assert_graph_matches_eager(on_gpu(learner, optimizer={"name": "flad", "lr": 0.01}, **extra))
    assert "cannot run as a CUDA graph" not in caplog.text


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
