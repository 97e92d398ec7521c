"""An optimizer's step on a batch in shares: in turn, and under DistributedDataParallel."""

import copy
import warnings
import weakref
from functools import partial

import pytest
import torch
from helpers import MAIN_RULES
from ranks import Launched, rank
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from flad.optimizers import MicroBatch, create_optimizer

OPTIONS = {
    "entropy": {"inner_steps": 3, "noise": 0.0},
    "cflat_plus": {"level": 0.9, "midpoint": 0.0},
    "looksam": {"period": 2},
}
#: Batches of 7, 7, 3 and 1 images, so that the last leaves a share empty.
SIZES = (7, 7, 3, 1)


class Net(nn.Module):
    """`rare` is reached only by a batch's last image, and `never` by none."""

    def __init__(self, middle=nn.Identity):
        super().__init__()
        torch.manual_seed(1)
        self.body = nn.Sequential(nn.Linear(4, 6), middle(6), nn.Tanh(), nn.Linear(6, 3))
        self.rare, self.never = nn.Parameter(torch.randn(3)), nn.Parameter(torch.ones(2))
        self.double()

    def forward(self, x):
        logits, marked = self.body(x), x[:, :1] == 2
        return logits + marked * self.rare.sin() if marked.any() else logits


def batches(sizes=SIZES):
    random = torch.Generator().manual_seed(2)
    for size in sizes:
        x = torch.randn(size, 4, dtype=torch.float64, generator=random)
        x[-1, 0] = 2
        yield x, torch.randint(3, (size,), generator=random)


def loss(model, x, y):
    return F.cross_entropy(model(x), y)


def shares(model, x, y, count):
    parts = zip(x.tensor_split(count), y.tensor_split(count), strict=True)
    return [MicroBatch(partial(loss, model, *part), len(part[0])) for part in parts]


def trained(name, model, cut=None, sizes=SIZES, **options):
    """Return the state, the losses and the tally after a step on each batch."""
    options = OPTIONS.get(name, {}) | ({} if "adam" in name else {"momentum": 0.9}) | options
    optimizer = create_optimizer(name, model, lr=0.1, weight_decay=0.01, **options)
    with warnings.catch_warnings(action="error"):
        losses = [
            optimizer.step(cut(model, *batch) if cut else partial(loss, model, *batch))
            for batch in batches(sizes)
        ]
    return list(model.state_dict().values()), losses, list(optimizer.tally)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", MAIN_RULES)
def test_shares_take_the_step_of_the_whole_batch(name):
    model = Net()
    assert_close(trained(name, model, partial(shares, count=3)), trained(name, Net()))
    assert torch.equal(model.never, Net().never)


def test_batchnorm_sees_each_share_and_keeps_the_statistics_of_the_first():
    def in_one_closure(model, x, y):
        def others(x):
            buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
            return torch.func.functional_call(model, buffers, x)

        first, second = x.tensor_split(2)
        return lambda: F.cross_entropy(torch.cat([model(first), others(second)]), y)

    cuts = partial(shares, count=2), in_one_closure
    assert_close(*(trained("flad", Net(nn.BatchNorm1d), cut, (7, 5)) for cut in cuts))


def test_every_pass_over_a_share_has_the_same_dropout_and_one_graph_at_a_time():
    model, masks, graphs = Net(), {0: [], 1: [], 2: []}, weakref.WeakSet()

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            graphs.add(self)

    def closure(number):
        assert not graphs
        masks[number].append(mask := F.dropout(torch.ones(50, 4, dtype=torch.float64)))
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            return model(mask).square().mean()

    create_optimizer("flad", model, lr=0.1).step([partial(closure, n) for n in masks])
    assert [len(seen) for seen in masks.values()] == [5, 5, 3]
    assert all(torch.equal(seen[0], mask) for seen in masks.values() for mask in seen)
    assert not torch.equal(masks[0][0], masks[1][0])


def test_a_share_that_raises_leaves_the_model_as_it_was():
    model, calls = Net(nn.BatchNorm1d), iter(range(3))
    before, (x, y) = copy.deepcopy(model.state_dict()), next(batches())
    with pytest.raises(StopIteration):
        create_optimizer("sam", model, lr=0.1).step([lambda: next(calls) + loss(model, x, y)] * 2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("wrong", [[], [(lambda: 0, 0)], [(lambda: 0, -1)], [torch.ones(())]])
def test_weights_that_make_no_batch_are_refused(wrong):
    with pytest.raises((TypeError, ValueError), match="micro-batch"):
        create_optimizer("sgd", Net(), lr=0.1).step(wrong)


def own_share(model, x, y):
    return [shares(model, x, y, 2)[rank()]]


def train_replicas():
    dist.init_process_group("gloo")

    def run(name, middle=nn.Identity, cut=own_share, sizes=SIZES, options=(), **wrapping):
        model = DistributedDataParallel(Net(middle), **wrapping)
        torch.manual_seed(rank())
        return trained(name, model, cut, sizes, **dict(options))

    found = {name: run(name) for name in MAIN_RULES}
    found["a bare closure"] = run("flad", cut=lambda *a: own_share(*a)[0].closure, sizes=(6, 4))
    found["unused"] = run("flad", find_unused_parameters=True, options={"average_decay": 0.5})
    found["static"] = run("flad", static_graph=True)
    found["batchnorm"] = run("flad", nn.BatchNorm1d, sizes=(7, 5))
    found["chance"] = run("flad", lambda _: nn.Dropout(), options={"direction": "random"})
    found["noise"] = run("entropy", lambda _: nn.Dropout(), options={"noise": 0.1})
    after_dropout = torch.rand(())
    dist.barrier(), dist.destroy_process_group()
    return found, after_dropout


def test_replicas_take_the_step_of_one_process_under_every_rule():
    (first, own_draw), (second, other_draw) = Launched(train_replicas).results()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert own_draw != other_draw
    for name in MAIN_RULES:
        assert_close(first[name], trained(name, Net()))
    assert first["cflat_plus"][2][1] not in (len(SIZES), 4 * len(SIZES))  # Both kinds of step.
    assert_close(first["a bare closure"], trained("flad", Net(), sizes=(6, 4)))
    assert_close(first["unused"], first["flad"]), assert_close(first["static"], first["flad"])
    in_turn = trained("flad", Net(nn.BatchNorm1d), partial(shares, count=2), (7, 5))
    assert_close(first["batchnorm"], in_turn)
