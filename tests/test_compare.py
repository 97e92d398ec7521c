"""`compare`, on records whose figures the test sets."""

import json
import re
from pathlib import Path
from statistics import fmean

import pytest
from fakes import report, template
from helpers import ROOT, cli, interrupted, tiny, train, write_config

import flad
from flad.runner.config.resolution import load_config
from flad.runner.published import figures
from flad.runner.published.matching import Setting, counterparts
from flad.runner.store.folder import folder_name
from flad.runner.store.records import read_records
from flad.runner.store.runs import find_runs, save_runs
from flad.runner.sweep.definition import load_sweep

REPLAY = {"model_name": "replay", "dataset": "cifar100"}
CELL = REPLAY | {"recipe": "cflat", "memory_size": 1000}
SURVEY = [90.8, 78.65, 71.4, 62.98, 57.86, 52.53, 50.83, 45.15, 41.89, 41.01]
CLASSES = {"cifar10": 10, "tinyimagenet": 200}
WITHIN, OUTSIDE = "within the published spread", "outside the published spread"


def planned_classes(config):
    return [t.total for t in config.split.tasks(CLASSES.get(config.settings.dataset, 100))]


def record(keys, curve, nearest=None, images=None, classes=None):
    """Add a run with these accuracies to runs.jsonl. With too few of them, it is unfinished."""
    config, (stored, results) = load_config(keys), template()
    classes = classes or planned_classes(config)
    first = results["phases"][0] | {"images": images or 50_000 * classes[0] // classes[-1] * 2}
    results = results | {"top1": curve, "nme_top1": nearest, "classes_seen": classes}
    results |= {"aaa": fmean(curve), "acc": curve[-1], "phases": [first]}
    results |= {"new_top1": [99] * len(curve), "one_answer": None}
    line = {
        "format": "flad-record",
        "format_version": 2,
        "folder": folder_name(config).as_posix(),
        "labels": {},
        "identity": config.identity(),
        "config": config.values(),
        **{key: stored[key] for key in ("data", "code", "sources", "stale")},
    }
    whole = len(curve) == len(classes)
    line |= {"results": results} if whole else {"results": None, "unfinished": results}
    with open("runs.jsonl", "a") as file:
        print(json.dumps(line), file=file)


def ending(aaa, acc, tasks=10):
    return [(aaa * tasks - acc) / (tasks - 1)] * (tasks - 1) + [acc]


@pytest.fixture
def compare(request, monkeypatch):
    if "plots" not in request.keywords:
        monkeypatch.setattr("flad.runner.compare.curve_drawings", lambda _: [])
    return lambda source="runs.jsonl", **keys: flad.compare(source, output="out", **keys)


def verdicts(found):
    return {(c.published.source, c.classifier): c.verdict for c in found.comparisons}


def table(found, title):
    return next(each for each in found.tables if title in each.title)


def test_the_bundled_table_is_whole_and_every_row_can_be_compared():
    rows = figures.bundled()
    assert len(rows) == 255 + 120 and sum(bool(row.curve) for row in rows) == 122
    for row in rows:
        if len(row.curve) == row.tasks:
            assert row.aaa == pytest.approx(fmean(row.curve), abs=0.2), row
            assert row.acc == row.curve[-1]
        values = load_config(REPLAY).values() | {"model_name": row.method, "dataset": row.dataset}
        assert counterparts(Setting(values, {}, [1993], [10, 20], 5000), [row])


@pytest.mark.parametrize("preset", ["table1", "table1_literal"])
def test_each_run_of_table_1_has_its_own_cell(preset):
    rows, found = [row for row in figures.bundled() if row.source == figures.TABLE_1], set()
    for config in (c.config for c in load_sweep(f"exps/flad/{preset}.json", [("seed", 1)]).cells):
        classes = planned_classes(config)
        setting = Setting(config.values(), config.identity(), [1], classes, 50_000)
        (match,) = counterparts(setting, rows)
        assert not match.departures and match.row.optimizer == config.optimizer.options.name
        found.add(match.row)
    assert len(found) == 120


@pytest.mark.plots
def test_the_head_meets_the_head_and_the_nearest_mean_the_nearest_mean(compare, capsys):
    record(REPLAY, SURVEY, nearest=SURVEY)
    found = compare()
    assert verdicts(found) == {
        ("PyCIL authors' survey, Tables 2 and 20", "head"): WITHIN,
        ("Log in tsiggi/PyCIL", "head"): WITHIN,
        ("Log in tsiggi/PyCIL", "nearest-mean"): OUTSIDE,
    }
    assert found.tables[1].rows[5] == ("5", "60", "52.53", "52.53 (+0.00)", "54.12 (-1.59)")
    assert [path.name for path in found.files] == ["compare.md", "compare-1.png"]
    code, out, _ = cli(capsys, "compare", "runs.jsonl")
    assert code == 0 and "Acc is -5.86 off" in out and "arxiv.org/abs/2302.03648" in out


def test_one_task_that_is_off_decides_the_verdict(compare):
    record(REPLAY, [*SURVEY[:3], SURVEY[3] - 3, *SURVEY[4:]])
    first = compare().comparisons[0]
    assert (first.verdict, first.reasons) == (OUTSIDE, ["task 3 is -3.00 off, beyond ±2"])


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"epoch_scale": 0.5}, "epoch_scale is 0.5 here and 1.0 there"),
        ({"train_per_class": 100}, "train_per_class is 100 here and null there"),
        ({"seed": 7}, "the seed is 7 here and 1993 there"),
        ({"shuffle": False}, "shuffle is false here and true there"),
        ({"class_order": list(range(100))}, "class_order is [0, 1, "),
        ({"memory_size": 500}, "the memory is 500 here and 2000 there"),
        ({"fixed_memory": True}, "the memory is 20/class here and 2000 there"),
        ({"convnet_type": "resnet18"}, "the backbone is resnet18 here and resnet32 there"),
        ({"optimizer": "asam"}, "the optimizer is asam here and sgd there"),
        ({"optimizer": {"nesterov": True}}, "optimizer.nesterov is true here and false there"),
        ({"augmentations": ["cutout"]}, 'augmentations is ["cutout"] here and [] there'),
        ({"init_cls": 19, "increment": 9}, "the split is 19 + 9 × 9 classes here and "),
        ({"precision": "bf16"}, "precision is bf16 here"),
    ],
)
def test_a_run_that_departs_is_not_comparable_however_near_its_figures(keys, reason, compare):
    record(REPLAY | keys, SURVEY)
    found = compare()
    assert set(verdicts(found).values()) == {"not comparable"}
    survey = next(c for c in found.comparisons if "survey" in c.published.source)
    assert len(survey.reasons) == 1 and survey.reasons[0].startswith(reason)


def test_a_partial_copy_of_the_data_set_is_not_comparable(compare):
    record(REPLAY, SURVEY, images=500)
    record(CELL, SURVEY[:4], classes=[10, 20, 30, 40])
    found = compare().comparisons
    assert {c.verdict for c in found} == {"not comparable"}
    assert {c.reasons[0] for c in found} >= {
        "the first task has 500 training images here and 5000 there",
        "the split is 4 × 10 classes here and 10 × 10 classes there",
    }


def test_keys_that_change_no_number_do_not_count(compare):
    idle = {"prefix": "mine", "compile": True, "precision": "fp32", "eval_every": 5}
    spelled_out = {"recipe": "cflat", "epochs": 70, "milestones": [30, 50], "train_seed": 1}
    record(
        REPLAY | idle | spelled_out | {"memory_size": 2000, "memory_per_class": 3, "init_cls": 10},
        SURVEY,
    )
    assert set(verdicts(compare()).values()) == {WITHIN}


@pytest.mark.parametrize(
    ("keys", "reasons"),
    [
        ({}, []),
        ({"convnet_type": "timm:vit_base_patch16_224.augreg_in21k_ft_in1k"}, ["the weights' tag"]),
        ({"timm_normalize": True}, ["timm_normalize is true"]),
        ({"pretrained": False}, ["pretrained is false"]),
    ],
)
def test_pretrained_weights_must_be_the_same(keys, reasons, compare):
    row = next(r for r in figures.bundled() if r.method == "simplecil" and r.increment == 5)
    pilots = {"model_name": "simplecil", "dataset": "cifar224", "increment": 5, "batch_size": 256}
    record(pilots | {"backbone_type": "pretrained_vit_b16_224_in21k"} | keys, list(row.curve))
    (found,) = (c for c in compare().comparisons if c.published == row)
    assert found.verdict == ("not comparable" if reasons else WITHIN)
    assert all(any(text.startswith(reason) for text in found.reasons) for reason in reasons)


def test_sources_that_disagree_are_both_shown(compare):
    survey = next(row for row in figures.bundled() if row.method == "gem")
    record(REPLAY | {"model_name": "gem"}, list(survey.curve))
    found = compare()
    assert sorted(verdicts(found).values()) == [OUTSIDE, WITHIN]
    assert all("sources disagree" in row[-1] for row in found.tables[0].rows)


def test_table_1_counts_its_cells_and_weighs_the_gains(compare):
    # The paper: SGD 49.89 ± 1.04 and 29.07 ± 1.30; SAM 51.16 and 31.31; FLAD 51.81 and 31.74.
    for seed, noise in ((1, -0.1), (2, 0), (3, 0.1)):
        record(CELL | {"seed": seed}, ending(50, 29))
        record(CELL | {"seed": seed, "optimizer": "flad"}, ending(52 + noise, 31.6 + noise))
        record(CELL | {"seed": seed, "optimizer": "sam"}, ending(49.5 + noise, 29 + 30 * noise))
    record(CELL | {"optimizer": {"name": "flad", "period": 8}}, ending(52, 31.7))
    found = compare()
    assert table(found, "cells near").rows == [
        ["one deviation", "2 of 3", "2 of 3", "2 of 3"],
        ["two deviations", "3 of 3", "3 of 3", "3 of 3"],
    ]
    assert [(row[0], row[1], *row[4:]) for row in table(found, "gains").rows] == [
        ("SAM", "AAA", "+1.27", "disagrees: ours is smaller"),
        ("SAM", "Acc", "+2.24", "fits the paper's gain, and also none"),
        ("FLAD", "AAA", "+1.92", "agrees"),
        ("FLAD", "Acc", "+2.67", "agrees"),
    ]
    assert "the memory (1000 here)" in found.tables[0].rows[0][-1]
    assert found.comparisons[-1].reasons == ["optimizer.period is 8 here and 1 there"]
    shown = {row["optimizer"]: row["published_acc"] for row in report("runs.jsonl")[1]}
    assert sorted(shown.values()) == ["", "29.07", "31.31", "31.74"]


def test_an_unfinished_record_is_compared_so_far_and_never_averaged(compare):
    record(REPLAY, SURVEY[:3])
    record(CELL, SURVEY[:3])
    record(CELL | {"seed": 1}, ending(50, 29))
    first, _, cell = (found := compare()).comparisons
    assert first.ours("aaa") is None and first.task_gaps() == [0, 0, 0]
    assert found.tables[0].rows[0][1::4] == ["unfinished: 3 of 10 tasks", f"{WITHIN} so far"]
    assert cell.ours("aaa") == pytest.approx(50)
    rows = report("runs.jsonl")[1]
    assert sorted((row["n"], row["acc"], row["gaps"]) for row in rows) == [
        ("0", "", "1 unfinished"),
        ("1", "29.0", "1 unfinished"),
    ]


def test_a_stopped_run_is_recorded_until_its_whole_record_replaces_that(capsys):
    keys = tiny(convnet_type="mlp")
    interrupted(keys, steps=7)
    assert save_runs(find_runs(Path("runs")), "part.jsonl") == 1
    (part,) = read_records(Path("part.jsonl"))
    write_config({"base": keys, "axes": {"seed": [1993]}}, "grid.json")
    arguments = "sweep", "--config", "grid.json", "--done", "part.jsonl", "--dry-run"
    assert "1 run," in cli(capsys, *arguments)[1]
    whole = train(keys)
    assert part["results"] is None and part["unfinished"]["top1"] == whole["top1"][:1]
    Path("both.jsonl").write_text(Path("part.jsonl").read_text())
    for source in ("runs", "part.jsonl"):
        save_runs(find_runs(Path(source)), "both.jsonl")
        assert [r["results"]["top1"] for r in read_records(Path("both.jsonl"))] == [whole["top1"]]


def test_the_log_shows_a_published_curve_after_each_task(monkeypatch, caplog):
    keys = tiny(convnet_type="mlp", seed=3)
    curve = train(keys, "first")["top1"]
    own = ("model_name", "dataset", "convnet_type", "increment", "memory_size", "seed", "device")
    settings = " ".join(f"{key}={value}" for key, value in keys.items() if key not in own)
    theirs = f"{curve[0]} {curve[1] - 4}"
    Path("mine.csv").write_text(
        "method,dataset,increment,tasks,memory,backbone,seed,curve,settings,source\n"
        f"replay,digits,2,3,24,mlp,3,{theirs},{settings},A log\n"
    )
    rows = figures.read_published(Path("mine.csv"))
    monkeypatch.setattr("flad.runner.training.observers.published.bundled", lambda: rows)
    for changes, expected in (({}, ["INFO", "WARNING"]), ({"lrate": 0.05}, [])):
        log = Path(train(keys | changes)["folder"], "train.log").read_text()
        assert re.findall(r"(\w+) Task \d: top1 \S+ here; published \S+ \(A log\)", log) == expected


CLEAN = "method,dataset,increment,aaa,acc,source\nreplay,cifar100,10,59.3,41.5,Müller 2027\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", ",,\r\n").encode("utf-8-sig") + b",,,,,,,\r\n",
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "Source,Learner, Dataset,Increment,AAA,Acc\n"
        '"Müller 2027",Replay,CIFAR-100,10.0,59.3%,41.5 %'.encode(),
    ],
)
def test_a_table_of_ones_own_reads_the_same_however_it_was_saved(content, compare):
    Path("mine.csv").write_bytes(content)
    record(REPLAY, SURVEY)
    own = compare(published="mine.csv").comparisons[-1]
    assert (own.published.source, own.verdict, own.gap("acc")) == ("Müller 2027", WITHIN, -0.49)
    assert "the memory (2000 here)" in own.match.unstated


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
        (CLEAN.replace("increment", "incremnt").encode(), "Did you mean 'increment'"),
        (CLEAN.replace("59.3", "59,3").encode(), "line 2: 'Müller 2027' is in no named column"),
        (CLEAN.replace("59.3,41.5", "0.593,0.415").encode(), "line 2: accuracies must be in perc"),
        (CLEAN.replace("41.5", "high").encode(), "line 2: acc is 'high'"),
        (CLEAN.replace("41.5", "nan").encode(), "line 2: acc is 'nan'"),
        (CLEAN.replace("Müller 2027", "").encode(), "line 2: it needs a source"),
        (CLEAN.replace("acc", "aaa").encode(), "aaa appears twice"),
        (CLEAN.replace(",sou", ",settings,sou").replace(",Mü", ",epohcs=3,Mü").encode(), "epochs"),
        (b"", "needs a line that names its columns"),
    ],
)
def test_a_broken_table_is_refused_with_the_cause(content, message, compare):
    Path("mine.csv").write_bytes(content)
    record(REPLAY, SURVEY)
    with pytest.raises(flad.InputError, match=message):
        compare(published="mine.csv")


def test_a_learner_of_ones_own_is_compared_without_running_its_plugin(compare, forget):
    Path("mine.py").write_text(
        "import flad\n@flad.register_learner('mine')\nclass Mine(flad.ExemplarLearner): pass"
    )
    Path("mine.csv").write_text(CLEAN.replace("replay", "Mine"))
    for keys in ({}, {"lrate": 0.2}):
        record(REPLAY | {"model_name": "mine", "plugins": ["mine.py"]} | keys, SURVEY)
    forget()
    assert [c.verdict for c in compare(published="mine.csv").comparisons] == [
        WITHIN,
        "not comparable",
    ]


def test_runs_without_a_counterpart_are_named(compare):
    found = compare(ROOT / "exps/flad/measured/noisy_mnist.jsonl")
    assert not found.comparisons
    assert found.tables[0].rows[0][1] == "no figure of Replay on MNIST is known"
