"""When steps are recorded, replayed or left eager, tried on a CPU with a stand-in for CUDA graphs.

Like a real graph, the stand-in repeats tensor operations on fixed memory, and runs no Python.
"""

import copy
import gc
import weakref
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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
from flad.runner.training.step import Step
from flad.utils.data.samples import RawBatch
from flad.utils.data.transform import Transform

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    made = []

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.replays = [], [], 0
        self.made.append(weakref.ref(self))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # BatchNorm updates its statistics without saying so in its schema.
        if func._schema.is_mutable or "batch_norm" in str(func):
            self.overwritten += [(tensor, tensor.clone()) for tensor in tensors(args)]
        result = func(*args, **kwargs or {})
        if func.namespace == "aten" and not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def undo(self):
        for tensor, old in reversed(self.overwritten):
            if not torch.equal(tensor, old):
                tensor.data.copy_(old)

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for func, args, kwargs, result in self.calls:
            with torch._C._AutoDispatchBelowADInplaceOrView():  # Autograd sees no replay.
                found = func(*args, **kwargs)
            for old, new in zip(tensors(result), tensors(found), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@contextmanager
def capture(graph, *_):
    with graph:
        yield
    graph.undo()  # Capturing computes nothing.


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    for name in ("Stream", "current_stream", "set_stream", "graph_pool_handle", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "get_rng_state", torch.get_rng_state)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(Graph, "made", [])


def graphed_beside_eager(name, **options):
    """Take the same steps both ways, with short batches and a switch to SGD, and compare."""
    network = Network(StagedBackbone(nn.Identity(), [ConvNorm(1, 3, 3)], 3), LinearHead(3, 2))
    steps = []
    for model in (network, copy.deepcopy(network)):
        optimizer = create_optimizer(name, model, lr=0.1, momentum=0.9, **options)
        phase = Phase("main", Schedule(1, 0.1, 0, 4), model)
        steps.append(Step(phase, optimizer, Transform([0.5], [0.25])))
    graphed = cuda_graph.GraphedStep(steps[1])
    for number in range(24):
        size = 3 if number % 5 == 4 else 4
        pixels = torch.randint(256, (size, 4, 4, 1), dtype=torch.uint8)
        raw = RawBatch(pixels, torch.randint(2, (size,)), None)
        for step in steps:
            step.optimizer.sharp = number < 19
            step.optimizer.scale_rho(1 / (1 + number // 8))
        torch.testing.assert_close(graphed(raw), steps[0](raw))
    ends = [[s.phase.model.state_dict(), s.optimizer.state_tensors()] for s in steps]
    torch.testing.assert_close(*ends)
    assert steps[0].optimizer.tally == steps[1].optimizer.tally
    return graphed


def replays():
    return sum(graph().replays for graph in Graph.made)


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
def test_replayed_steps_equal_eager_ones(name, options, caplog):
    graphed = graphed_beside_eager(name, **options)
    assert graphed.in_use and replays() > 10 and "cannot run" not in caplog.text


def test_a_rule_that_made_no_promise_is_never_replayed():
    @register_optimizer("counting")
    class Counting(Rule):
        def search(self, probe):
            return probe.gradient() * (1 + (probe.step % 4 == 3))

    graphed = graphed_beside_eager("counting")
    assert graphed.in_use and len(Graph.made) == 1  # That of the plain steps at the end


def test_a_failed_capture_restores_the_stream_and_is_kept_alive(monkeypatch, caplog):
    @contextmanager
    def failing(graph, *_):
        with capture(graph):
            yield
        if len(Graph.made) == 2:
            torch.cuda.set_stream("the capture's")
            raise RuntimeError("it was invalidated")

    monkeypatch.setattr(torch.cuda, "graph", failing)
    graphed = graphed_beside_eager("sam")
    streams = [call.args[0] for call in torch.cuda.set_stream.call_args_list]
    assert streams[streams.index("the capture's") + 1] is torch.cuda.current_stream()
    gc.collect()
    assert graphed.in_use and all(graph() for graph in Graph.made)
    assert caplog.text.count("runs eagerly: it was invalidated") == 1


def test_a_replayed_step_reports_its_own_terms_and_one_with_hooks_stays_eager(caplog):
    network = Network(StagedBackbone(nn.Identity(), [ConvNorm(1, 3, 3)], 3), LinearHead(3, 2))

    def loss(batch):
        logits = network(batch.images).logits
        return named_sum(fit=(logits - 1).square().mean(), size=logits.abs().mean())

    caplog.set_level("INFO")
    for hook in (None, Mock()):
        phase = Phase("main", Schedule(1, 0.1, 0, 4), network, loss, after_step=hook)
        network.zero_grad()
        optimizer = create_optimizer("sam", network, lr=0.1)
        graphed = cuda_graph.GraphedStep(Step(phase, optimizer, Transform([0.5], [0.25])))
        for size in (4, 4, 3, 4, 3, 4, 3):
            pixels = torch.randint(256, (size, 4, 4, 1), dtype=torch.uint8)
            total = graphed(RawBatch(pixels, torch.zeros(size).long(), None))
            torch.testing.assert_close(graphed.terms["fit"] + graphed.terms["size"], total)
        assert graphed.in_use == (hook is None)
    assert "where its step runs the learner's step hooks" in caplog.text
