"""Long-tailed and few-shot splits."""

from pathlib import Path

import numpy as np
import pytest
from helpers import tiny, train, write_images

import flad
from flad import InputError
from flad.runner.config.resolution import load_config
from flad.runner.training.plan import plan_tasks
from flad.runner.training.run_data import load_data
from flad.utils.data import TaskOptions


@pytest.fixture(autouse=True)
def _numbered_images():
    """Six classes of 100 images, whose first two pixels are their class and number."""
    y = np.repeat(np.arange(6), 100)
    x = np.zeros((600, 4, 4), np.uint8)
    x[:, 0, 0], x[:, 0, 1] = y, np.tile(np.arange(100), 6)
    x_test = x[::5].copy()
    x_test[:, -1] = 255  # Copies of training images would be left out.
    np.savez("own.npz", x_train=x, y_train=y, x_test=x_test, y_test=y[::5])


def config_of(**changes):
    keys = {"dataset": "npz", "data_path": "own.npz", "train_per_class": None}
    return load_config(tiny(**keys | {"test_per_class": None} | changes))


def data_of(**changes):
    return load_data(config_of(**changes), Path("data"))


def sizes(part):
    return np.bincount(part.labels).tolist()


def images(part):
    return set(map(tuple, part.images[:, 0, :2, 0].tolist()))


@pytest.mark.parametrize(
    ("usual", "classes", "factor", "total"),
    [(500, 100, 0.01, 10_847), (500, 100, 0.1, 19_573), (5000, 10, 0.01, 12_406)],
)
def test_long_tailed_cifar_has_its_known_size(usual, classes, factor, total):
    limits = TaskOptions(imbalance_factor=factor).image_limits(usual, classes, 10, 0)
    assert (limits.sum(), limits[0], limits[-1]) == (total, usual, usual * factor)


def test_a_long_tail_is_ordered_or_shuffled_and_leaves_the_test_images():
    profile, ordered = [100, 50, 25, 12, 6, 3], data_of(imbalance_factor=1 / 32)
    assert sizes(ordered.train) == profile and sizes(ordered.test) == [20] * 6
    keys = {"imbalance_factor": 1 / 32, "imbalance_order": "shuffled"}
    first, again, other = (data_of(**keys, seed=seed).train for seed in (1, 1, 2))
    assert sorted(sizes(first), reverse=True) == profile != sizes(first) != sizes(other)
    assert images(first) == images(again)
    assert sizes(data_of(imbalance_factor=1 / 32, train_per_class=16).train) == [16, 8, 4, 2, 1, 1]


def test_shots_follow_a_full_first_task_and_are_drawn_by_the_seed():
    five, three, other = (
        data_of(shots=shots, seed=seed, shuffle=False, init_cls=4, increment=1)
        for shots, seed in ((5, 1), (3, 1), (5, 2))
    )
    assert sizes(five.train) == [100] * 4 + [5, 5] and sizes(five.test) == [20] * 6
    assert images(three.train) < images(five.train) != images(other.train)


def test_validation_images_come_out_of_the_shots():
    whole, split = data_of(shots=5), data_of(shots=5, val_fraction=0.2)
    assert sizes(split.validation) == [20, 20, 1, 1, 1, 1]
    assert images(split.train) == images(whole.train) - images(split.validation)
    assert images(split.validation) < images(whole.train)


def test_label_noise_keeps_the_sizes_and_spares_rare_classes_a_flood():
    noisy = data_of(shots=10, label_noise=0.2, shuffle=False).train
    assert sizes(noisy)[2:] == [10] * 4
    wrong = noisy.images[:, 0, 0, 0] != noisy.labels
    assert 0 < wrong[noisy.labels >= 2].mean() < 0.35


def test_every_domain_has_the_same_long_tail_and_none_has_shots():
    config = tiny(dataset="rotated_digits", increment=10, max_classes=3, train_per_class=16)
    tailed = load_config(config | {"imbalance_factor": 0.25})
    data = load_data(tailed, Path("data")).train
    assert [sizes(data[np.flatnonzero(data.tasks == t)]) for t in range(3)] == [[16, 8, 4]] * 3
    assert tailed.split.expected_images(144, plan_tasks(tailed, Path()).tasks, 0) == [28] * 3
    with pytest.raises(InputError, match=r"^shots"):
        plan_tasks(load_config(config | {"shots": 2}), Path("data"))


def test_keys_that_are_wrong_or_idle_are_pointed_out(caplog):
    with pytest.raises(InputError, match=r"imbalance_factor: .* write 0\.01"):
        config_of(imbalance_factor=100)
    assert "imbalance_order has no effect" in str(config_of(imbalance_order="shuffled").notes)
    data_of(shots=5, increment=6)
    assert "shots has no effect" in caplog.text


@pytest.mark.parametrize(
    "keys",
    [{"shots": 5, "val_fraction": 0.2}, {"imbalance_factor": 0.1, "imbalance_order": "shuffled"}],
)
def test_the_plan_counts_the_images(keys):
    planned = plan_tasks(config_of(**keys), Path("data")).task_images
    assert planned == np.bincount(data_of(**keys).train.tasks).tolist()


def test_extend_gives_shots_to_every_added_class():
    keys = {"convnet_type": "mlp", "hidden_sizes": [8], "max_classes": 4, "shots": 3}
    parent, folder = train(tiny("finetune", **keys)), write_images("new", "xy", 10)
    for overrides, expected in (({"shots": 2}, 4), ({}, 16)):
        run = flad.load(flad.extend(parent["folder"], folder, overrides, quiet=True)["folder"])
        labels = load_data(run.config, Path("data")).train.labels
        assert [(labels == added).sum() for added in (4, 5)] == [expected // 2] * 2
        assert plan_tasks(run.config, Path("data")).task_images[-1] == expected
