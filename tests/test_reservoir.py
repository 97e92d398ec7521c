"""The reservoir, DER++ and ER-ACE."""

from unittest.mock import Mock

import pytest
import torch
from helpers import ROOT, learner_of, tiny, train

from flad import Reservoir
from flad.runner.config.resolution import load_config
from flad.runner.training.plan import plan_run
from flad.utils.data.samples import Batch

SMALL = {
    "convnet_type": "mlp",
    "hidden_sizes": [12],
    "buffer_size": 10,
    "batch_size": 5,
    "epochs": 3,
    "milestones": [2],
    "epoch_scale": 1,
}


@pytest.mark.parametrize(
    ("learner", "keys", "losses"),
    [
        ("derpp", {}, [1.768951794983072, 1.668696067600867, 0.8900777649722965]),
        ("er_ace", {}, [0.00926068150055776, 0.313516786485658, 2.3171280862749866]),
        (
            "er_ace",
            {"task_free": True, "use_custom_classifier": False},
            [0.1056306932045546, 0.5635682322502927, 1.0335198889715203],
        ),
    ],
)
def test_each_tasks_last_loss_is_mammoths(learner, keys, losses):
    """Mammoth (e75a491) gave these from the same weights, batches and random draws."""
    torch.set_default_dtype(torch.float64)
    try:
        results = train(tiny(learner, **SMALL, **keys))
    finally:
        torch.set_default_dtype(torch.float32)
    assert [phase["final_loss"] for phase in results["phases"]] == pytest.approx(losses, rel=1e-9)


def test_every_offer_is_equally_likely_to_stay_and_keeps_its_data():
    stays = torch.zeros(12)
    for _ in range(1000):
        reservoir = Reservoir(3, twice=[1])
        for rows in torch.arange(12).split(5):
            reservoir.offer(rows, twice=2.0 * rows[:, None])
        stays[reservoir.rows] += 1
        assert reservoir.twice[:, 0].tolist() == (2 * reservoir.rows).tolist()
    # Each count is binomial with mean 250 and deviation 13.7.
    assert (stays - 250).abs().max() < 55


def test_a_draw_holds_different_entries_and_only_filled_ones():
    reservoir = Reservoir(9, negative=[])
    step = Mock(augmented=lambda rows: Batch(rows, rows))
    assert reservoir.draw(step, 4) is None
    reservoir.offer(torch.tensor([7, 8, 9]), negative=-torch.tensor([7.0, 8, 9]))
    drawn = reservoir.draw(step, 4)
    assert sorted(drawn.images.tolist()) == [7, 8, 9]
    assert drawn.constants["negative"].tolist() == (-drawn.images).tolist()


def test_a_rule_of_many_passes_offers_each_image_once():
    results = train(tiny("derpp", **SMALL, optimizer="cflat"))
    assert learner_of(results).reservoir.offers == 3 * 3 * 24


@pytest.mark.parametrize(("latest", "kept"), [(False, [2, 3, 4, 5]), (True, [2, 4, 5])])
def test_er_ace_masks_old_and_absent_classes(latest, kept):
    learner = learner_of(train(tiny("er_ace", **SMALL, mask_latest=latest)), task=1)
    step = Mock(batch=Batch(None, torch.tensor([2, 2])), augmented=lambda rows: Batch(rows, rows))
    assert learner.before_step(step)[0].tolist() == kept


def test_the_shipped_derpp_has_mammoths_preset():
    config = load_config(ROOT / "exps/derpp.json")
    schedule = plan_run(config, ROOT)[0].schedule
    assert [schedule.lr * schedule.factor(e) for e in (34, 35, 45)] == pytest.approx(
        [0.03, 0.006, 0.0012]
    )
    assert (schedule.epochs, schedule.batch_size, schedule.weight_decay) == (50, 32, 0)
    assert config.optimizer.options.momentum == config.dataset.brightness == 0
