import errno
import json
import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import PIL
import pytest
import torch
from helpers import (
    MINI,
    SIX,
    assert_same_run,
    cli,
    interrupted,
    tiny,
    train,
    with_stops,
    write_config,
    write_images,
)
from processes import KILLED, POSIX, SIGKILL, Command, small

import flad
from flad import FladError, InputError
from flad.runner.config.resolution import load_config
from flad.runner.run import run_seeds
from flad.runner.store.folder import RunFolder, folder_name
from flad.runner.training.observers import Observer
from flad.runner.training.signals import Interrupted, deferred
from flad.runner.training.trainer import Launch

#: Enough for several steps an epoch, on a network with BatchNorm.
FEW = {"train_per_class": 4, "test_per_class": 3, "memory_size": 6, "memory_per_class": 2} | MINI


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("learner", "moment", "number"),
    [
        ("replay", "initial, epoch 1/", SIGKILL),
        ("icarl", "Task 0: top1", SIGKILL),
        ("wa", "(2/3) main, epoch 2/", SIGKILL),
        ("podnet", "(2/3) finetune:", SIGKILL),
        ("foster", "(2/3) compression, epoch 1/", SIGKILL),
        ("memo", "(2/3) main, epoch 3/", SIGKILL),
        ("foster", "(2/3) boosting, epoch 1/", signal.SIGTERM),
        ("podnet", "(2/3) main, epoch 1/", signal.SIGINT),
    ],
)
def test_a_killed_process_resumes_bit_for_bit(learner, moment, number):
    optimizer = {"name": "flad", "transition": 0.5}
    config = tiny(learner, optimizer=optimizer, epoch_scale=0.02, checkpoint_seconds=0, **FEW)
    command = Command("--config", write_config(config), signal_at=(moment, number))
    if number == SIGKILL:
        assert command.wait() == KILLED
    else:
        assert command.wait() == 128 + number and "same command again" in command.output
    assert not list(Path("runs").rglob("results.json"))
    assert_same_run(train(config), train(config, "unbroken"))


@pytest.mark.parametrize("learner", SIX)
def test_stops_within_epochs_and_across_the_transition(learner):
    config = tiny(
        learner,
        optimizer={"name": "flad", "transition": 0.5, "order": "base_first"},
        batch_size=6,
        **FEW | {"train_per_class": 7},
        crop_padding=1,
    )
    results, stops = with_stops(config, 3)
    assert stops >= 4
    assert_same_run(results, train(config, "unbroken"))


@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "entropy", "inner_steps": 3, "base": "adam", "lr": 0.01},
        {"name": "flad", "direction": "previous", "rho_schedule": "fourth_root"},
        {"name": "flad", "direction": "random"},
        {"name": "adamw", "lr": 0.01},
    ],
)
def test_optimizer_state_and_curves_survive(optimizer):
    curves = {"samples": 7, "resample": True}
    config = small(optimizer=optimizer, steps=400, max_classes=4, step_eval=curves)
    runs = with_stops(config, 3)[0], train(config, "unbroken")
    assert_same_run(*runs)
    assert len({Path(run["folder"], "curves.csv").read_text() for run in runs}) == 1


def streamed():
    path = write_images("own", "abcd", 12)
    keys = {"image_size": 8, "max_classes": 4, "stream": True, "num_workers": 1, "batch_size": 7}
    return small(dataset="folder", data_path=path, **keys)


def test_a_streamed_run_resumes(start_method):
    config = streamed()
    assert_same_run(with_stops(config, 4)[0], train(config | {"num_workers": 0}, "unbroken"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs sigwaitinfo")
@pytest.mark.parametrize("number", [signal.SIGTERM, getattr(signal, "SIGHUP", None)])
def test_a_signal_from_outside_to_every_process_saves_a_streamed_run(number, start_method):
    Path("scheduler.py").write_text(
        f"""
import multiprocessing, os, psutil, time, flad

multiprocessing.set_start_method("{start_method}", force=True)

@flad.register_learner("signalled")
class Signalled(flad.ExemplarLearner):
    def constants(self, batch):
        if not os.path.exists("sent"):
            open("sent", "w").close()
            workers = [worker.pid for worker in psutil.Process().children()]
            everyone = " ".join(map(str, [*workers, os.getpid()]))
            os.system(f"echo {{everyone}} > sent; kill -{int(number)} {{everyone}}")
            time.sleep(0.2)
"""
    )
    config = streamed() | {"model_name": "signalled", "plugins": ["scheduler.py"]}
    command = Command("--config", write_config(config))
    assert command.wait() == 128 + number and "Traceback" not in command.output
    assert len(Path("sent").read_text().split()) > 1
    results = train(config | {"num_workers": 0})
    assert "Resuming at task 1, phase 0, step 1" in Path(results["folder"], "train.log").read_text()


@pytest.mark.skipif(not POSIX, reason="needs SIGHUP")
def test_a_closed_terminal_does_not_stop_a_run_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with deferred() as stop:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert stop.number is None


class StopAtTheEnd(Observer):
    def __init__(self, number):
        self.number = number

    def results(self, view):
        signal.raise_signal(self.number)
        return {}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_as_one_seed_ends_stops_the_next(number):
    launch = Launch(quiet=True, observers=[StopAtTheEnd(number)])
    with pytest.raises(Interrupted) as stop:
        run_seeds(load_config(small(seed=[1, 2])), launch)
    assert stop.value.exit_code == 128 + number
    assert [path.parent.name for path in Path("runs").glob("*/*/r*s.json")] == ["seed-1"]
    assert not list(Path("runs").glob("*/seed-2"))


def test_a_stopped_fresh_start_leaves_no_seed_its_old_result():
    config = load_config(small(seed=[1, 2], max_classes=2))
    run_seeds(config, Launch(quiet=True))
    with pytest.raises(Interrupted):
        run_seeds(config, Launch(fresh=True, quiet=True, observers=[StopAtTheEnd(signal.SIGTERM)]))
    finished = sorted(path.parent.name for path in Path("runs").glob("*/*/results.json"))
    assert finished == ["seed-1", "seed-1.superseded-1", "seed-2.superseded-1"]


@pytest.mark.parametrize("names", [["latest"], ["latest", "previous", "task-0"]])
def test_damaged_checkpoints_fall_back_to_earlier_ones(names, caplog):
    config = small("wa", checkpoint_seconds=0)
    folder = interrupted(config, 8)
    for number, name in enumerate(names):
        path = folder / f"checkpoints/{name}.pt"
        content = path.read_bytes()
        middle = content.index(b"data/0") + 200  # among the first weights
        zeroed = content[:middle] + bytes(100) + content[middle + 100 :]
        path.write_bytes(content[:999] if number % 2 else zeroed)
    assert_same_run(train(config), train(config, "unbroken"))
    assert caplog.text.count("Going back") == len(names)


def test_a_run_resumed_under_another_pillow_warns_and_records_both(monkeypatch):
    config, installed = tiny(), PIL.__version__
    with monkeypatch.context() as patch:
        patch.setattr(PIL, "__version__", "1.0")
        interrupted(config)
    results = train(config)
    folder = Path(results["folder"])
    visited = json.loads((folder / "run.json").read_text())["environments"]
    assert [each["versions"]["pillow"] for each in visited] == ["1.0", installed]
    assert results["versions"]["pillow"] == installed
    assert "versions have changed" in (folder / "warnings.txt").read_text()


def test_a_full_disk_loses_nothing_saved(monkeypatch):
    config = small(checkpoint_seconds=0)
    folder = interrupted(config)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(FladError, match="No space left"):
        patch.setattr(os, "fsync", full)
        train(config)
    assert not list(folder.rglob("*.partial"))
    assert_same_run(train(config), train(config, "unbroken"))
    assert (folder / "train.log").read_text().count("Resuming at task 1, phase 0, step 1") == 2


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES, errno.ESTALE])
def test_a_checkpoint_that_cannot_be_read_just_now_is_left_alone(code, monkeypatch):
    folder, opening = interrupted(small()), Path.open
    before = {path: path.read_bytes() for path in folder.glob("checkpoints/*")}

    def failing(path, *arguments, **options):
        if path.name == "latest.pt":
            raise OSError(code, os.strerror(code))
        return opening(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(FladError, match=os.strerror(code)):
        patch.setattr(Path, "open", failing)
        train(small())
    assert {path: path.read_bytes() for path in folder.glob("checkpoints/*")} == before
    train(small())
    assert "Resuming at task 1, phase 0, step 1" in (folder / "train.log").read_text()


@pytest.mark.parametrize(
    ("name", "tasks"),
    [("config.json", 0), ("results.json", 0), ("memory.pt", 0), ("checkpoints/task-2.pt", 1)],
)
def test_a_finished_run_repairs_a_cut_file(name, tasks, capsys):
    folder = Path(train(small())["folder"])
    shutil.copytree(folder, "whole")
    cut(folder / name)
    if name != "memory.pt" and name != "results.json":
        assert "again" in cli(capsys, "evaluate", folder)[2]
    code, out, error = cli(capsys, "--config", write_config(small()))
    assert code == 0 and str(Path(name)) in error and out.count("images; epochs") == tasks
    assert_same_run(folder, "whole")
    for same in ("config.json", "memory.pt"):
        assert (folder / same).read_bytes() == Path("whole", same).read_bytes()


@pytest.mark.parametrize("name", ["config.json", "run.json", "results.json"])
def test_no_cut_file_blocks_a_fresh_start(name):
    cut(Path(train(small(max_classes=2))["folder"], name))
    if name == "run.json":
        with pytest.raises(InputError, match="--fresh"):
            train(small(max_classes=2))
    assert train(small(max_classes=2), fresh=True)["stale"] == []
    assert len(list(Path("runs").glob(f"*/*.superseded-1/{name}"))) == 1


def test_deleting_a_finished_runs_checkpoints_trains_nothing():
    first = train(small(max_classes=2))
    shutil.rmtree(Path(first["folder"], "checkpoints"))
    assert train(small(max_classes=2)) == first


def test_keeping_the_last_checkpoint_changes_no_number():
    config = small("der", keep_checkpoints="last")
    last, every = with_stops(config, 3)[0], train(small("der"), "all")
    assert_same_run(last, every)
    assert Path(last["folder"]).parts[1:] == Path(every["folder"]).parts[1:]
    assert os.listdir(Path(last["folder"], "checkpoints")) == ["task-2.pt"]
    assert len(os.listdir(Path(every["folder"], "checkpoints"))) == 3
    opened = flad.load(last["folder"])
    assert opened.learner.task.index == 2
    with pytest.raises(InputError, match="no checkpoint of task 0"):
        opened.after(0)


def test_a_second_process_is_told_at_once_who_is_running():
    folder = RunFolder(Path("runs") / folder_name(load_config(small())))
    with folder.locked():
        command = Command("--config", write_config(small()), "--fresh")
        assert command.wait() == 1 and "already running" in command.output
    assert f"process {os.getpid()} on {socket.gethostname()}" in command.output


def test_a_runs_config_uses_the_folders_copy_of_a_plugin_that_has_gone(capsys, forget):
    plugin = Path("mine.py")
    plugin.write_text(
        "import flad\n@flad.register_learner('mine')\nclass Mine(flad.ExemplarLearner): pass\n"
    )
    config = small("mine", plugins=["mine.py"])
    folder, unbroken = interrupted(config), train(config, "unbroken")
    plugin.unlink(), forget()
    assert "--trust-plugins" in cli(capsys, "--config", folder / "config.json")[2]
    results = flad.run(folder / "config.json", trust_plugins=True, quiet=True)
    assert results["folder"] == str(folder) and results["stale"] == []
    assert_same_run(results, unbroken)


def test_a_first_extension_does_not_claim_to_resume(capsys):
    parent = train(small(max_classes=2))["folder"]
    code, out, _ = cli(capsys, "extend", parent, "--data-path", write_images("new", "xy", 5))
    assert code == 0 and "Extending" in out and "Resuming" not in out


def test_a_finished_run_is_reported_and_fresh_keeps_it(capsys):
    first = train(small())
    shutil.move("runs", "moved")
    code, out, _ = cli(capsys, "--config", write_config(small(threads=1)), "--output", "moved")
    assert code == 0 and "Already finished" in out and f"Acc {first['acc']:.2f}" in out
    (old,) = Path("moved").glob("*/seed-*")
    content = (old / "results.json").read_bytes()
    (old / "marker").touch()
    again = train(small(), "moved", fresh=True)
    assert old.with_name("seed-1993.superseded-1").joinpath("results.json").read_bytes() == content
    assert again["top1"] == first["top1"] and "Resuming" not in (old / "train.log").read_text()
    assert not (old / "marker").exists()


def test_another_configs_folder_is_never_continued():
    folder = interrupted(small())
    other = Path("runs") / folder_name(load_config(small(lrate=0.2)))
    shutil.copytree(folder, other)
    with pytest.raises(InputError, match=r"other settings \(lrate\)"):
        train(small(lrate=0.2))


def test_a_key_that_an_older_release_lacked_is_no_change():
    folder = interrupted(small(optimizer="sam"))
    stored = json.loads((folder / "config.json").read_text())
    del stored["brightness"], stored["optimizer"]["nesterov"]
    write_config(stored, folder / "config.json")
    assert train(small(optimizer="sam"))["stale"] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content | {"format_version": 99}, "version 99"),
        (lambda content: content | {"run": "other"}, "another run"),
        (lambda content: {"weight": torch.zeros(1)}, "not a flad-cil checkpoint"),
        (lambda content: content | {"code": Path("x")}, "not a flad-cil checkpoint"),
    ],
)
def test_newer_and_foreign_checkpoints_are_refused_and_left_alone(change, message):
    path = interrupted(small()) / "checkpoints/latest.pt"
    torch.save(change(torch.load(path, weights_only=True)), path)
    before = path.read_bytes()
    with pytest.raises(InputError, match=message):
        train(small())
    assert path.read_bytes() == before


def test_a_runs_plot_names_its_period():
    train(small(max_classes=2, optimizer={"name": "flad", "period": 8}))
    caption = flad.runner.training.trainer.save_figure.call_args.args[0].args[1]
    assert "FLAD" in caption and "period" in caption and caption.endswith("on digits")
