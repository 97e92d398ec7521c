"""The benchmark's baseline and its bookkeeping. Nothing here depends on a clock."""

from concurrent.futures import ThreadPoolExecutor

import inspection
import pytest
import speed
import textbook
import torch
from torch import nn
from torch.nn import functional as F

from flad.convs import LinearHead, create_backbone
from flad.optimizers import create_optimizer


@pytest.mark.parametrize("rule", ["sgd", "sam", "cflat", "gam", "flad"])
def test_the_baseline_takes_the_same_steps(rule):
    ours = nn.Sequential(create_backbone("resnet32"), LinearHead(64, 3)).double()
    theirs = textbook.resnet32(3).double()
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        b.data.copy_(a)
    x, y = torch.randn(4, 3, 8, 8, dtype=torch.float64), torch.tensor([0, 1, 2, 0])
    create_optimizer(rule, ours, lr=0.01, weight_decay=2e-4).step(
        lambda: F.cross_entropy(ours(x), y)
    )
    textbook.Textbook(rule, theirs, 0.01).step(lambda: F.cross_entropy(theirs(x), y))
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))


def test_the_sharing_table_adds_up_the_runs(monkeypatch):
    monkeypatch.setattr(speed, "step_seconds", lambda who, *_: 0.5 if who == "textbook" else 0.125)
    alone = {(rule, "textbook"): 250 for rule in speed.RULES}
    with ThreadPoolExecutor() as pool:
        rows = speed.sharing_table([pool] * 3, "tf32", alone, torch.device("cpu"), 8, 1)
    assert rows[1:] == [["sgd", 4, 6, 24, 6, 4], ["flad", 4, 6, 24, 6, 4]]


def test_the_floors_match_a_count_by_hand():
    # 11, 10 and 10 layers put out 16×32², 32×16² and 64×8² float32 values an image.
    assert inspection.kept_megabytes(1) == 4 * 4 * (11 * 16384 + 10 * 8192 + 10 * 4096) / 1e6
    # The two strided layers are half a layer each, and a step is 21 passes through the network.
    layer = 2 * 9 * 16 * 16 * 32 * 32
    assert inspection.step_operations(2) == pytest.approx(2 * 21 * 29 * layer, rel=0.01)
