"""ER, A-GEM and GPM: what makes each that method."""

import copy

import pytest
import torch
from helpers import FIVE, MINI, learner_of, tiny, train
from torch.nn import functional as F

import flad
from flad.models import agem
from flad.models.parts.subspace import extended
from flad.runner.training import phase_trainer
from flad.runner.training.step import joined

MLP = {"convnet_type": "mlp", "hidden_sizes": [16], "batch_size": 6}
ROUGH = [{"base": "adam", "lr": 0.01}, {"momentum": 0.9, "lr": 0.05}]
OPTIMIZERS = [
    {"name": name, "weight_decay": 0.1} | ROUGH[number % 2] for number, name in enumerate(FIVE[1:])
]


def each_step(monkeypatch, look):
    """Call `look(network before, network after, batch)` for every step with hooks."""
    call = phase_trainer.Step.__call__

    def watched(step, raw):
        before, loss = copy.deepcopy(step.phase.model), call(step, raw)
        if step.phase.has_hooks:
            look(before, step.phase.model, raw.context.batch)
        return loss

    monkeypatch.setattr(phase_trainer.Step, "__call__", watched)


def weights(network):
    return joined([*network.parameters()]).detach()


def gradient(network, images, labels):
    loss = F.cross_entropy(network.head(network.backbone(images)), labels)
    return joined(torch.autograd.grad(loss, [*network.parameters()]))


def test_er_descends_one_cross_entropy_over_both_batches(monkeypatch):
    replayed = []

    def look(before, after, batch):
        both = [batch, *filter(None, [batch.constants])]
        images, labels = (torch.cat([part[n] for part in both]) for n in (0, 1))
        expected = weights(before) - 0.1 * gradient(before, images, labels)
        torch.testing.assert_close(weights(after), expected)
        replayed.append(len(labels) - len(batch.labels))

    each_step(monkeypatch, look)
    train(tiny("er", **MLP, buffer_size=9, minibatch_size=8, milestones=[]))
    assert replayed[:3] == [0, 6, 8]


def test_er_without_a_buffer_forgets_what_a_buffer_keeps():
    keys = MLP | {"epoch_scale": 0.2}
    none, some = (train(tiny("er", **keys, buffer_size=size)) for size in (0, 30))
    assert none["kept_images"][-1] == 0 and none["old_top1"][-1] < 20 < 70 < some["old_top1"][-1]


@pytest.mark.parametrize(
    ("direction", "old", "expected"),
    [([1, -1], [0, 2], [1, 0]), ([-1, 2], [0.5, 0.5], [-1, 2]), ([1, 2], [0, 0], [1, 2])],
)
def test_agem_removes_only_the_part_that_opposes_the_memory(direction, old, expected):
    found = agem.agreeing(*(torch.tensor(v, dtype=torch.float32) for v in (direction, old)))
    assert found.tolist() == expected


def test_agem_takes_the_papers_step_and_keeps_an_equal_share_of_each_task(monkeypatch):
    opposed = []

    def look(before, after, batch):
        g, old = gradient(before, batch.images, batch.labels), batch.constants
        opposed.append(g @ old < 0)
        g = g - (g @ old) / (old @ old) * old if opposed[-1] else g
        torch.testing.assert_close(weights(after), weights(before) - 0.1 * g)

    each_step(monkeypatch, look)
    results = train(tiny("agem", **MLP, buffer_size=14, milestones=[], epoch_scale=0.06))
    assert any(opposed) and results["kept_images"] == [4, 8, 12]
    source = flad.load(results["folder"]).scenario("data").train[0].source
    assert (source.labels[learner_of(results).kept_rows()] // 2).bincount().tolist() == [4, 4, 4]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_no_agem_step_climbs_the_memorys_loss_under_adam_momentum_or_decay(monkeypatch, optimizer):
    cosines = []

    def look(before, after, batch):
        cosines.append(F.cosine_similarity(weights(after) - weights(before), batch.constants, 0))

    each_step(monkeypatch, look)
    train(tiny("agem", **MLP, buffer_size=30, optimizer=optimizer, epoch_scale=0.06))
    assert abs(max(cosines)) < 1e-3  # Some step was held back, and none went up.


def test_the_subspace_grows_as_in_the_references():
    rows = torch.tensor([4.0, 2, 1]).double().diag()
    first = extended(rows[:, :0], rows, 0.95)
    second = extended(first, rows, 0.95)
    assert [(q @ q.T).diag().round().tolist() for q in (first, second)] == [[1, 0, 0], [1, 1, 0]]
    assert extended(second, rows, 0.95).shape[1] == 2 and extended(first, rows, 0.99).shape[1] == 3


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_gpm_never_changes_a_layer_along_the_old_inputs(optimizer):
    results = train(tiny("gpm", **MINI, optimizer=optimizer, thresholds=[0.8]))
    before, after = learner_of(results, 1), learner_of(results, 2)
    assert before.bases.keys() == before.layers().keys() and len(before.bases) > 2
    for name, basis in before.bases.items():
        old, new = (each.layers()[name].weight.flatten(1).double() for each in (before, after))
        change = new[: len(old)] - old
        assert (change @ basis).norm() < 1e-3 * change.norm()
    old, new = (each.network.backbone.state_dict() for each in (before, after))
    assert all(torch.equal(old[key], new[key]) for key in old if old[key].dim() < 2)


def test_gpm_keeps_a_convolutions_outputs_on_the_images_that_it_has_seen():
    results = train(tiny("gpm", **MINI, thresholds=[1.0], optimizer="adam"))
    images = next(flad.load(results["folder"]).scenario("data").train[1].batches()).images
    before, after = (learner_of(results, task).network.eval()(images) for task in (1, 2))
    torch.testing.assert_close(after.logits[:, :4], before.logits, atol=1e-3, rtol=0)


def test_gpm_forgets_less_than_fine_tuning_under_a_shared_head():
    keys = MLP | {"dataset": "rotated_digits", "increment": 10, "hidden_sizes": [64]}
    keys |= {"epoch_scale": 0.1, "optimizer": {"lr": 0.1, "momentum": 0.0}}
    plain, projected = (train(tiny(name, **keys)) for name in ("finetune", "gpm"))
    assert projected["forgetting"] < 0.6 * plain["forgetting"]
