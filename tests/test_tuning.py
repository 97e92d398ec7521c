"""Choosing settings on held-out images, and rerunning the winners."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from fakes import fake_sweep, report, section, sweep_file
from helpers import ROOT, cli, tiny

import flad
from flad import InputError
from flad.runner.report.selection import selections
from flad.runner.store.folder import RunFolder
from flad.runner.store.runs import find_runs
from flad.runner.sweep.definition import load_sweep
from flad.runner.sweep.launch import Outcome

RATES = {"lrate": [0.1, 0.2]}


def tuning(axes, over="lrate", **sections):
    return sweep_file(axes, base=tiny(val_fraction=0.25), select={"over": [over]}, **sections)


def favouring(*winners, level=50):
    """Validation prefers runs with all of some winner's labels, and the test images the others."""

    def outcome(labels):
        wins = any(labels == labels | winner for winner in winners)
        return {"val": level + 7 * wins, "accuracy": 77.77 - 11 * wins}

    return outcome


def chosen(folder="runs"):
    return {c.case: c.setting for c in selections(Path(folder), find_runs(Path(folder)))}


def test_a_tuning_report_shows_validation_scores_alone():
    text, rows = report(fake_sweep(tuning(RATES), favouring({"lrate": 0.2})))
    assert section(text, "")[1:] == [
        "| Replay, SGD | lrate=0.1 | 51.00 (n=1) | 50.00 (n=1) |",
        "| Replay, SGD | lrate=0.2 | **58.00 (n=1)** | **57.00 (n=1)** |",
    ]
    assert "lrate=0.2" in section(text, "Chosen")[1] and ".77" not in text
    assert [(r["val_acc"], r["acc"]) for r in rows] == [("50.0", ""), ("57.0", "")]
    written = [file for file in Path("runs").rglob("report*") if file.is_file()]
    assert len(written) > 4 and not any(b".77" in file.read_bytes() for file in written)


def test_a_tie_and_a_winner_on_the_edge_are_said():
    def doubts(*winners):
        folder = fake_sweep(tuning({"lrate": [0.1, 0.2, 0.3]}), favouring(*winners))
        (choice,) = selections(folder, find_runs(folder))
        shutil.rmtree(folder)
        return choice.doubts

    assert doubts({"lrate": 0.2}) == ()
    assert doubts({"lrate": 0.3}) == ("no larger lrate was tried",)
    assert doubts() == ("tied with lrate=0.2 and lrate=0.3", "no smaller lrate was tried")


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("smoke", [{"max_classes": 4}, {"epoch_scale": 0.001}, {"memory_size": 6}])
def test_a_smoke_test_takes_no_part_in_the_choice(smoke, released):
    file = tuning(RATES)
    fake_sweep(file, favouring({"lrate": 0.1}, level=90), **smoke)
    path = fake_sweep(file, favouring({"lrate": 0.2})) / "sweep.json"
    if released:
        path.write_text(path.read_text().replace('"context"', '"unknown"'))
    ((key, value),) = smoke.items()
    found = chosen()
    assert found.pop(f"{key}={value}") == "lrate=0.1" and list(found.values()) == ["lrate=0.2"]


def test_a_later_value_joins_the_choice_unless_other_keys_changed_with_it():
    file = tuning(RATES)
    fake_sweep(file, favouring({"lrate": 0.2}))
    fake_sweep(file, favouring(level=60), lrate=0.3, device="auto")
    assert chosen() == {"": "lrate=0.3"}
    fake_sweep(file, favouring(level=90), lrate=0.4, steps=1)
    assert chosen() == {"steps=1": "lrate=0.4", "steps=null": "lrate=0.3"}


def test_named_settings_may_differ_in_the_key_that_a_smoke_test_set():
    lengths = {"short": {"epochs": 20, "lrate": 0.2}, "long": {"epochs": 50}}
    file = tuning({"length": lengths}, "length")
    fake_sweep(file, favouring({"length": "short"}, level=90), epochs=1)
    fake_sweep(file, favouring({"length": "long"}))
    assert chosen() == {"": "length=long", "epochs=1": "length=short (epochs=1)"}


def test_a_group_that_was_edited_no_longer_competes():
    for epochs, winner, level in (((20, 50), "short", 90), ((25, 60), "long", 50)):
        lengths = {"short": {"epochs": epochs[0]}, "long": {"epochs": epochs[1]}}
        fake_sweep(
            tuning({"length": lengths}, "length"), favouring({"length": winner}, level=level)
        )
    assert chosen()[""] == "length=long"


def test_settings_are_scored_on_the_same_seeds():
    file = tuning({"lrate": [0.1, 0.2, 0.3], "seed": [0, 1]})
    fake_sweep(file, favouring({"lrate": 0.2}))
    fake_sweep(file, favouring(level=99), lrate=0.1, seed=5)
    assert chosen() == {"": "lrate=0.2"}


def test_a_dead_winner_is_marked():
    folder = fake_sweep(tuning(RATES), lambda v: {"accuracy": 50, "val": v["lrate"], "dead": True})
    (choice,) = selections(folder, find_runs(folder))
    assert "[1 of 1 dead]; 1 dead run(s) among the other settings" in str(choice)
    assert section(report(folder)[0], "Chosen")[1].count("[1 of 1 dead] | 2 | 0 | 2 |")


def test_each_winner_is_rerun_on_all_images_with_new_seeds(capsys, monkeypatch):
    axes = {"model_name": ["replay", "icarl"], **RATES, "seed": [3, 4]}
    rules = [{"when": {"lrate": 0.2}, "set": {"weight_decay": 0.01, "batch_size": 9}}]
    file = tuning(axes, overrides=rules, plot={"x": "lrate"})
    winners = {"model_name": "replay", "lrate": 0.1}, {"model_name": "icarl", "lrate": 0.2}
    fake_sweep(file, favouring(*winners), batch_size=7)
    assert "with the same keys" in cli(capsys, "rerun", "--config", file)[2]
    launch = Mock(return_value=Outcome(Path("runs/grid"), [], {}))
    monkeypatch.setattr("flad.runner.rerun.sweep", launch)
    code, out, _ = cli(capsys, "rerun", "--config", file, "--set", "batch_size=7", "--jobs", 2)
    assert code == 0 and "model_name=icarl lrate=0.2" in out and launch.call_args[1]["jobs"] == 2
    final = launch.call_args[0][0]
    keys = ("model_name", "lrate", "weight_decay", "batch_size", "val_fraction", "seed")
    assert [tuple(map(cell.config.values().get, keys)) for cell in load_sweep(final).cells] == [
        (*winner, 7, 0, seed)
        for winner in (("replay", 0.1, 2e-4), ("icarl", 0.2, 0.01))
        for seed in (5, 6, 7)
    ]
    fake_sweep(final, lambda labels: 40 + 3 * (labels["model_name"] == "icarl"))
    text, _ = report("runs")
    assert text.index("grid: Validation accuracy") < text.index("## Accuracy on")
    assert (
        "| iCaRL | Replay | 3 | +3.00 [+3.00, +3.00] |" in text and "lrate 0.2 against 0.1" in text
    )


def test_a_rerun_keeps_a_fixed_class_order_and_refuses_used_seeds():
    file = tuning({**RATES, "train_seed": [1, 2]})
    fake_sweep(file, favouring({"lrate": 0.2}))
    cells = load_sweep(flad.rerun(file, seeds=[8, 9], dry_run=True)).cells
    assert [(c.config.seed, c.config.train_seed) for c in cells] == [(1993, 8), (1993, 9)]
    with pytest.raises(InputError, match="made with seed 2"):
        flad.rerun(file, seeds=[2, 3], dry_run=True)


def test_a_rerun_waits_for_unfinished_settings_but_not_for_failed_ones():
    file = tuning(RATES)
    folder = fake_sweep(file, lambda v: {"accuracy": 50, "val": 50} if v["lrate"] == 0.1 else None)
    with pytest.raises(InputError, match="1 of the 2 runs of grid are not finished"):
        flad.rerun(file, dry_run=True)
    failure = RunFolder(folder / load_sweep(file).cells[1].folder).failure_path
    failure.parent.mkdir(parents=True), failure.write_text("The loss is not finite.")
    assert json.loads(flad.rerun(file, dry_run=True).read_text())["chosen"][0]["use"] == {
        "lrate": 0.1
    }
    with pytest.raises(InputError, match="chooses nothing"):
        flad.rerun(sweep_file(RATES), dry_run=True)


def test_the_tutorials_commands_lead_to_the_table_that_it_inputs(capsys, monkeypatch):
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    preset = json.loads((ROOT / "exps/tutorial.json").read_text())
    assert json.loads(re.search(r"```json(.*?)```", page, re.DOTALL)[1]).items() < preset.items()

    shutil.copytree(ROOT / "exps", "exps")

    def launch(config, *_, **__):
        return Outcome(
            fake_sweep(config, lambda _: {"accuracy": 50, "val": 50, "tasks": 5}), [], {}
        )

    monkeypatch.setattr("flad.runner.sweep.launch.sweep", Mock(side_effect=launch))
    monkeypatch.setattr("flad.runner.rerun.sweep", Mock(side_effect=launch))
    for words in map(str.split, re.findall(r"^python main.py (.*)", page, re.MULTILINE)):
        code, _, error = cli(capsys, *words, *["--formats", "none"] * (words[0] == "report"))
        assert code == 0, error
    table = Path("runs/tutorial-final", re.search(r"\\input{(.*)}", page)[1]).read_text()
    assert r"\textbf{ER} &" in table and "Seeds: 3." in table and table.count("(quoted)") == 2


def test_rules_with_unlike_keys_are_each_tuned_and_then_reported_together():
    axes = {"optimizer.name": ["sgd", "sam", "flad"], "optimizer.rho": [0.1, 0.3]}
    axes["optimizer.gamma"] = [0.01, 0.02]
    file = sweep_file(axes, base=tiny(val_fraction=0.25), select={"over": list(axes)[1:]})
    sam = {"optimizer.name": "sam", "optimizer.rho": 0.3}
    own = {"optimizer.name": "flad", "optimizer.rho": 0.1, "optimizer.gamma": 0.02}
    assert len(find_runs(fake_sweep(file, favouring(sam, own)))) == 1 + 2 + 4
    final = flad.rerun(file, dry_run=True)
    winners = [cell.config.values()["optimizer"] for cell in load_sweep(final).cells[::3]]
    assert [(w["name"], w.get("rho"), w.get("gamma")) for w in winners] == [
        ("sgd", None, None),
        ("sam", 0.3, None),
        ("flad", 0.1, 0.02),
    ]
    folder = fake_sweep(final, lambda labels: 40 + len(labels["optimizer.name"]))
    rows = report(folder)[1]
    assert [(r["row"], r["baseline"], r["n"]) for r in rows] == [
        ("SGD", "", "3"),
        ("SAM", "SGD", "3"),
        ("FLAD", "SGD", "3"),
    ]
