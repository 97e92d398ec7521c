"""A shared phase is trained once, and leaves every run as it would have been alone."""

import signal
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import StopEvery, assert_same_run, tiny, train
from processes import small

from flad.runner.config.resolution import load_config
from flad.runner.training.observers import Observer
from flad.runner.training.plan import plan_run
from flad.runner.training.sharing import Sharing, phase_keys
from flad.runner.training.signals import Interrupted


class Steps(Observer):
    def __init__(self):
        self.taken = []

    def wants_step(self, view):
        self.taken.append(view.progress.position)
        return False


def sharing_among(*configs):
    checked = [load_config(config) for config in configs]
    keys = {key for c in checked for key in phase_keys(c, plan_run(c, Path("data")))}
    return Sharing(Path("shared"), keys)


def shared(results):
    return [phase["shared"] for phase in results["phases"]]


def late_rule(config, *phases):
    return config | {"optimizer": {"name": "sam", "apply_to": list(phases)}}


FEW = {"max_classes": 4, "train_per_class": 4, "test_per_class": 3, "memory_size": 6}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (tiny("replay", **FEW), late_rule(tiny("wa", **FEW), "main"), [True, False]),
        (tiny("podnet", **FEW), late_rule(tiny("podnet", **FEW), "finetune"), [True, True, False]),
        (small("foster", **FEW), small("foster", prefix="twin", **FEW), [True, True, True]),
    ],
)
def test_a_run_that_takes_phases_is_bit_identical_to_one_alone(first, second, expected):
    sharing = sharing_among(first, second)
    assert not any(shared(train(first, sharing=sharing)))
    taker = train(second, sharing=sharing)
    assert shared(taker) == expected
    assert_same_run(taker, train(second, "alone"))


def test_nothing_is_shared_between_runs_that_differ_early():
    changes = [
        {},
        {"init_lr": 0.05},
        {"optimizer": {"momentum": 0.5}},
        {"crop_padding": 1},
        {"train_seed": 3},
        {"optimizer": "sam"},
        {"label_noise": 0.5},
        {"init_epoch": 400},
    ]
    configs = [small(max_classes=2, **change) for change in changes]
    sharing = sharing_among(*configs)
    assert [shared(train(config, sharing=sharing)) for config in configs] == [[False]] * 8
    assert shared(train(small("wa", max_classes=2, lrate=0.3), sharing=sharing)) == [True]


AVERAGING = """
import torch, flad

@flad.register_learner("ema")
class Ema(flad.ExemplarLearner):
    def before_task(self):
        super().before_task()
        if self.task.index == 0:
            self.slow, self.batches = flad.frozen_copy(self.network.backbone), 0

    def constants(self, batch):
        self.batches += 1
        for slow, fast in zip(self.slow.parameters(), self.network.backbone.parameters()):
            slow.lerp_(fast, 1 / (1 + self.batches))
        return self.slow(batch.images)

    def loss(self, batch):
        drift = self.network(batch.images).features - batch.constants
        return super().loss(batch) + drift.square().mean()
"""


@pytest.mark.parametrize("stop", [None, 7])
def test_what_a_phase_changes_outside_its_model_is_shared_too(stop):
    Path("ema.py").write_text(AVERAGING)
    first, second = (small("ema", plugins=["ema.py"], prefix=name) for name in "ab")
    sharing = sharing_among(first)
    if stop:
        with pytest.raises(Interrupted):
            train(first, observers=[StopEvery(stop)], sharing=sharing)
    else:
        train(first, sharing=sharing)
    taker = train(second, sharing=sharing)
    assert shared(taker) == [True, not stop, not stop]
    assert_same_run(taker, train(second, "alone"))


@pytest.mark.parametrize("order", ["abab", "aabb", "abba"])
def test_a_phase_that_is_stopped_twice_is_still_trained_once(order):
    configs = {"a": small(init_epoch=500), "b": late_rule(small("wa", init_epoch=500), "main")}
    sharing, steps = sharing_among(*configs.values()), Steps()
    for name in order[:2]:
        with pytest.raises(Interrupted):
            train(configs[name], observers=[steps, StopEvery(5)], sharing=sharing)
    runs = {
        name: train(configs[name], observers=[steps], sharing=sharing)
        for name in dict.fromkeys(order[2:] + order)
    }
    assert [step for task, _, step in steps.taken if task == 0] == list(range(12))
    assert not list(Path("shared").glob("*.unfinished"))
    for name, results in runs.items():
        assert_same_run(results, train(configs[name], "alone"))


def test_a_phase_begun_on_other_hardware_is_not_passed_on():
    first, second = small(), small("wa")
    sharing = sharing_among(first, second)
    with pytest.raises(Interrupted):
        train(first | {"threads": 2}, observers=[StopEvery(2)], sharing=sharing)
    train(first, sharing=sharing)
    assert shared(train(second, sharing=sharing)) == [False] * 3


def test_a_run_that_is_stopped_while_it_waits_keeps_its_earlier_phases():
    config = small("foster", max_classes=4)
    sharing, steps = sharing_among(config), Steps()
    train(config, "other", sharing=sharing)
    last = max(Path("shared").glob("*.pt"), key=lambda path: path.stat().st_mtime_ns)

    class StopAtLastPhase(Observer):
        def phase_started(self, view, phase, plan):
            if plan.name == "compression":
                signal.raise_signal(signal.SIGTERM)

    with FileLock(last.with_suffix(".lock")), pytest.raises(Interrupted):
        train(config, observers=[StopAtLastPhase()], sharing=sharing)
    assert_same_run(train(config, observers=[steps]), train(config, "alone"))
    assert {position[:2] for position in steps.taken} == {(1, 1)}
