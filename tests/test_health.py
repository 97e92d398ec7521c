"""What a run says about itself: what it will do, and whether its training was dead."""

import logging
from pathlib import Path

import pytest
from helpers import cli, tiny, train, write_config

from flad.analysis.health import dead_tasks, usual_causes


def small(learner="replay", **changes):
    return tiny(learner, convnet_type="mlp", hidden_sizes=[8], epoch_scale=0.05) | changes


def test_a_run_begins_by_saying_what_it_will_do(capsys):
    config = small("foster", class_order=[7, 1, 4, 0], max_classes=4, epoch_scale=0.012)
    code, out, _ = cli(capsys, "--config", write_config(config))
    assert code == 0 and "Device: cpu" in out and "Classes of the 2 task(s): 7, 1 | 4, 0" in out
    assert "Memory: 4 images a class" in out and "Memory after task 1: 16 images" in out
    assert "Classes of task 1: 4, 0" in next(Path("runs").rglob("train.log")).read_text()


@pytest.mark.parametrize(
    ("config", "sign"),
    [
        (small(init_lr=50.0, max_classes=4, increment=4), "one answer|a guess"),
        (small("finetune", init_cls=2, increment=1, max_classes=3, init_lr=0.02), "exactly 0"),
    ],
)
def test_dead_training_is_marked(config, sign, caplog):
    with caplog.at_level(logging.WARNING):
        results = train(config)
    assert "Training is dead" in caplog.text
    assert any(words in results["dead"] for words in sign.split("|"))


def test_sound_training_and_mere_forgetting_are_not():
    assert train(small(init_lr=0.02, lrate=0.02, hidden_sizes=[32], max_classes=4))["dead"] is None
    forgetful = {"classes_seen": [2, 4], "top1": [99, 49], "new_top1": [99, 98], "phases": []}
    assert not dead_tasks(forgetful)
    assert list(dead_tasks(forgetful | {"new_top1": [99, 0]})) == [1]


def test_a_loss_of_zero_is_no_sign_where_prototypes_do_the_learning():
    phases = [
        {"task": 1, "final_loss": 0.0, "steps": 4},
        {"task": 1, "final_loss": None, "steps": 0},
    ]
    results = {"classes_seen": [2, 3], "top1": [100, 100], "new_top1": [100, 100]}
    assert not dead_tasks(results | {"phases": phases})
    assert dead_tasks(results | {"phases": phases[:1]})
    assert "learning rate" in usual_causes({"phases": phases}, 1)
    assert "learning rate" not in usual_causes({"phases": phases[1:]}, 1)
