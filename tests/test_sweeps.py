import json
import multiprocessing
import os
import re
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import ROOT, assert_same_run, cli, tiny, train, write_config, write_images
from processes import POSIX, Command, marked_copy, members, send, small, wait_until

import flad
from flad import InputError
from flad.runner.config.resolution import load_config
from flad.runner.store.folder import RunFolder
from flad.runner.store.runs import find_runs
from flad.runner.sweep import jobs, trial_steps
from flad.runner.sweep.definition import load_sweep
from flad.runner.sweep.estimate import estimate_cost
from flad.runner.sweep.jobs import Job
from flad.runner.training.plan import plan_run
from flad.runner.training.trainer import Launch

PRESETS = [
    p
    for p in sorted((ROOT / "exps").rglob("*.json"))
    if re.search('"axes"|table1.json|adam.json', p.read_text())
]


def sweep(*arguments):
    """Run the sweep in grid.json, and return its exit code and all that it printed."""
    command = Command("sweep", "--config", "grid.json", *arguments)
    return command.wait(), command.output


def sweep_file(axes, base=None, **sections):
    return write_config(
        {"base": base or small(max_classes=4), "axes": axes} | sections, "grid.json"
    )


@pytest.mark.parametrize("path", PRESETS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_preset_resolves_to_distinct_runs(path):
    grid = load_sweep(path)
    count = 1
    for axis in grid.file.axes.values():
        count *= len(axis)
    assert len(grid.cells) == count and plan_run(grid.cells[-1].config, Path("absent"))


def test_table1_is_the_papers_grid():
    grid = load_sweep("exps/flad/table1.json")
    assert len(grid.cells) == 360
    for cell in grid.only(["optimizer=sam,flad"]):
        assert cell.config.optimizer.rule.rho == (
            0.02 if cell.labels["model_name"] == "foster" else 0.2
        )
    assert len(grid.only(["dataset=cifar100", "optimizer.name=flad", "seed=1993"])) == 12
    for wrong in ("optimiser=sam", "optimizer=sham"):
        with pytest.raises(InputError, match="Did you mean"):
            grid.only([wrong])
    (literal,) = load_sweep("exps/flad/table1_literal.json").only(
        ["model_name=memo", "optimizer=flad", "benchmark=cifar10-5", "seed=1993"]
    )
    assert literal.config.options.init_epoch == 170 and not literal.config.options.train_base


def test_a_sweep_shares_phases_and_repeats_nothing(capsys):
    axes = {"model_name": ["replay", "wa"], "optimizer": ["sgd", "flad"]}
    file = sweep_file(axes, small(max_classes=4, recipe="cflat"))
    code, out = sweep("--jobs", 2)
    assert code == 0 and "Shared 3 phases" in out
    assert cli(capsys, "sweep", "--config", file, "--write-configs", "cells")[0] == 0
    runs = {run.path.parent.name: run for run in find_runs(Path("runs"))}
    for cell in Path("cells").iterdir():
        alone = train(cell, "alone")
        assert_same_run(alone, runs.pop(Path(alone["folder"]).parent.name).path)
    before = {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*.pt")}
    assert not runs and sweep()[0] == 0
    assert before == {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*.pt")}
    assert {run.results["hardware"]["threads"] for run in find_runs(Path("runs"))} == {1}


def test_a_failed_run_stops_no_other(capsys):
    sweep_file({"lrate": [1e20, 0.1, 0.2]}, small(max_classes=4, epochs=300))
    code, out = sweep("--only", "lrate=1e20,0.1")
    assert code == 1 and "FAILED lrate=1e+20: The loss is not finite" in out
    assert "1 failed, 1 finished, 1 not started" in cli(capsys, "status", "runs")[1]
    cli(capsys, "report", "runs/grid", "--formats", "none")
    assert all(
        words in Path("runs/grid/report.md").read_text()
        for words in ("1 failed", "no run has started are left out", "n=1")
    )


def test_a_sweep_ends_where_its_jobs_and_their_workers_are_spawned(monkeypatch):
    monkeypatch.setattr(jobs, "worker_context", lambda: multiprocessing.get_context("spawn"))
    Path("spawn.py").write_text("import multiprocessing as m\nm.set_start_method('spawn', True)")
    config = small(max_classes=4, augmentations=["cutout"], seed=3)
    base = config | {"plugins": ["spawn.py"], "num_workers": 1}
    before = multiprocessing.get_start_method()
    try:
        (run,) = flad.sweep(sweep_file({"seed": [3]}, base), quiet=True).runs
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert_same_run(run.path, train(config, "alone"))


def test_results_beat_a_failure_file_unless_they_were_refused():
    config = small(max_classes=2)
    folder = Path(train(config)["folder"])
    job = Job("title", config, folder.relative_to("runs"), Launch(quiet=True))
    job.fail("Its twin was killed.")
    assert job.conclude("ended") == "finished" and job.problem() is None
    assert job.run() and not RunFolder(folder).failure_path.exists()
    write_config(
        json.loads((folder / "config.json").read_text()) | {"lrate": 9}, folder / "config.json"
    )
    assert not job.run() and job.conclude("ended") == "FAILED" and "stale" in job.problem()


@pytest.mark.parametrize("reason", ["ρ is too large in 数据", "\udce9 is no name", ""])
def test_a_failure_is_read_as_it_was_written_in_any_locale(reason, monkeypatch):
    monkeypatch.setattr("io.text_encoding", lambda encoding, *_: encoding or "ascii")
    job = Job("title", {}, Path("seed-1"), Launch())
    job.fail(reason)
    assert job.problem() == (reason.replace("\udce9", r"\udce9") or "No reason was recorded.")


@pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")
def test_workers_run_the_launched_code_and_stop_when_the_sweep_is_killed(capsys):
    sweep_file({"seed": [1]}, small(epochs=10**6, checkpoint_seconds=10**6))
    command = Command("sweep", "--config", "grid.json", real=marked_copy())
    try:
        wait_until(lambda: list(Path("runs").rglob("task-0.pt")) or not command.running)
        assert Path("edited").exists(), command.output
        send([command.pid], signal.SIGKILL)
        wait_until(lambda: not members(command.pid))
    finally:
        send(members(command.pid), signal.SIGKILL)
    assert "Stopped by SIGTERM, and saved" in next(Path("runs").rglob("train.log")).read_text()
    assert "1 interrupted" in cli(capsys, "status", "runs")[1]


def test_a_workers_loaders_start_as_those_of_a_single_run():
    Path("probe.py").write_text(
        "import multiprocessing, pathlib\n"
        "pathlib.Path('method').write_text(multiprocessing.get_start_method())"
    )
    flad.sweep(sweep_file({"seed": [1]}, small(max_classes=2, plugins=["probe.py"])), quiet=True)
    assert Path("method").read_text() == multiprocessing.get_all_start_methods()[0]


def test_a_sweep_waits_for_a_run_that_another_process_holds():
    (cell,) = load_sweep(sweep_file({"seed": [1]})).cells
    with RunFolder(Path("runs/grid") / cell.folder).locked():
        code, out = sweep("--fresh")
        assert code == 1 and "already running" in out
        command = Command("sweep", "--config", "grid.json")
        wait_until(lambda: f"process {os.getpid()}" in command.output or not command.running)
    assert command.wait() == 0 and "1 of 1 run finished" in command.output


WARNING = """
import warnings, flad
from flad.utils.data.sets.mnist import Digits

@flad.register_dataset("noisy")
class Noisy(Digits):
    def load(self, root, part):
        warnings.warn("Mind the images.")
        return super().load(root, part)
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_sweep_shows_its_runs_warnings_and_marks_dead_ones(capsys):
    Path("noisy.py").write_text(WARNING)
    base = small("finetune", dataset="noisy", plugins=["noisy.py"], device="cuda:0", max_classes=2)
    sweep_file({"increment": [1, 2]}, base | {"init_epoch": 1000, "init_lr": 0.05})
    code, out = sweep()
    assert code == 0 and out.count("No GPU is available") == 1
    assert "In the run increment=1: Mind the images." in out and "In 2 runs: Mind" in out
    assert "In the run increment=1: Training is dead" in out and "DEAD increment=1: dead" in out
    assert "2 of 2 runs finished, 1 DEAD" in out
    out = cli(capsys, "status", "runs")[1]
    assert out.count(" D\n") == 1 and "finished: increment=1: dead training" in out


REMOTE = """
import flad
from flad.utils.data.sets.mnist import Digits

@flad.register_dataset("remote")
class Remote(Digits):
    host: str = "up"

    def download(self, root):
        if not (root / self.host).exists():
            with open("fetched", "a") as file:
                print(self.host, __import__("os").getpid(), file=file)
            if self.host == "down":
                raise flad.InputError("Could not download it.")
            (root / self.host).mkdir(parents=True)
"""


def test_each_data_set_is_fetched_once_before_the_jobs_start():
    Path("remote.py").write_text(REMOTE)
    base = small(dataset="remote", plugins=["remote.py"], max_classes=2)
    sweep_file({"host": ["up", "down"], "flip": [False, True]}, base)
    command = Command("sweep", "--config", "grid.json", "--jobs", 2)
    assert command.wait() == 1 and "2 of 4 runs finished" in command.output
    assert "FAILED host=down flip=true: Could not download it." in command.output
    assert Path("fetched").read_text() == f"up {command.pid}\ndown {command.pid}\n"


def test_a_sweep_on_other_images_reports_its_own_runs():
    base = small(dataset="folder", image_size=8, max_classes=2)
    found = []
    for seed, name in enumerate(["first", "second"]):
        sweep_file({"seed": [1]}, base | {"data_path": write_images(name, "ab", 8, seed=seed)})
        assert sweep()[0] == 0
        found.append(json.loads(Path("runs/grid/sweep.json").read_text())["cells"][0]["folder"])
    paths = {run.path: Path(run.config["data_path"]).name for run in find_runs(Path("runs"))}
    assert [paths[Path("runs/grid", folder).resolve()] for folder in found] == ["first", "second"]


def test_cut_files_are_named_by_status_and_mended_by_the_sweep(capsys):
    sweep_file({"seed": [1]}, small(max_classes=2)), sweep()
    manifest, (record,) = Path("runs/grid/sweep.json"), Path("runs").rglob("run.json")
    whole = manifest.read_text()
    manifest.write_text(whole[:50])
    code, out, error = cli(capsys, "status", "runs")
    assert code == 0 and "1 finished" in out and "Running the sweep again" in error
    record.write_text("")
    code, out = sweep()
    assert code == 1 and "--redo-stale" in out and manifest.read_text() == whole
    assert "1 damaged" in cli(capsys, "status", "runs")[1]
    assert sweep("--redo-stale")[0] == 0 and "1 finished" in cli(capsys, "status", "runs")[1]


def test_costs_follow_the_arithmetic_and_nothing_is_written(capsys):
    file = sweep_file({"optimizer": ["sgd", "cflat", "flad"]}, tiny(max_classes=4))
    out = cli(capsys, "sweep", "--config", file, "--dry-run")[1]
    assert [line.split() for line in out.splitlines()[1:4]] == [
        ["sgd", "1.00"],
        ["cflat", "4.00"],
        ["flad", "7.00"],
    ]
    out = cli(
        capsys,
        "sweep",
        "--config",
        file,
        "--estimate",
        "--set",
        "epoch_scale=999",
        "--only",
        "optimizer=sgd",
    )[1]
    assert float(out.splitlines()[1].split()[1]) > 0 and not Path("runs").exists()


@pytest.mark.parametrize("period", [1, 8, 40])
def test_an_estimate_times_every_kind_of_step(period, monkeypatch):
    """On a clock that only counts passes, an estimate must equal the count."""
    work, step = [0], flad.optimizers.RuleOptimizer.step

    def counted(optimizer, closure):
        before = optimizer.tally
        loss = step(optimizer, closure)
        after = optimizer.tally
        work[0] += after.gradients - before.gradients
        work[0] += 2 * (after.hessian_products - before.hessian_products)
        return loss

    monkeypatch.setattr(flad.optimizers.RuleOptimizer, "step", counted)
    monkeypatch.setattr(trial_steps, "time", Mock(perf_counter=lambda: work[0]))
    base = small(max_classes=2, batch_size=24, epoch_scale=0.4)  # 80 epochs of one step
    rules = [{"name": "gam", "period": period}, "looksam", "sgd"]
    cells = load_sweep(sweep_file({"optimizer": rules}, base)).cells
    costs = estimate_cost(cells, Path("data"), timed=True, share=True)
    others = [80 * (1 + 1 / cells[1].config.optimizer.rule.period), 80]
    assert costs.runs == pytest.approx([80 * (1 + 5 / period), *others])


def test_set_replaces_an_axis_and_beats_overrides():
    overrides = [{"when": {"optimizer": "sam"}, "set": {"lrate": 0.5, "epochs": 3}}]
    file = sweep_file({"optimizer": ["sgd", "sam"], "seed": [1, 2, 3]}, overrides=overrides)
    cells = load_sweep(file, [("seed", 7), ("lrate", 0.2)]).cells
    assert [(c.config.seed, c.config.options.lrate, c.config.options.epochs) for c in cells] == [
        (7, 0.2, 70),
        (7, 0.2, 3),
    ]
    with pytest.raises(InputError, match="sweep file"):
        load_config(file)


def test_set_need_only_fit_the_chosen_slice(caplog):
    grid = load_sweep(sweep_file({"optimizer": ["sgd", "flad"]}), [("optimizer.gamma", 0.1)])
    assert [cell.config.optimizer.rule.gamma for cell in grid.only(["optimizer=flad"])] == [0.1]
    with pytest.raises(InputError, match=r"optimizer=sgd: optimizer\.gamma"):
        grid.only(["optimizer=sgd"])
    assert len(grid.only([])) == 2 and "1 of the 2 runs have no key optimizer.gamma" in caplog.text


def test_selection_reads_validation_accuracy_alone(capsys):
    file = sweep_file({"init_lr": [0.1, 0.01]}, select={"over": ["init_lr"]})
    assert "needs val_fraction" in cli(capsys, "sweep", "--config", file)[2]
    sweep("--set", "val_fraction=0.25")
    for run, (validation, test) in zip(find_runs(Path("runs")), [(10, 99), (20, 1)], strict=True):
        (run.path / "results.json").write_text(
            json.dumps(run.results | {"val_aaa": validation, "aaa": test})
        )
    assert "Chosen on validation: init_lr=0.01" in sweep("--set", "val_fraction=0.25")[1]


def test_submitit_runs_the_jobs(capsys):
    Path("flad.py").write_text("raise RuntimeError('another checkout')")
    file = sweep_file({"lrate": [0.1]})
    code, out, _ = cli(capsys, "sweep", "--config", file, "--executor", "submitit-local")
    if not POSIX:
        assert code == 2 and not Path("runs").exists()
        return
    (run,) = find_runs(Path("runs"))
    assert code == 0 and "1 of 1 run finished" in out and (run.path / "accuracy.png").exists()
    assert_same_run(run.path, train(small(max_classes=4), "alone"))


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("cuda", [0, 1, 0]),
        (["0", "1", "2", "3"], [0, 1, 0]),
        ("cuda:1", [1] * 3),
        ("cpu", ["cpu"] * 3),
    ],
)
def test_jobs_are_spread_over_the_gpus_that_exist(device, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    job = Job("", load_config(small(device=device)).values(), Path(), Launch(Path()))
    assert [jobs._placed(job, slot, 3).values["device"] for slot in range(3)] == expected
