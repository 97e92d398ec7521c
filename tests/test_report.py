"""What a report compares, and the numbers in its tables."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from fakes import fake, fake_sweep, read_csv, report, section, sweep_file
from helpers import DATA, cli, edit_source, tiny
from scipy import stats

from flad import InputError
from flad.analysis.metrics import Spread
from flad.models import LEARNERS
from flad.optimizers import RULES
from flad.runner.config.labels import distinguish, proper
from flad.runner.config.resolution import load_config
from flad.runner.report import statistics

RELEASED_COLUMNS = """benchmark learner optimizer variant n gaps stale aaa aaa_std acc acc_std
    nme_acc nme_acc_std forgetting forgetting_std aaa_gain aaa_gain_low aaa_gain_high published_aaa
    acc_gain acc_gain_low acc_gain_high published_acc seconds backward_passes hessian_products
    folder"""


def gaps(rows):
    """Each row's difference in Acc, by its block, its name and its baseline."""
    return {
        (row["block"], row["row"], row["baseline"]): float(row["acc_difference"])
        for row in rows
        if row["acc_difference"]
    }


def test_means_marks_and_paired_intervals():
    sgd, cflat, flad = [50, 60, 70], [53, 58, 75], [53, 63.2, 73.1]
    for name, values in (("sgd", sgd), ("cflat", cflat), ("flad", flad)):
        fake(tiny(optimizer=name, track_flatness={}), *values)
    text, rows = report()
    assert "| 60.00 ± 10.00 (n=3) |" in text and "| *62.00 ± 11.53 (n=3)* |" in text
    assert "| Replay | FLAD | **73.10 ± 10.05 (n=3)** | **63.10 ± 10.05 (n=3)** |\n" in text
    low, high = stats.ttest_rel(flad, sgd).confidence_interval()
    assert f"+3.10 [{low:+.2f}, {high:+.2f}] |" in text
    assert float(rows[2]["acc_gain_low"]) == pytest.approx(low, abs=1e-4)
    assert "+2.00 [-6.96, +10.96], not resolved (about 15 seeds)" in text
    assert "7.5" in section(text, "Flatness")[1]
    assert "Published" not in text and "Average return" not in text
    assert "lso differ" not in text
    assert list(rows[0])[:27] == RELEASED_COLUMNS.split()


@pytest.mark.parametrize("gap", [Spread(2, 3.6, 3), Spread(-0.5, 1, 5), Spread(4, 1, 2)])
def test_the_seeds_needed_are_the_fewest_that_pass_a_t_test(gap):
    def p_value(count):
        values = gap.mean + gap.deviation * stats.zscore(np.arange(count), ddof=1)
        return stats.ttest_1samp(values, 0).pvalue

    needed = statistics.seeds_needed(gap)
    assert p_value(needed) < 0.05 <= p_value(needed - 1)
    assert "over 1000 seeds" in statistics.describe_gap(gap._replace(mean=0))


def test_gains_are_pooled_with_the_seed_as_the_unit():
    gains = {"replay": [1, 4, 2, 30], "icarl": [2, 6, 2], "wa": [0, 5, 5]}

    def outcome(labels):
        own, seed = gains[labels["model_name"]], labels["seed"]
        return 40 + own[seed] * (labels["optimizer"] == "sam") if seed < len(own) else None

    axes = {"model_name": list(gains), "optimizer": ["sgd", "sam"], "seed": [0, 1, 2, 3]}
    text, _ = report(fake_sweep(sweep_file(axes), outcome))
    low, high = stats.ttest_1samp([1, 5, 3], 0).confidence_interval()
    assert section(text, "pooled")[1].startswith(
        f"| SAM | SGD | 3 | 3 | +3.00 [{low:+.2f}, {high:+.2f}], not resolved"
    )


def test_a_pooled_gain_carries_the_marks_of_each_run_in_it():
    axes = {"model_name": ["replay", "icarl"], "optimizer": ["sgd", "sam"], "seed": [0, 1]}
    folder = fake_sweep(sweep_file(axes), lambda labels: 40 + labels["seed"])
    path = next(folder.glob("icarl-*sam-*/*/results.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"test_images_in_training": 3}))
    assert section(report(folder)[0], "pooled")[1].startswith("| SAM [STALE] |")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {"model_name": "icarl"}, ("SGD", "iCaRL", "Replay")),
        ({}, {"convnet_type": "resnet20"}, ("Replay, SGD", "ResNet-20", "ResNet-8")),
        ({}, {"lrate": 0.2}, ("Replay, SGD", "lrate=0.2", "lrate=0.1")),
        (
            {"optimizer": "flad"},
            {"optimizer": {"name": "flad", "rho": 0.5}},
            ("Replay", "FLAD, ρ=0.5", "FLAD, ρ=0.2"),
        ),
    ],
)
def test_whatever_varies_is_compared_and_a_default_is_named(first, second, expected):
    fake(tiny(**first), 40, 50), fake(tiny(**second), 43, 55)
    text, rows = report()
    assert {key: abs(gap) for key, gap in gaps(rows).items()} == {expected: 4}
    assert "**49.00" in text and "*45.00" not in text


def test_any_axis_can_be_the_rows_and_any_row_the_baseline(capsys):
    axes = {
        "model_name": ["replay", "icarl"],
        "optimizer": ["sgd", "cflat"],
        "net": {"small": {}, "large": {"convnet_type": "resnet20"}},
    }
    points = {"icarl": 1, "cflat": 2, "large": 4}
    file = sweep_file(axes, report={"rows": "net", "baseline": "large"})
    folder = fake_sweep(file, lambda labels: 50 + sum(points.get(v, 0) for v in labels.values()))

    def found(**keys):
        rows = [row for row in report(folder, **keys)[1] if row["acc_difference"]]
        assert len(rows) == 4
        return {(row["row"], row["baseline"], float(row["acc_difference"])) for row in rows}

    assert found() == {("small", "large", -4)}
    assert found(rows="backbone") == found(rows="convnet_type") == {("large", "small", 4)}
    assert found(rows="learner", baseline="icarl") == {("Replay", "iCaRL", -1)}
    assert found(rows="optimizer", baseline="C-Flat") == {("SGD", "C-Flat", -2)}
    assert found(baseline="cflat") == {("SGD", "C-Flat", -2)}
    code, _, error = cli(capsys, "report", folder, "--rows", "optimiser")
    assert code and "neither an axis nor a key" in error and "optimizer" in error
    code, _, error = cli(capsys, "report", folder, "--rows", "learner", "--baseline", "wa")
    assert code and "The rows are: Replay; iCaRL." in error


def test_a_baseline_that_fits_several_rows_is_refused():
    for rho in (0.1, 0.5):
        fake(tiny(optimizer={"name": "sam", "rho": rho}), 50 + 10 * rho)
    with pytest.raises(InputError, match="fits several rows"):
        report(baseline="sam")
    assert list(gaps(report(baseline=0.5)[1]).values()) == [-4]


def test_runs_that_differ_in_any_key_are_kept_apart():
    changes = [
        {},
        {"lrate": 0.2},
        {"crop_padding": 1},
        {"optimizer": "sam"},
        {"optimizer": {"name": "sam", "rho": 0.1}},
        {"precision": "bf16"},
        {"prefix": "again"},
        {"convnet_type": "cosine_resnet8"},
    ]
    for number, change in enumerate(changes):
        fake(tiny(**change), 40 + number, 40 + number)
    text, rows = report()
    assert sorted((float(r["acc"]), r["n"]) for r in rows) == [(40 + n, "2") for n in range(8)]
    assert len({(row["benchmark"], row["optimizer"], row["variant"]) for row in rows}) == 8
    assert all(f"{40 + n}.00 ± " in "".join(section(text, "Accuracy")) for n in range(8))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"epoch_scale": 0.5}, "epoch_scale"),
        ({"memory_size": 12}, "memory_size"),
        ({"optimizer": {"name": "sgd", "lr": 0.5}}, "lr"),
        ({"model_name": "wa", "steps": 3}, "steps"),
        ({"train_per_class": 5}, None),
        ({"convnet_type": "resnet20"}, None),
    ],
)
def test_no_gain_over_an_unlike_baseline_goes_unexplained(change, named):
    fake(tiny(**change), 40, 41), fake(tiny(optimizer="flad"), 60, 62)
    text, rows = report()
    assert all(named in row["gain_also_differs_in"] for row in rows if row["acc_gain"])
    if named:
        assert named in section(text, "differences")[1].split("|")[-2]
    else:
        assert "differences\n" not in text and "**" not in text and not gaps(rows)


def test_a_smoke_test_is_no_baseline_for_the_full_runs():
    file = sweep_file({"optimizer": ["sgd", "flad"]})
    fake_sweep(file, lambda labels: 40 if labels["optimizer"] == "sgd" else None, steps=1)
    text, rows = report(fake_sweep(file, lambda v: 60 if v["optimizer"] == "flad" else None))
    assert not gaps(rows) and not any(row["acc_gain"] for row in rows)
    assert "| Replay, steps=1 | SGD | 50.00 (n=1) |" in text


def test_dead_runs_stay_in_and_are_marked_wherever_they_count():
    def outcome(labels):
        dead = list(labels.values()) == ["replay", "cflat", 0]
        return {"accuracy": 20 if dead else 60, "dead": dead}

    axes = {"model_name": ["replay", "wa"], "optimizer": ["cflat", "flad"], "seed": [0, 1]}
    sections = {"report": {"contrast": {"row": "flad", "minus": "cflat"}}}
    file = sweep_file(axes, base=tiny(track_flatness={}), **sections)
    text, rows = report(fake_sweep(file, outcome))
    assert "40.00 ± 28.28 (n=2) [1 of 2 dead]" in text and "+20.00 (2 cells) [1 dead]" in text
    for title in (": differences", "pooled", "in detail", "cost", "Flatness"):
        assert re.search(r"\[1 (of 2 )?dead\]", section(text, title)[1]), title
    assert "dead training" in section(text, "dead runs")[1]
    assert [(r["dead"], r["baseline_dead"]) for r in rows[:2]] == [("1", ""), ("0", "1")]
    dead = {
        (r["row"], r["seed"]) for r in read_csv("runs/grid/report-runs.csv") if r["dead"] == "True"
    }
    assert dead == {("C-Flat", "0")}


def test_a_period_is_called_our_variant_whatever_is_compared():
    methods = {
        "fast": {"optimizer": {"name": "gam", "period": 8}},
        "look": {"optimizer": "looksam"},
    }
    folder = fake_sweep(sweep_file({"model_name": ["replay", "wa"], "m": methods}), lambda _: 50)
    for rows in ("m", "learner"):
        text, table = report(folder, rows=rows)
        assert text.count("fast") == text.count("fast (our variant)") > 0
        assert "look (our" not in text
        assert {row["optimizer"] for row in table} == {
            "gam (period=8, our variant)",
            "looksam (alpha=0.1)",
        }
    alone = tiny(optimizer={"name": "flad", "period": 4})
    fake(alone, 50, output="alone")
    assert "| FLAD, period=4 (our variant) |" in report("alone")[0]
    assert distinguish([load_config(alone).values()]) == ["Replay, FLAD, period=4 (our variant)"]


def test_every_learner_and_rule_has_a_proper_name():
    assert all(proper("model_name", name) != name for name in LEARNERS)
    assert all(proper("optimizer", name) != name for name in RULES)


def test_flad_minus_cflat_is_a_column_of_table_1():
    keys = {"model_name": "replay", "seed": 0, "optimizer": ["cflat", "flad"]}
    folder = fake_sweep("exps/flad/table1_digits.json", lambda v: 60 - len(v["optimizer"]), **keys)
    text, _ = report(folder)
    assert "+1.00 (2 cells)" in text and "Average return is the mean of FLAD minus C-Flat" in text


def test_times_of_different_hardware_are_never_averaged():
    fake(tiny(), 50), fake(tiny(), 50, first_seed=1, machine="Loom", work=10)
    fake(tiny(optimizer="flad"), 60, 60)
    text, rows = report()
    _, sgd, flad = section(text, "cost")
    assert "| 9.0 (1.00×) | 6.0 (1.00×) | 50 (1.00×) | 90.0 (1.00×) | 60.0 (1.00×) |" in sgd
    assert "| 900 | 600 | 2,100 (1.27×) | 63.0 (7.00×) | 42.0 (7.00×) | 350 (7.00×) |  |" in flad
    assert "(1: Abacus, 1 thread; 2: Loom, 1 thread)" in text and " and Loom" in rows[0]["hardware"]
    _, sgd, flad = section(report(columns=["seconds"])[0], "Accuracy")
    assert "[on Abacus, 1 thread and Loom, 1 thread]" in sgd and "[on Abacus, 1 thread]" in flad


@pytest.mark.parametrize("source", ["runs", "runs.jsonl"])
def test_the_time_of_a_run_that_moved_is_not_credited_to_its_last_machine(capsys, source):
    fake(tiny(), 50), fake(tiny(), 50, first_seed=1, work=10)
    (file,) = Path("runs").glob("*/seed-1/run.json")
    record = json.loads(file.read_text())
    (last,) = record["environments"]
    loom, abacus = {"name": "Loom", "device": "cuda"}, {"name": "Abacus"}
    visited = [last | {"hardware": last["hardware"] | each} for each in (loom, abacus)]
    file.write_text(json.dumps(record | {"environments": visited}))
    cli(capsys, "report", "runs", "--save", "runs.jsonl", "--formats", "none")
    text, _ = report(source)
    assert "(1: Abacus, 1 thread; 2: Abacus, 1 thread + Loom)" in text
    assert "| 9.0 | 6.0 | 50 | 90.0 |" in (row := section(text, "cost")[1]) and "60.0" not in row


def test_the_long_table_has_every_run_task_and_metric():
    file = sweep_file({"lrate": [0.1, 0.2], "seed": [0, 1]})
    report(fake_sweep(file, lambda v: 50 + v["seed"] if v["lrate"] == 0.1 else None))
    rows = read_csv("runs/grid/report-runs.csv")
    top1 = [(r["seed"], r["classes"], float(r["value"])) for r in rows if r["metric"] == "top1"]
    assert top1 == [(str(s), str(2 + 2 * t), 70 + s - 10 * t) for s in (0, 1) for t in range(3)]
    wanted = {"aaa", "forgetting", "nme_top1", "accuracy_matrix[2]", "backward_passes"}
    assert wanted <= {row["metric"] for row in rows}
    assert [row["row"] for row in rows if row["state"] == "missing"] == ["lrate=0.2"] * 2


def test_records_and_folders_mix_and_a_sweep_file_picks_its_own_runs(capsys):
    fake(tiny(), 40, 42, output="here"), fake(tiny(lrate=0.3), 99, output="here")
    fake(tiny(optimizer="sam"), 50, 51, 52, output="there")
    assert cli(capsys, "report", "there", "--save", "far.jsonl", "--formats", "none")[0] == 0
    shutil.rmtree("there")
    _, rows = report("here", "far.jsonl", output="both")
    assert sorted(float(row["acc"]) for row in rows) == [41, 51, 99]
    assert Path("both/report.html").exists() and not Path("here/report.html").exists()
    methods = {"Mine": {"optimizer": "sam"}, "Plain": {}, "Later": {"optimizer": "gam"}}
    text, rows = report(sweep_file({"method": methods, "seed": [0, 1]}), "far.jsonl", "here")
    assert [(r["row"], r["acc"], r["gaps"]) for r in rows] == [
        ("Plain", "41.0", ""),
        ("Mine", "50.5", ""),
        ("Later", "", "2 missing"),
    ]
    assert gaps(rows) == {("Replay", "Mine", "Plain"): 9.5}
    assert Path("runs/grid-report/report.md").read_text(encoding="utf-8") == text
    with pytest.raises(InputError, match="None of the 3 runs"):
        report(sweep_file({"lrate": [0.7]}), "far.jsonl")


def test_a_sweep_that_release_0_1_stored_is_reported():
    shutil.copytree(DATA / "sweep-v1", ".", dirs_exist_ok=True)
    text, rows = report("runs/grid")
    stored = [json.loads(p.read_text())["acc"] for p in Path("runs/grid").glob("*/*/results.json")]
    assert sorted(float(row["acc"]) for row in rows if row["acc"]) == sorted(stored)
    assert "| halved | SGD |" in text and "Processor time" not in text


def test_stale_runs_are_marked_and_superseded_ones_left_out(monkeypatch):
    fake(tiny(), 40)
    (folder,) = Path("runs").glob("*/seed-0")
    shutil.copytree(folder, folder.with_name("seed-9.superseded-1"))
    assert "STALE" not in report()[0]
    edit_source(
        monkeypatch, "runner/training/phase_trainer.py", "count += images", "count += 2 * images"
    )
    text, (row,) = report()
    assert "(n=1) [STALE]" in text and "phase_trainer.py)" in text and row["stale"] == "True"
