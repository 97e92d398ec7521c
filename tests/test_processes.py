"""Runs whose batches are cut into shares: by `accumulate`, and among several processes."""

import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    MINI,
    ROOT,
    StopEvery,
    assert_same_run,
    cli,
    final_state,
    tiny,
    train,
    write_config,
    write_images,
)
from processes import POSIX, small
from ranks import Launched, rank
from torch.nn import functional as F

import flad
from flad.models import LEARNERS
from flad.runner.commands import main
from flad.runner.config.plugins import load_learners
from flad.runner.config.resolution import load_config
from flad.runner.store.warning_file import stored_warnings
from flad.runner.training.device.setup import choose_device
from flad.runner.training.distributed import heartbeat
from flad.runner.training.distributed.batch_split import BatchSplit
from flad.runner.training.observers import Observer
from flad.runner.training.plan import plan_run
from flad.runner.training.sharing import Sharing, phase_keys
from flad.runner.training.signals import Interrupted
from flad.utils.distributed import ProcessGroup, using_group
from flad.utils.errors import InputError
from flad.utils.logs import to_console

if not POSIX:
    pytest.skip("these tests freeze and kill processes by signals", allow_module_level=True)

SLOW = pytest.mark.skipif(not os.getenv("FLAD_TEST_TORCHRUN"), reason="set FLAD_TEST_TORCHRUN=1")
#: Some epochs end on a batch of one image, which leaves the second process without any.
PLAIN = small("icarl", hidden_sizes=[32], batch_size=23, max_classes=4)
NORMED = tiny(**MINI, epochs=170, batch_size=21, max_classes=4, optimizer="flad")
RULES = {
    "sgd": {"clip_norm": 0.5},
    "sam": {"average_decay": 0.5},
    "cflat": {},
    "flad": {"direction": "random"},
    "cflat_plus": {"level": 3.0, "midpoint": 0.0},
    "entropy": {"inner_steps": 2},
}
WITHOUT_NORMS = {
    **{name: PLAIN | {"optimizer": {"name": name} | keys} for name, keys in RULES.items()},
    "hooks": {k: v for k, v in PLAIN.items() if "memory" not in k}
    | {"model_name": "derpp", "buffer_size": 10, "optimizer": "flad"},
    "coupled": PLAIN | {"model_name": "coupled", "plugins": ["own.py"], "optimizer": "sam"},
    "observed": PLAIN | {"step_eval": {}, "snapshot_every": 1, "label_smoothing": 0.1},
    "streamed": PLAIN
    | {"dataset": "folder", "data_path": "own", "image_size": 8, "stream": True, "num_workers": 0},
}
WITH_CHANCE = {
    "batchnorm": NORMED,
    "moved by constants": NORMED | {"model_name": "bic", "split_ratio": 0.34, "optimizer": "sgd"},
    "refreshed": NORMED | {"optimizer": {"name": "msam", "rho": 0.1}},
    "dropout": PLAIN | {"model_name": "dropping", "plugins": ["own.py"], "optimizer": "gam"},
}
OWN = '''
import os, torch, flad
from dataclasses import replace
from torch.nn import functional as F

@flad.register_learner("coupled")
class Coupled(flad.ExemplarLearner):
    """Its second term is a norm over the batch, and zero when a task begins."""
    distils = True

    def constants(self, batch):
        return self.teacher(batch.images).features

    def loss(self, batch):
        output = self.network(batch.images)
        drift = ((output.features - batch.constants).square().sum() + 1e-30).sqrt()
        return F.cross_entropy(output.logits, batch.labels) + 0.1 * drift

@flad.register_learner("declared")
class Declared(Coupled):
    def phases(self):
        return [replace(phase, whole_batch=self.task.index > 0) for phase in super().phases()]

@flad.register_learner("dropping")
class Dropping(flad.ExemplarLearner):
    def loss(self, batch):
        images = F.dropout(batch.images, 0.5, self.network.training)
        return F.cross_entropy(self.network(images).logits, batch.labels)

@flad.register_learner("unrepeatable")
class Unrepeatable(flad.ExemplarLearner):
    """As a GPU's kernels might, it comes to other weights and exemplars in each process."""
    def remember(self, data):
        super().remember(data)
        if os.getenv("RANK") == "1":
            self.network.head.bias += 0.1
            self.exemplars = [rows.flip(0) for rows in self.exemplars]
'''


def in_float64(configs, output="runs"):
    torch.set_default_dtype(torch.float64)
    try:
        return {name: train(config, output) for name, config in configs.items()}
    finally:
        torch.set_default_dtype(torch.float32)


def assert_same_to_rounding(first, second):
    states = (final_state(run["folder"]) for run in (first, second))
    torch.testing.assert_close(*states, rtol=0, atol=1e-10)
    for key in ("top1", "nme_top1", "accuracy_matrix"):
        assert first[key] == second[key]
    for one, other in zip(first["phases"], second["phases"], strict=True):
        for key in ("final_loss", "final_terms", "backward_passes", "hessian_products"):
            assert one.get(key) == pytest.approx(other.get(key), abs=1e-10)


@pytest.fixture(autouse=True)
def _own_code_and_images(_own_folder_and_seed):
    Path("own.py").write_text(OWN), write_images("own", "abcd", 12)


def test_two_processes_and_accumulation_take_the_steps_of_one_batch():
    parted = {"parted": PLAIN | {"model_name": "unrepeatable", "plugins": ["own.py"]}}
    launched = Launched(in_float64, WITHOUT_NORMS | parted | WITH_CHANCE, "two")
    alone = in_float64(WITHOUT_NORMS | parted)
    in_three = in_float64({k: v | {"accumulate": 3} for k, v in WITHOUT_NORMS.items()})
    in_turn = in_float64({k: v | {"accumulate": 2} for k, v in WITH_CHANCE.items()})
    together, others = launched.results()
    assert together == others
    for name, results in alone.items():
        assert_same_to_rounding(together[name], results)
        assert_same_to_rounding(in_three.get(name, results), results)
        folders = [Path(run["folder"]) for run in (together[name], results)]
        assert folders[0].parts[1:] == folders[1].parts[1:]
        warned = [(folder / "warnings.txt").exists() for folder in folders]
        assert warned[0] == (warned[1] or name == "coupled")
    assert together["observed"]["stability"] == alone["observed"]["stability"]
    assert together["sgd"]["hardware"]["processes"] == 2
    for name, results in in_turn.items():
        assert_same_to_rounding(together[name], results)
    # torch 2.10 prints such a line for each group.
    assert all(line.startswith("[Gloo]") for line in launched.outputs[1].splitlines())


def test_with_batchnorm_shares_equal_a_network_that_cuts_its_batch():
    class Halving(flad.ExemplarLearner):
        def phases(self):
            return [replace(phase, loss=self.loss) for phase in super().phases()]

        def loss(self, batch):
            first, second = batch.images.tensor_split(2)
            buffers = {name: buffer.clone() for name, buffer in self.network.named_buffers()}
            later = torch.func.functional_call(self.network, buffers, second)
            return F.cross_entropy(torch.cat([self.network(first)[0], later[0]]), batch.labels)

    flad.register_learner("halving")(Halving)
    config = NORMED | {"batch_size": 19}
    runs = {"cut": config | {"processes": 2}, "reference": config | {"model_name": "halving"}}
    assert_same_to_rounding(*in_float64(runs).values())


class InSecondProcess(StopEvery):
    def wants_step(self, view):
        return rank() == 1 and super().wants_step(view)


def stop_resume_and_share(config):
    stops, resumed = 0, None
    while not resumed:
        try:
            resumed = train(config, "stopped", [InSecondProcess(3)])
        except Interrupted:
            stops += 1
    checked = load_config(config | {"processes": 2})
    sharing = Sharing(Path("phases"), phase_keys(checked, plan_run(checked, Path("data"))))
    calm, taken = (train(config, output, sharing=sharing) for output in ("calm", "taken"))
    own = flad.run(PLAIN, {"seed": rank()}, output="apart", quiet=True)
    return stops, resumed, calm, taken, own


def test_a_run_of_two_resumes_exactly_shares_phases_and_opens_in_one_process(capsys):
    config = NORMED | {"model_name": "declared", "plugins": [*MINI["plugins"], "own.py"]}
    first, second = Launched(stop_resume_and_share, config).results()
    stops, resumed, calm, taken, own = first
    assert stops == second[0] == 3 and all(phase["shared"] for phase in taken["phases"])
    assert_same_run(resumed, calm), assert_same_run(taken, calm)
    assert (own["seed"], second[-1]["seed"]) == (0, 1) and "processes" not in own["hardware"]

    folder = Path(calm["folder"])
    assert "phase main is not a mean over" in (folder / "warnings.txt").read_text()
    assert json.loads((folder / "config.json").read_text())["processes"] == 2
    assert train(config, "calm")["folder"] != calm["folder"]
    assert cli(capsys, "report", "calm")[0] == 0
    assert all(f"processes={n} |" in Path("calm/report.md").read_text() for n in (1, 2))
    assert flad.evaluate(folder)["reproduced"]
    assert cli(capsys, "predict", folder, "own/a")[0] == 0
    measures = ["--set", 'measures=["trace"]', "--set", "probes=2"]
    assert cli(capsys, "analyze", folder, *measures)[0] == 0
    assert flad.extend(folder, "own", quiet=True)["classes_seen"] == [2, 4, 8]


class Mishap(Observer):
    """Befalls the second process in the middle of the second task."""

    def __init__(self, kind):
        self.kind = kind

    def wants_step(self, view):
        if rank() == 1 and view.progress.position == (1, 0, 4):
            if self.kind == "raises":
                raise KeyError("no such thing")
            os.kill(os.getpid(), self.kind)
        return False


def command_with(kind, *arguments):
    heartbeat.GRACE = 0.5 if kind == signal.SIGSTOP else heartbeat.GRACE
    heartbeat.SILENCE = 3 if kind == signal.SIGSTOP else heartbeat.SILENCE
    flad.runner.training.observers.choice.Health = Mock(return_value=Mishap(kind))
    sys.exit(main(list(arguments)))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (signal.SIGKILL, "Error: Another process of this run was killed"),
        (signal.SIGSTOP, "Error: Process 1 has given no sign of life for 3 seconds"),
        ("raises", "Error: Process 1 failed: KeyError: 'no such thing'"),
    ],
)
def test_the_loss_of_a_process_ends_the_other_and_the_same_command_resumes(kind, message):
    config = NORMED | {"optimizer": "sam", "checkpoint_seconds": 0}
    command = ["--config", write_config(config)]
    broken = Launched(command_with, kind, *command)
    assert broken.wait([0]) == [1]
    assert message in broken.outputs[0] and "Traceback" not in broken.outputs[0]
    again = Launched(main, command)
    assert again.results() == [0, 0] and "Resuming at task 1, phase 0, step 3" in again.outputs[0]
    (folder,) = Path("runs").glob("*/seed-*")
    assert_same_run(folder, train(config | {"processes": 2}, "alone"))


def unlike_commands(config):
    return [
        main(["--config", config, "--set", "no_such_key=1"]),
        main(["--config", config, "--set", f"threads={rank() + 1}"]),
        main(["--config", config, "--set", f"lrate=0.{rank() + 1}"]),
        main(["sweep", "--config", config]),
    ]


def test_mistakes_are_named_once_before_any_training():
    launched = Launched(unlike_commands, write_config(PLAIN))
    assert launched.results() == [[2] * 4] * 2
    said = "".join(launched.outputs)
    for text in ("no_such_key: unknown", "threads is 1 in process 0 and 2 in", "the config is"):
        assert said.count(text) == 1
    assert "start it without torchrun" in said and not list(Path("runs").rglob("*.pt"))


def test_accumulation_is_refused_where_a_phase_needs_its_whole_batch():
    with pytest.raises(InputError, match="accumulate: the loss of declared's phase main couples"):
        train(PLAIN | {"model_name": "declared", "plugins": ["own.py"], "accumulate": 2})
    assert not Path("runs").exists()


@pytest.mark.parametrize("processes", [1, 2, 3, 8])
def test_the_shares_cover_each_batch_once_whoever_takes_them(processes):
    for size in range(1, 30):
        splits = [
            BatchSplit(8, ProcessGroup(rank, processes), smallest=2) for rank in range(processes)
        ]
        shares = [share for split in splits for share in split.own_micro_batches(size).values()]
        assert shares == list(BatchSplit(8, ProcessGroup(), 2).own_micro_batches(size).values())
        assert [position for share in shares for position in share] == list(range(size))
        sizes = set(map(len, shares))
        assert max(sizes) - min(sizes) <= 1 and min(sizes) >= min(2, size)
        assert 0 in splits[0].own_micro_batches(size)


def test_each_process_of_a_machine_takes_its_own_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    with to_console():
        assert choose_device(["2", "3"]).index == 2
    assert "torchrun --nproc-per-node 2" in capsys.readouterr().out
    with using_group(ProcessGroup(rank=3, world_size=4, local_rank=1, local_world_size=2)):
        assert [choose_device(s).index for s in ("auto", "cuda", [3, "cuda:2", 0])] == [1, 1, 2]
        for setting, problem in ((0, "need a GPU each"), ([1, 1], "each"), ([0, 4], "no GPU 4")):
            with pytest.raises(InputError, match=problem):
                choose_device(setting)


@SLOW
def test_two_launchers_make_one_run():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [ROOT / "main.py", "--config", write_config(NORMED)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={node}", *command], env=environment)
        for node in range(2)
    ]
    assert [node.wait(400) for node in nodes] == [0, 0]
    (folder,) = Path("runs").glob("*/seed-*")
    runs = folder, train(NORMED | {"processes": 2}, "alone")["folder"]
    torch.testing.assert_close(*map(final_state, runs), rtol=0, atol=1e-4)


def every_learner(output, **changes):
    load_learners()
    keys = {"max_classes": 4, "optimizer": {"name": "sam", "lr": 0.01}} | changes
    configs = {name: tiny(name, **keys) for name in sorted(LEARNERS)}
    return in_float64(configs, output)


@SLOW
def test_every_learner_runs_in_two_processes_as_in_one_that_takes_their_shares():
    together = Launched(every_learner, "two").results()[0]
    for name, results in every_learner("one", processes=2).items():
        assert_same_to_rounding(together[name], results)
        assert "not a mean" not in str(stored_warnings(Path(results["folder"]))), name
