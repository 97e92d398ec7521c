"""What a user of PyCIL brings along: a loop, plain modules, and a learner that crashes at first."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, AtPhases, cli, learner_of, tiny, train
from torch import nn, optim
from torch.nn import functional as F

import flad

PORT = str(ROOT / "docs/examples/ported.py")


class InDict(nn.Linear):
    def forward(self, x):
        return {"logits": super().forward(x)}


@pytest.mark.parametrize("name", ["sgd", "sam", "gam", "cflat", "flad"])
def test_the_manuals_loop_follows_the_rule_for_half_of_its_epochs(name):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pycil.md").read_text(), re.DOTALL)
    network, batch = InDict(4, 3), (None, torch.randn(8, 4), torch.arange(8) % 3)
    plain = copy.deepcopy(network)
    scope = {"self": SimpleNamespace(_network=network), "params": network.parameters(), "F": F}
    scope |= {"optim": optim, "lrate": 0.1, "milestones": [], "epochs": 4, "train_loader": [batch]}
    exec(code.replace('("flad"', f'("{name}"'), scope)
    optimizer = optim.SGD(plain.parameters(), 0.1, momentum=0.9)
    for _ in range(4):
        optimizer.zero_grad()
        F.cross_entropy(plain(batch[1])["logits"], batch[2]).backward()
        optimizer.step()
    assert torch.equal(network.weight, plain.weight) == (name == "sgd")
    assert scope["optimizer"].tally.rule_steps == (0 if name == "sgd" else 2)
    assert F.cross_entropy(scope["logits"], batch[2]) == scope["loss"]


def test_the_worked_port_keeps_its_old_rows_and_trains_its_auxiliary_head(capsys):
    starts = []
    keep = AtPhases(lambda view, _: starts.append(copy.deepcopy(view.learner.state_dict())))
    results = train(tiny("old_or_new", plugins=[PORT], convnet_type="small_net"), observers=[keep])
    first, second = (learner_of(results, task).state_dict() for task in (0, 1))
    for name in ("network.head.weight", "network.head.bias"):
        assert len(starts[1][name]) == 4 and torch.equal(starts[1][name][:2], first[name])
    assert not torch.equal(starts[1]["aux_fc.weight"], second["aux_fc.weight"])
    code, out, _ = cli(capsys, "check", "old_or_new", "--plugin", PORT, "--set", "max_classes=4")
    assert code == 0, out


def test_pycils_dict_gives_podnet_its_maps():
    results = train(tiny("podnet", plugins=[PORT], convnet_type="small_net"))
    maps = learner_of(results).network(torch.zeros(1, 1, 8, 8)).maps
    assert [each.shape[1] for each in maps] == [16, 32]


def test_a_module_that_returns_features_is_a_backbone_and_a_wrong_one_is_named():
    @flad.register_learner("plain_parts")
    class PlainParts(flad.Learner):
        def new_head(self, features):
            return InDict(features, self.task.total)

    flad.register_backbone("flat")(lambda _: nn.Sequential(nn.Flatten(), nn.Linear(64, 5)))
    flad.register_backbone("maps")(lambda _: nn.Conv2d(1, 4, 3))
    config = tiny("plain_parts", convnet_type="flat", optimizer={"backbone_lr_scale": 1e-30})
    results = train(config)
    first, last = (learner_of(results, task).network for task in (0, 2))
    assert last.head.weight.shape == (6, 5)
    torch.testing.assert_close(first.backbone.state_dict(), last.backbone.state_dict())
    with pytest.raises(flad.InputError, match=r"Conv2d must return features.*\(2, 4, 6, 6\)"):
        train(config | {"convnet_type": "maps"})


def test_a_plugin_that_crashed_starts_afresh_only_if_no_checkpoint_would_be_lost():
    source = """
from flad import Learner, register_learner

@register_learner("buggy")
class Buggy(Learner):
    def after_task(self, data):
        assert self.task.index != {}
"""
    config = tiny("buggy", plugins=["buggy.py"], convnet_type="mlp")
    for task in (0, 1):
        Path("buggy.py").write_text(source.format(task))
        with pytest.raises(AssertionError):
            train(config)
    Path("buggy.py").write_text(source.format(9))
    with pytest.raises(flad.StaleRunError):
        train(config)
    assert len([*Path("runs").glob("*/seed-*.superseded-1/train.log")]) == 1
