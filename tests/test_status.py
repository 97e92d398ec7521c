"""`status`, and what `--estimate` and `--dry-run` say before a sweep."""

import json
import re
import socket
from pathlib import Path

import pytest
from fakes import fake_sweep, sweep_file
from helpers import cli, interrupted, tiny, train
from torch.profiler import profile

import flad
from flad.runner.store.folder import Position, RunFolder
from flad.runner.sweep import progress
from flad.runner.sweep.definition import load_sweep
from flad.runner.sweep.launch import _list_runs

AXES = {"model_name": ["replay", "wa"], "optimizer": ["sgd", "sam", "flad"], "seed": [0, 1]}


def words(out):
    return [line.split() for line in out.splitlines()]


def test_a_sweep_is_a_grid_with_its_failures_and_the_time_left(capsys):
    file = sweep_file(AXES)
    scores = {
        ("replay", "sgd", 0): 40,
        ("replay", "sgd", 1): 45,
        ("wa", "sgd", 0): 60,
        ("wa", "sam", 0): 1,
    }
    folder = fake_sweep(file, lambda labels: scores.get(tuple(labels.values())))
    cells = {tuple(cell.labels.values()): cell.folder for cell in load_sweep(file).cells}
    _list_runs(folder, load_sweep(file), Path("data"), {cells["wa", "sam", s]: 100 for s in (0, 1)})
    _list_runs(folder, load_sweep(file), Path("data"))  # Another launch keeps what is queued.
    failed = RunFolder(folder / cells["replay", "flad", 1])
    failed.path.parent.mkdir(), failed.failure_path.write_text("The loss is not finite.")
    running = RunFolder(folder / cells["wa", "sam", 0])
    (running.path / "results.json").unlink()
    running.save_position(Position(1, 3, 8, "node7", 0.75, 1800))
    with running.locked():
        out = cli(capsys, "status", file)[1]
        assert out == cli(capsys, "status", folder)[1]
    assert words(out)[1:4] == [
        ["model_name", "SGD", "SAM", "FLAD"],
        ["Replay", "42.5", "-", "F"],
        ["WA", "60.0", "1/2", "R", "-"],
    ]
    assert "seed=0: task 1 (2/3), epoch 3/8, on node7, 30 min left" in out
    assert "seed=1: The loss is not finite." in out
    # The last quarter of one run takes half an hour, so the other takes two.
    assert out.endswith("2 queued runs: about 2 h 30 min, 1 at a time.\n")
    sliced = cli(capsys, "status", file, "--only", "optimizer=sgd")[1]
    assert "4 runs: 3 finished, 1 not started." in sliced and "queued" not in sliced


def test_table_1_fits_one_screen_before_it_has_started(capsys):
    code, out, _ = cli(capsys, "status", "exps/flad/table1.json")
    assert code == 0 and "360 runs: 360 not started." in out
    assert len(out.splitlines()) <= 24 and max(map(len, out.splitlines())) <= 80


def test_a_tuning_sweep_shows_no_test_accuracy(capsys):
    file = sweep_file(
        {"lrate": [0.1, 0.2]}, base=tiny(val_fraction=0.25), select={"over": ["lrate"]}
    )
    out = cli(capsys, "status", fake_sweep(file, lambda _: {"accuracy": 77, "val": 33}))[1]
    assert out.count("33.0") == 2 and "77" not in out


def test_a_run_leaves_word_of_its_place_until_it_is_finished(monkeypatch):
    monkeypatch.setattr("flad.runner.training.observers.position._SECONDS_BETWEEN_WRITES", 0)
    config = tiny(
        "finetune", convnet_type="mlp", init_epoch=3, epochs=3, epoch_scale=1, batch_size=12
    )
    folder = RunFolder(interrupted(config, 11))
    position = folder.position()
    assert position[:4] == (1, 3, 3, socket.gethostname())
    assert position.share_done == pytest.approx(10 / 18)
    train(config)
    assert folder.position() is None


def test_a_sweeps_lines_give_accuracy_and_count_the_runs_under_way(monkeypatch, caplog):
    folder = fake_sweep(sweep_file({"seed": [0]}), lambda _: 54.2)
    (results,) = folder.glob("*/*/results.json")
    text, clock = results.read_text(), iter([0, 600])
    results.unlink()
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": clock.__next__}))
    tracker = progress.SweepProgress({results.parent: 10, Path("second"): 10, Path("third"): 40})
    results.write_text(text)
    RunFolder(Path("second")).save_position(Position(0, 1, 1, "", 0.5, None))
    with caplog.at_level("INFO", "flad"):
        tracker.report(results.parent, "finished first", [Path("second")])
    assert caplog.messages[-1] == "[1/3] finished first: Acc 54.20, about 30 min left"


def test_an_estimate_adds_up_by_axis_and_foresees_the_disk():
    base = tiny(convnet_type="mlp", hidden_sizes=[2000])
    file = sweep_file({"model_name": ["replay", "der"], "optimizer": ["sgd", "sam"]}, base=base)
    found = flad.sweep(file, dry_run=True, no_share=True, quiet=True)
    totals = found.subtotals()
    assert totals["optimizer"]["sam"] == pytest.approx(found.runs[1] + found.runs[3])
    assert sum(totals["model_name"].values()) == pytest.approx(sum(found.runs))
    for cell in load_sweep(file).cells:
        train(cell.config.values())
    used = sum(path.stat().st_size for path in Path("runs").rglob("*.pt"))
    assert found.disk_bytes == pytest.approx(used, rel=0.1)


def test_the_time_on_the_clock_follows_the_longest_slot():
    file = sweep_file({"optimizer": ["flad", "sgd", "sam"]}, base=tiny(convnet_type="mlp"))
    found = flad.sweep(file, {"slurm.parallel": 2}, executor="slurm", dry_run=True, quiet=True)
    assert found.wall == pytest.approx(found.runs[0]) and found.wall > sum(found.runs[1:])


@pytest.mark.parametrize("rule", ["sgd", "flad"])
def test_the_estimate_of_memory_is_that_of_a_whole_batch(rule, monkeypatch):
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: type("Memory", (), {"rss": 0}))
    monkeypatch.setattr("flad.runner.sweep.cost.seconds_per_operation", lambda *_: 1)
    keys = {
        "image_size": 16,
        "batch_size": 120,
        "train_per_class": 60,
        "max_classes": 2,
        "steps": 2,
    }
    config = tiny("finetune", optimizer=rule, test_per_class=1, **keys)
    found = flad.sweep(sweep_file({"seed": [0]}, base=config), estimate=True, quiet=True)
    with profile(profile_memory=True) as profiler:
        train(config)
    profiler.export_chrome_trace("trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    totals = [event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]"]
    assert found.peak_memory_bytes == pytest.approx(max(totals) - min(totals), rel=0.2)


def test_a_dry_run_for_slurm_shows_the_script_and_a_line_break_is_refused(capsys):
    slurm = {"partition": "gpu", "minutes": 90, "sbatch": {"account": "lab"}}
    file = sweep_file({"seed": [0, 1, 2]}, base=tiny(convnet_type="mlp"), slurm=slurm)
    command = "sweep", "--config", file, "--executor", "slurm", "--dry-run"
    flags = set(re.findall(r"#SBATCH (.*)", cli(capsys, *command)[1]))
    assert {"--partition=gpu", "--time=90", "--account=lab", "--array=0-2%3"} <= flags
    assert not Path("runs").exists()
    code, _, error = cli(capsys, *command, "--set", 'slurm.sbatch.account="a\\nrm x"')
    assert code == 2 and "line break" in error


def test_launches_on_different_data_are_never_averaged(capsys):
    file = sweep_file({"seed": [0, 1]})
    fake_sweep(file, lambda _: 50, train_per_class=5)
    out = cli(capsys, "status", fake_sweep(file, lambda _: 60))[1]
    assert sorted(line[-1] for line in words(out)[2:4]) == ["50.0", "60.0"]


def test_a_sweep_that_later_tunes_keeps_its_earlier_runs_apart(capsys):
    fake_sweep(sweep_file({"lrate": [0.1, 0.2]}), lambda _: 55)
    file = sweep_file(
        {"lrate": [0.1, 0.2]}, base=tiny(val_fraction=0.25), select={"over": ["lrate"]}
    )
    folder = fake_sweep(file, lambda _: {"accuracy": 77, "val": 33})
    out = cli(capsys, "status", folder)[1]
    assert (out.count("33.0"), out.count("55.0"), out.count("77.0")) == (2, 2, 0)
    assert flad.report(folder, formats="none").table
    one = folder / load_sweep(file).cells[0].folder
    assert "33.00 (validation)" in cli(capsys, "status", one)[1]
