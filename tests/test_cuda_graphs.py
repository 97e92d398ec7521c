"""When steps are recorded, replayed or left eager."""

import copy
import gc
import weakref
from contextlib import contextmanager
from itertools import count
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from flad import (
    LinearHead,
    Network,
    Phase,
    Rule,
    Schedule,
    StagedBackbone,
    named_sum,
    register_optimizer,
)
from flad.convs.layers import ConvNorm
from flad.optimizers import create_optimizer
from flad.runner.training.device import cuda_graph
from flad.runner.training.device.setup import configured
from flad.runner.training.step import Step
from flad.utils.data.samples import RawBatch
from flad.utils.data.transform import Transform

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """Weak references to all graphs, which count their replays."""
    found = []

    class Counted(torch.cuda.CUDAGraph):
        replays = 0

        def __init__(self):
            super().__init__()
            found.append(weakref.ref(self))

        def replay(self):
            self.replays += 1
            super().replay()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Counted)
    with configured(torch.device("cuda", 0), "fp32", None, deterministic=True):
        yield found


def small_network():
    return Network(StagedBackbone(nn.Identity(), [ConvNorm(1, 3, 3)], 3), LinearHead(3, 2)).cuda()


def batch(size):
    pixels = torch.randint(256, (size, 4, 4, 1), dtype=torch.uint8)
    return RawBatch(pixels.cuda(), torch.randint(2, (size,)).cuda(), None)


def graphed_beside_eager(name, **options):
    """Take the same steps both ways, with short batches and a switch to SGD, and compare."""
    network = small_network()
    steps = []
    for model in (network, copy.deepcopy(network)):
        optimizer = create_optimizer(name, model, lr=0.1, momentum=0.9, **options)
        phase = Phase("main", Schedule(1, 0.1, 0, 4), model)
        steps.append(Step(phase, optimizer, Transform([0.5], [0.25]).cuda()))
    graphed = cuda_graph.GraphedStep(steps[1])
    for number in range(24):
        raw = batch(3 if number % 5 == 4 else 4)
        for step in steps:
            step.optimizer.sharp = number < 19
            step.optimizer.scale_rho(1 / (1 + number // 8))
        torch.testing.assert_close(graphed(raw), steps[0](raw))
    ends = [[s.phase.model.state_dict(), s.optimizer.state_tensors()] for s in steps]
    torch.testing.assert_close(*ends)
    assert steps[0].optimizer.tally == steps[1].optimizer.tally
    return graphed


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {"average_decay": 0.8}),
        ("flad", {"period": 3}),
        ("flad", {"direction": "previous"}),
        ("looksam", {"period": 2}),
        ("fsam", {}),
        ("msam", {"rho": 0.1}),
    ],
)
def test_replayed_steps_equal_eager_ones(name, options, made, caplog):
    graphed = graphed_beside_eager(name, **options)
    assert (
        graphed.in_use
        and sum(graph().replays for graph in made) > 10
        and "cannot run" not in caplog.text
    )


def test_a_rule_that_made_no_promise_is_never_replayed(made):
    @register_optimizer("counting")
    class Counting(Rule):
        def search(self, probe):
            return probe.gradient() * (1 + (probe.step % 4 == 3))

    graphed = graphed_beside_eager("counting")
    assert graphed.in_use and len(made) == 1  # That of the plain steps at the end


def test_a_failed_capture_restores_the_stream_and_is_kept_alive(made, monkeypatch, caplog):
    @contextmanager
    def failing(*arguments):
        with capture(*arguments):
            yield
        if len(made) == 2:
            torch.cuda.set_stream(torch.cuda.Stream())
            raise RuntimeError("it was invalidated")

    capture, stream = torch.cuda.graph, torch.cuda.current_stream()
    monkeypatch.setattr(torch.cuda, "graph", failing)
    graphed = graphed_beside_eager("sam")
    gc.collect()
    assert torch.cuda.current_stream() == stream
    assert graphed.in_use and all(graph() for graph in made)
    assert caplog.text.count("runs eagerly: it was invalidated") == 1


def test_a_replayed_step_reports_its_own_terms_and_one_with_hooks_stays_eager(caplog):
    network = small_network()

    def loss(batch):
        logits = network(batch.images).logits
        return named_sum(fit=(logits - 1).square().mean(), size=logits.abs().mean())

    caplog.set_level("INFO")
    for hook in (None, Mock()):
        phase = Phase("main", Schedule(1, 0.1, 0, 4), network, loss, after_step=hook)
        network.zero_grad()
        optimizer = create_optimizer("sam", network, lr=0.1)
        graphed = cuda_graph.GraphedStep(Step(phase, optimizer, Transform([0.5], [0.25]).cuda()))
        for size in (4, 4, 3, 4, 3, 4, 3):
            total = graphed(batch(size))
            torch.testing.assert_close(graphed.terms["fit"] + graphed.terms["size"], total)
        assert graphed.in_use == (hook is None)
    assert "where its step runs the learner's step hooks" in caplog.text


def test_graphs_that_are_all_rejected_give_their_memory_back(made, monkeypatch):
    monkeypatch.setattr(cuda_graph, "TOLERANCE", -1.0)
    graphed = graphed_beside_eager("sam")
    gc.collect()
    assert made and not graphed.in_use and not any(graph() for graph in made)


def test_a_step_that_holds_gigabytes_gets_no_graph(made, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(torch.cuda, "memory_allocated", Mock(side_effect=count(0, 2**32)))
    assert not graphed_beside_eager("sam").in_use and not made
    assert "is too large to gain" in caplog.text


def test_a_step_that_runs_out_of_memory_beside_graphs_drops_them_and_goes_on(made, monkeypatch):
    def scarce(step, batch, notes):
        if len(batch.labels) == 3 and any(graph() for graph in made):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss(step, batch, notes)

    loss = Step.loss
    monkeypatch.setattr(Step, "loss", scarce)
    assert not graphed_beside_eager("sam").in_use and len(made) == 1
