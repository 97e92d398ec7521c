"""Small runs, and ways to look at them."""

import json
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import flad
from flad.models import LEARNERS
from flad.optimizers import BASES, RULES, USUAL_BASES
from flad.runner.commands import main
from flad.runner.config.plugins import load_learners
from flad.runner.config.resolution import load_config
from flad.runner.run import run_seeds
from flad.runner.store.code import edits
from flad.runner.store.files import load_file
from flad.runner.store.folder import folder_name
from flad.runner.training import trainer
from flad.runner.training.observers import Observer
from flad.runner.training.signals import Interrupted
from flad.runner.training.trainer import Launch

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
CAN_COMPILE = sys.platform == "linux" and bool(shutil.which("g++"))
#: Keys for tests that need BatchNorm and stages, but no ResNet.
MINI = {"convnet_type": "mini", "plugins": [str(ROOT / "tests" / "mini.py")]}
SIX = ["replay", "icarl", "podnet", "wa", "foster", "memo"]
BASIC = [*SIX, "bic", "der", "ewc", "finetune", "joint", "lwf"]
FIVE = ["sgd", "sam", "gam", "cflat", "flad"]
#: The rules, and the bases that the learners' recipes use.
MAIN_RULES = sorted(RULES.keys() - BASES.keys() | {*USUAL_BASES})


def tiny(learner="replay", **changes):
    """Three tasks of two digits, with two epochs of two steps in most phases."""
    load_learners()
    keys = {
        "model_name": learner,
        "dataset": "digits",
        "convnet_type": "cosine_resnet8" if learner == "podnet" else "resnet8",
        "increment": 2,
        "max_classes": 6,
        "train_per_class": 12,
        "test_per_class": 10,
        "memory_size": 24,
        "memory_per_class": 4,
        "batch_size": 20,
        "epoch_scale": 0.012,
        "device": "cpu",
    }
    keys |= {"fixed_memory": True} if learner in ("foster", "beefiso") else {}
    return keys | (LEARNERS[learner].trial_keys if learner in LEARNERS else {}) | changes


def train(config, output="runs", observers=(), **launch):
    settings = Launch(Path(output), quiet=True, observers=observers, **launch)
    (results,) = run_seeds(load_config(config), settings)
    return results


def without_plots(setattr=setattr):
    """Drawing takes longer than a tiny run trains."""
    setattr(trainer, "save_figure", Mock())


def learner_of(results, task=None):
    return flad.load(results["folder"]).after(task).learner


def final_state(folder):
    last = max(Path(folder, "checkpoints").glob("task-*.pt"))
    return load_file(last, "checkpoint")["learner"]


def assert_same_run(first, second):
    """Every weight, buffer and exemplar is bit-identical, and so is every figure."""
    folders = [Path(run["folder"] if isinstance(run, dict) else run) for run in (first, second)]
    torch.testing.assert_close(*map(final_state, folders), rtol=0, atol=0)
    a, b = (json.loads((folder / "results.json").read_text()) for folder in folders)
    for key in ("top1", "nme_top1", "accuracy_matrix"):
        assert a[key] == b[key]
    assert [p["final_loss"] for p in a["phases"]] == [p["final_loss"] for p in b["phases"]]


class AtPhases(Observer):
    """Calls `start(view, phase)` as each phase begins."""

    def __init__(self, start):
        self.start = start

    def phase_started(self, view, phase, plan):
        self.start(view, phase)


class StopEvery(Observer):
    def __init__(self, steps):
        self.steps = steps

    def wants_step(self, view):
        if view.progress.run_steps % self.steps == self.steps - 1:
            signal.raise_signal(signal.SIGTERM)
        return False


def with_stops(config, every):
    for stops in range(100):
        try:
            return train(config, observers=[StopEvery(every)]), stops
        except Interrupted:
            continue
    raise AssertionError("the run makes no progress")


def interrupted(config, steps=5):
    with pytest.raises(Interrupted):
        train(config, observers=[StopEvery(steps)])
    return Path("runs") / folder_name(load_config(config))


def write_config(values, name="config.json"):
    Path(name).write_text(json.dumps(values))
    return name


def cli(capsys, *arguments):
    """Run a command in this process, and return its exit code, output and errors."""
    capsys.readouterr()
    code = main([str(argument) for argument in arguments])
    return code, *capsys.readouterr()


def edit_source(monkeypatch, file, old, new):
    """Make the staleness check see an edit to one of the toolbox's files."""
    read = edits.source
    assert old.encode() in read(file, True)

    def edited(name, loaded):
        source = read(name, loaded)
        return source.replace(old.encode(), new.encode()) if name == file else source

    monkeypatch.setattr(edits, "source", edited)


def coloured_images(label, count, size=12, seed=0):
    """Noisy images whose mean colour tells the class."""
    colour = np.array([(label >> bit) & 1 for bit in range(3)]) * 150 + 30
    noise = np.random.default_rng([label, seed]).integers(0, 60, (count, size, size, 3))
    return (colour + noise).astype(np.uint8)


def write_images(folder, names, count, first_label=0, seed=0, size=12):
    for label, name in enumerate(names, first_label):
        Path(folder, name).mkdir(parents=True)
        for number, pixels in enumerate(coloured_images(label, count, size, seed)):
            Image.fromarray(pixels).save(Path(folder, name, f"{number}.png"))
    return str(folder)
