import json
import re
import signal
import time
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_run, cli, start_process, tiny, train, write_config

from flad import InputError
from flad.runner.config import load_config
from flad.runner.sweep.definition import load_sweep
from flad.runner.sweep.runs import find_runs
from flad.runner.training.plan import plan_run

PRESETS = [
    p
    for p in sorted((ROOT / "exps").rglob("*.json"))
    if re.search('"axes"|table1.json|adam.json', p.read_text())
]


def sweep_file(axes, base=None, **sections):
    return write_config({"base": base or tiny(max_classes=4), "axes": axes} | sections, "grid.json")


@pytest.mark.parametrize("path", PRESETS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_preset_resolves_to_distinct_runs(path):
    sweep = load_sweep(path)
    count = 1
    for axis in sweep.file.axes.values():
        count *= len(axis)
    assert len(sweep.cells) == count and plan_run(sweep.cells[-1].config, Path("absent"))


def test_table1_is_the_papers_grid():
    sweep = load_sweep("exps/flad/table1.json")
    assert len(sweep.cells) == 360
    for cell in sweep.only(["optimizer=sam,flad"]):
        assert cell.config.optimizer.rule.rho == (
            0.02 if cell.labels["model_name"] == "foster" else 0.2
        )
    assert len(sweep.only(["dataset=cifar100", "optimizer.name=flad", "seed=1993"])) == 12
    for wrong in ("optimiser=sam", "optimizer=sham"):
        with pytest.raises(InputError, match="Did you mean"):
            sweep.only([wrong])
    (literal,) = load_sweep("exps/flad/table1_literal.json").only(
        ["model_name=memo", "optimizer=flad", "benchmark=cifar10-5", "seed=1993"]
    )
    assert literal.config.options.init_epoch == 170 and not literal.config.options.train_base


def test_shared_phases_are_bit_identical_to_separate_runs(capsys):
    axes = {"model_name": ["replay", "wa", "podnet"], "optimizer": ["sgd", "flad"]}
    file = sweep_file(axes, tiny(max_classes=4, recipe="cflat"))
    code, out, _ = cli(capsys, "sweep", "--config", file, "--jobs", 2)
    assert code == 0 and "5 phases were shared" in out  # three first tasks, and PODNet's two
    assert cli(capsys, "sweep", "--config", file, "--write-configs", "cells")[0] == 0
    runs = {run.path.parent.name: run for run in find_runs(Path("runs"))}
    for cell in Path("cells").iterdir():
        alone = train(cell, "alone")
        assert_same_run(alone, runs[Path(alone["folder"]).parent.name].path)
    assert {run.results["hardware"]["threads"] for run in runs.values()} == {1}
    before = {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*.pt")}
    assert cli(capsys, "sweep", "--config", file)[0] == 0
    assert before == {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*.pt")}


def test_nothing_is_shared_between_runs_that_differ_early(capsys):
    cases = {
        "usual": {},
        "rate": {"init_lr": 0.05},
        "momentum": {"optimizer": {"momentum": 0.5}},
        "crop": {"crop_padding": 1},
        "seed": {"train_seed": 3},
        "sharp": {"optimizer": "sam"},
    }
    assert (
        "saves 0%" in cli(capsys, "sweep", "--config", sweep_file({"case": cases}), "--dry-run")[1]
    )


def test_a_failed_run_stops_no_other(capsys):
    file = sweep_file({"lrate": [1e20, 0.1, 0.2]}, tiny(max_classes=4, epochs=300))
    code, out, _ = cli(capsys, "sweep", "--config", file, "--only", "lrate=1e20,0.1")
    assert code == 1 and "FAILED lrate=1e+20: The loss is not finite" in out
    assert "1 failed, 1 finished, 1 missing" in cli(capsys, "status", "runs")[1]
    cli(capsys, "report", "runs/grid")
    assert all(
        words in Path("runs/grid/report.md").read_text()
        for words in ("1 failed", "1 missing", "n=1")
    )


def test_an_interrupted_sweep_resumes(capsys):
    base = tiny(optimizer="flad", epoch_scale=0.05)
    process = start_process("sweep", "--config", sweep_file({"seed": [1]}, base))
    while not list(Path().rglob("task-0.pt")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 143 and "interrupted" in cli(capsys, "status", "runs")[1]
    assert cli(capsys, "sweep", "--config", "grid.json")[0] == 0
    assert_same_run(find_runs(Path("runs"))[0].path, train(base | {"seed": 1}, "alone"))


def test_costs_follow_the_arithmetic_and_nothing_is_written(capsys):
    file = sweep_file({"optimizer": ["sgd", "cflat", "flad"]})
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


def test_set_need_only_fit_the_chosen_slice():
    sweep = load_sweep(sweep_file({"optimizer": ["sgd", "flad"]}), [("optimizer.gamma", 0.1)])
    assert [cell.config.optimizer.rule.gamma for cell in sweep.only(["optimizer=flad"])] == [0.1]
    with pytest.raises(InputError, match=r"optimizer=sgd: optimizer\.gamma"):
        sweep.only([])


def test_selection_reads_validation_accuracy_alone(capsys):
    file = sweep_file({"init_lr": [0.1, 0.01]}, select={"over": ["init_lr"]})
    assert "needs val_fraction" in cli(capsys, "sweep", "--config", file)[2]
    arguments = ["sweep", "--config", file, "--set", "val_fraction=0.25"]
    cli(capsys, *arguments)
    for run, (validation, test) in zip(find_runs(Path("runs")), [(10, 99), (20, 1)], strict=True):
        (run.path / "results.json").write_text(
            json.dumps(run.results | {"val_aaa": validation, "aaa": test})
        )
    assert "Chosen on validation: init_lr=0.01" in cli(capsys, *arguments)[1]


def test_submitit_runs_the_jobs(capsys):
    file = sweep_file({"lrate": [1e20, 0.1]}, tiny(max_classes=4, epochs=300))
    code, out, _ = cli(capsys, "sweep", "--config", file, "--executor", "submitit-local")
    assert code == 1 and "1 of 2 runs finished" in out
    assert_same_run(
        find_runs(Path("runs"))[1].path, train(tiny(max_classes=4, epochs=300), "alone")
    )
