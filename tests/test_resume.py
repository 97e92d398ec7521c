import errno
import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    SIX,
    assert_same_run,
    cli,
    interrupted,
    start_process,
    tiny,
    train,
    with_stops,
    write_config,
    write_images,
)

from flad import FladError, InputError
from flad.runner.config import load_config
from flad.runner.store.folder import RunFolder, folder_name


def wait_for(process, folder, text):
    """Wait until the run's log holds `text`."""
    log = folder / "train.log"
    while not (log.exists() and text in log.read_text()):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("learner", "moment", "number"),
    [
        ("replay", "initial, epoch 1/", signal.SIGKILL),
        ("icarl", "Task 0: top1", signal.SIGKILL),
        ("wa", "(2/3) main, epoch 2/", signal.SIGKILL),
        ("podnet", "(2/3) finetune:", signal.SIGKILL),
        ("foster", "(2/3) compression, epoch 1/", signal.SIGKILL),
        ("memo", "(2/3) main, epoch 3/", signal.SIGKILL),
        ("foster", "(2/3) boosting, epoch 1/", signal.SIGTERM),
        ("podnet", "(2/3) main, epoch 1/", signal.SIGINT),
    ],
)
def test_a_killed_process_resumes_bit_for_bit(learner, moment, number):
    config = tiny(
        learner,
        optimizer={"name": "flad", "transition": 0.5},
        epoch_scale=0.025,
        checkpoint_seconds=0,
    )
    folder = Path("runs") / folder_name(load_config(config))
    process = start_process("--config", write_config(config))
    wait_for(process, folder, moment)
    process.send_signal(number)
    output = process.communicate()[0]
    assert not (folder / "results.json").exists()
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number and "same command again" in output
    assert_same_run(train(config), train(config, "unbroken"))


@pytest.mark.parametrize("learner", SIX)
def test_stops_within_epochs_and_across_the_transition(learner):
    config = tiny(
        learner,
        optimizer={"name": "flad", "transition": 0.5, "order": "base_first"},
        batch_size=12,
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
    config = tiny(
        optimizer=optimizer, steps=400, max_classes=4, step_eval={"samples": 7, "resample": True}
    )
    runs = with_stops(config, 3)[0], train(config, "unbroken")
    assert_same_run(*runs)
    assert len({Path(run["folder"], "curves.csv").read_text() for run in runs}) == 1


def test_a_streamed_run_resumes():
    path = write_images("own", "abcd", 12)
    config = tiny(
        dataset="folder",
        data_path=path,
        image_size=8,
        max_classes=4,
        stream=True,
        num_workers=1,
        batch_size=7,
    )
    assert_same_run(with_stops(config, 4)[0], train(config, "unbroken"))


@pytest.mark.parametrize("names", [["latest"], ["latest", "previous", "task-0"]])
def test_damaged_checkpoints_fall_back_to_earlier_ones(names, caplog):
    config = tiny("wa", checkpoint_seconds=0)
    folder = interrupted(config, 8)
    for number, name in enumerate(names):
        path = folder / f"checkpoints/{name}.pt"
        content = path.read_bytes()
        path.write_bytes(
            content[:999] if number % 2 else content[:-99_999] + bytes(5000) + content[-94_999:]
        )
    assert_same_run(train(config), train(config, "unbroken"))
    assert caplog.text.count("Going back") == len(names)


def test_a_full_disk_loses_nothing_saved(monkeypatch):
    config = tiny(checkpoint_seconds=0)
    folder = interrupted(config)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(FladError, match="No space left"):
        patch.setattr(os, "fsync", full)
        train(config)
    assert not list(folder.rglob("*.partial"))
    assert_same_run(train(config), train(config, "unbroken"))
    assert (folder / "train.log").read_text().count("Resuming at task 1, phase 0, step 1") == 2


def test_a_second_process_is_told_at_once():
    folder = RunFolder(Path("runs") / folder_name(load_config(tiny())))
    with folder.locked():
        process = start_process("--config", write_config(tiny()), "--fresh")
        assert "already running" in process.communicate()[0] and process.returncode == 1


def test_a_finished_run_is_reported_and_fresh_keeps_it(capsys):
    first = train(tiny())
    shutil.move("runs", "moved")
    code, out, _ = cli(capsys, "--config", write_config(tiny(threads=1)), "--output", "moved")
    assert code == 0 and "Already finished" in out and f"Acc {first['acc']:.2f}" in out
    (old,) = Path("moved").glob("*/seed-*")
    content = (old / "results.json").read_bytes()
    again = train(tiny(), "moved", fresh=True)
    assert old.with_name("seed-1993.superseded-1").joinpath("results.json").read_bytes() == content
    assert again["seconds"] != first["seconds"]


def test_another_configs_folder_is_never_continued():
    folder = interrupted(tiny())
    other = Path("runs") / folder_name(load_config(tiny(lrate=0.2)))
    shutil.copytree(folder, other)
    with pytest.raises(InputError, match=r"other settings \(lrate\)"):
        train(tiny(lrate=0.2))


def test_a_key_that_an_older_release_lacked_is_no_change():
    folder = interrupted(tiny(optimizer="sam"))
    stored = json.loads((folder / "config.json").read_text())
    del stored["brightness"], stored["optimizer"]["nesterov"]
    write_config(stored, folder / "config.json")
    assert train(tiny(optimizer="sam"))["stale"] == []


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
    path = interrupted(tiny()) / "checkpoints/latest.pt"
    torch.save(change(torch.load(path, weights_only=True)), path)
    before = path.read_bytes()
    with pytest.raises(InputError, match=message):
        train(tiny())
    assert path.read_bytes() == before
