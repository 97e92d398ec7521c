"""Each shortcut gives what the long way does."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import tiny, train
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import flad
from flad.models.core.network import copy_module
from flad.runner.config.resolution import load_config
from flad.runner.published.figures import bundled
from flad.runner.published.resolution import resolved_settings
from flad.runner.published.settings import published_settings
from flad.runner.report import groups
from flad.runner.store.runs import find_runs
from flad.runner.sweep.operations import OperationCounter
from flad.runner.training.plan import dry_run_phases, plan_tasks
from flad.utils.data.samples import Batch
from flad.utils.data.sets.mnist import _digits


@pytest.mark.parametrize("name", ["podnet", "foster", "memo"])
def test_operations_are_counted_as_pytorch_counts_them(name):
    config = load_config(tiny(name, max_classes=4))
    for learner, phase, _ in dry_run_phases(config, plan_tasks(config, Path("data"))):
        phase.enter(learner)
        with torch.no_grad():
            batch = phase.prepare(Batch(torch.rand(3, 1, 8, 8), torch.tensor([0, 1, 1])))
        with FlopCounterMode(display=False) as theirs:
            phase.evaluate(batch).backward()
        with OperationCounter() as ours:
            phase.evaluate(batch).backward()
        assert ours.total == theirs.get_total_flops() > 0


def test_convolutions_of_any_kind_are_counted():
    layers = nn.Conv1d(4, 6, 3, groups=2), nn.ConvTranspose1d(6, 2, 3, stride=2, bias=False)
    network, totals = nn.Sequential(*layers), []
    for counter in (FlopCounterMode(display=False), OperationCounter()):
        with counter:
            (output := network(torch.rand(2, 4, 9))).sum().backward()
        total = counter.total if hasattr(counter, "total") else counter.get_total_flops()
        totals.append((output.shape, total))
    assert totals[0] == totals[1]


def test_a_copied_module_shares_nothing_and_keeps_its_hooks():
    original = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()
    original[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    ours, theirs, images = copy_module(original), copy.deepcopy(original), torch.rand(3, 2)
    assert torch.equal(ours(images), theirs(images))
    ours[1].register_forward_hook(lambda module, inputs, output: output + 1)
    ours[0].register_buffer("extra", torch.ones(1)), nn.init.zeros_(ours[0].weight)
    assert torch.equal(original(images), theirs(images))
    assert original.state_dict().keys() == theirs.state_dict().keys()


def test_the_digits_are_those_of_scikit_learn():
    for ours, theirs in zip(_digits(), load_digits(return_X_y=True), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_stored_settings_are_those_that_a_row_resolves_to():
    rows = [row for row in bundled() if row.method.lower() in ("wa", "foster")]
    for row in rows[::5]:
        case = row, 0, row.method.lower(), row.dataset
        (ours, idle), (theirs, their_idle) = published_settings(*case), resolved_settings(*case)
        assert json.dumps(ours, sort_keys=True) == json.dumps(theirs, sort_keys=True)
        assert idle == their_idle


def test_a_report_knows_what_a_users_file_in_models_defines(monkeypatch):
    folder = Path(train(tiny("finetune", convnet_type="mlp", max_classes=2))["folder"])
    results = json.loads((folder / "results.json").read_text())
    del results["upper_bound"]
    (folder / "results.json").write_text(json.dumps(results))
    monkeypatch.setattr(flad.models.LEARNERS["finetune"], "upper_bound", True)
    monkeypatch.setattr(groups, "shipped", dict)
    (group,) = groups.group_runs(find_runs("runs"))
    assert group.upper_bound
