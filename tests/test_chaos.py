"""A sweep that is signalled, doubled and damaged ends as a calm one does.

FLAD_CHAOS_SEEDS=N tries N orders of events. With FLAD_CHAOS_REAL=1 each launch is a new
interpreter with a fork server, as on the command line, which takes much longer.
"""

import os
import random
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_run, write_config
from processes import Command, members, send, small, wait_until

from flad.runner.store.folder import RunFolder
from flad.runner.store.runs import find_runs

if sys.platform != "linux":
    pytest.skip("finds processes in /proc", allow_module_level=True)

#: Logs the weights after each step, so that a step that is taken twice shows as a repeated line.
JOURNAL = """
import hashlib, os, time, torch
from torch.optim.optimizer import register_optimizer_step_post_hook

def note(optimizer, *_):
    if isinstance(optimizer, torch.optim.SGD):
        weights = optimizer.param_groups[0]["params"][0].detach().numpy().tobytes()
        with open("journal", "a") as file:
            print(hashlib.sha256(weights).hexdigest(), os.getpid(), file=file)
        if os.path.exists("allowance"):  # Past it, crawl, so that the next event finds work left.
            time.sleep(0.2 * (len(open("journal").readlines()) >= os.path.getsize("allowance")))

register_optimizer_step_post_hook(note)
"""
SWEEP = {
    "base": small(
        recipe="cflat", steps=40, epoch_scale=1, init_epoch=5, epochs=5, checkpoint_seconds=0
    )
    | {"plugins": ["journal.py"], "init_lr": 0.02, "lrate": 0.02},
    "axes": {"model_name": ["replay", "wa"], "optimizer": ["sgd", "flad"]},
}
EPOCH, TASK, WORKERS = 8, 40, 2
#: Each is its target and its signal. After these, no step is ever taken again.
HARMLESS = [
    ("sweep", signal.SIGINT),
    ("sweep", signal.SIGHUP),
    ("sweep", signal.SIGKILL),
    ("worker", signal.SIGTERM),
    ("all", signal.SIGTERM),
    ("twin", signal.SIGTERM),
]
#: These lose the work since a checkpoint.
HARMFUL = [("worker", signal.SIGKILL), ("all", signal.SIGKILL), ("files", signal.SIGTERM)]


def journal():
    lines = Path("journal").read_text().split("\n")[:-1] if Path("journal").exists() else []
    return [line.split() for line in lines]


def steps():
    return Counter(weights for weights, _ in journal())


class Storm:
    def __init__(self, seed):
        self.random, self.launched, self.lost = random.Random(seed), [], 0
        self.reopened = Counter()

    def launch(self):
        real = ROOT / "main.py" if os.getenv("FLAD_CHAOS_REAL") else None
        command = Command("sweep", "--config", "grid.json", "--jobs", WORKERS, real=real)
        self.launched.append(command)
        return command

    def launch_and_train(self, count):
        """Let new sweeps take a few steps, and return them with the worker that took the last."""
        start, wanted, known = len(journal()), self.random.randint(1, 12), set()
        Path("allowance").write_text("." * (start + wanted))
        commands = [self.launch() for _ in range(count)]

        def own():
            assert all(command.running for command in commands), commands[0].output
            known.update(*(members(command.pid) for command in commands))
            return [int(pid) for _, pid in journal()[start:] if int(pid) in known]

        wait_until(lambda: len(own()) >= wanted)
        return commands, own()[-1]

    def strike(self, target, number):
        commands, worker = self.launch_and_train(2 if target == "twin" else 1)
        command = commands[0]
        if target == "twin":
            # Each has a worker of its own, or has found the runs taken.
            for each in commands:
                wait_until(lambda c=each: len(members(c.pid)) > 1 or "already running" in c.output)
            send([each.pid for each in commands], number)
            assert [each.wait() for each in commands] == [128 + number] * 2
        elif target == "worker":
            send([worker], number)
            wait_until(lambda: worker not in members(command.pid))
            send([command.pid], signal.SIGTERM)
            assert command.wait() == 143
        else:
            send(members(command.pid) if target == "all" else [command.pid], number)
            assert command.wait() == (-number if number == signal.SIGKILL else 128 + number)
        if number == signal.SIGKILL and target != "sweep":
            self.lost += EPOCH * (WORKERS if target == "all" else 1)
        if target == "files":
            self.sync()
            self.cut("sweep.json", "config.json", "latest.pt", "task-*.pt")

    def cut(self, *patterns):
        for pattern in patterns:
            if files := sorted(Path("runs").rglob(pattern)):
                path = self.random.choice(files)
                path.write_bytes(
                    path.read_bytes()[: self.random.randrange(path.stat().st_size - 2)]
                )
                self.lost += TASK * (path.parent.name in ("checkpoints", "shared-phases"))
                run = path.parent.parent if path.parent.name == "checkpoints" else path.parent
                self.reopened[run.resolve()] += RunFolder(run).finished

    def sync(self):
        wait_until(lambda: not any(members(command.pid) for command in self.launched))


def prepare(folder):
    os.chdir(folder)
    Path("journal.py").write_text(JOURNAL)
    write_config(SWEEP, "grid.json")


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    before = Path.cwd()
    prepare(tmp_path_factory.mktemp("calm"))
    try:
        assert Command("sweep", "--config", "grid.json").wait() == 0
        return find_runs(Path("runs")), steps()
    finally:
        os.chdir(before)


@pytest.mark.parametrize("seed", range(int(os.getenv("FLAD_CHAOS_SEEDS", 1))))
def test_a_sweep_in_a_storm_ends_as_a_calm_one(seed, calm, tmp_path):
    expected, expected_steps = calm
    assert expected_steps.total() == TASK * (1 + 4 * 2)  # The first task is shared.
    prepare(tmp_path)
    storm = Storm(seed)
    try:
        for event in storm.random.sample(HARMLESS, len(HARMLESS)):
            storm.strike(*event)
        storm.sync()
        assert steps() <= expected_steps and not list(Path("runs").rglob("*.failed"))
        for event in storm.random.sample(HARMFUL, len(HARMFUL)):
            storm.strike(*event)
        Path("allowance").unlink()
        for command in (storm.launch(), storm.launch()):
            assert command.wait() == 0 and "4 of 4 runs finished" in command.output, command.output
        storm.cut("results.json", "task-2.pt", "memory.pt")
        assert storm.launch().wait() == 0
    finally:
        for command in storm.launched:
            send(members(command.pid), signal.SIGKILL)
    assert not any("Traceback" in command.output for command in storm.launched)
    runs = find_runs(Path("runs"))
    assert [run.state for run in runs] == ["finished"] * 4
    assert len(list(Path("runs").glob("*/*/seed-*"))) == 4  # No failure file, and no second folder
    for run, calm_run in zip(runs, expected, strict=True):
        assert_same_run(run.path, calm_run.path)
        endings = (run.path / "train.log").read_text().count("Finished.")
        assert endings <= 1 + storm.reopened[run.path]
    assert steps().keys() == expected_steps.keys()
    assert steps().total() <= expected_steps.total() + storm.lost
