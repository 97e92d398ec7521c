"""A table filled in pieces: files of records, and the sweeps that skip what they hold."""

import json
import pickle
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from fakes import report
from helpers import cli, edit_source, train, without_plots, write_config
from processes import small

import flad
from flad import InputError
from flad.runner.store.records import read_records, save_records
from flad.runner.store.runs import find_runs, recorded_runs, save_runs
from flad.runner.sweep import done

BASE = small(max_classes=4)
GRID = {"base": BASE, "axes": {"model_name": ["replay", "wa"], "seed": [1, 2]}}


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """Three of the grid's four runs, made on another machine."""
    folder = tmp_path_factory.mktemp("elsewhere")
    with pytest.MonkeyPatch.context() as patch:
        without_plots(patch.setattr)
        for learner, seed in (("replay", 1), ("replay", 2), ("wa", 1)):
            train(BASE | {"model_name": learner, "seed": seed}, folder)
    return folder


@pytest.fixture
def file(elsewhere):
    write_config(GRID, "grid.json")
    assert save_runs(find_runs(elsewhere), "records.jsonl") == 3
    return Path("records.jsonl")


@pytest.fixture
def started(monkeypatch):
    """The titles of the jobs that a sweep starts. They run in this process."""
    titles = []

    def run(jobs, *_):
        titles.extend(job.title for job in jobs if job.run())

    monkeypatch.setattr("flad.runner.sweep.launch.run_locally", Mock(side_effect=run))
    return titles


def test_a_record_stands_for_its_run(elsewhere, file):
    for run, record in zip(find_runs(elsewhere), recorded_runs(file), strict=True):
        for field in ("identity", "config", "tasks", "data", "results", "state", "seeds", "name"):
            assert getattr(record, field) == getattr(run, field)
    assert file.stat().st_size < 3 * 10_000


def test_a_run_counts_once_however_many_sources_hold_it(elsewhere, file):
    before = file.read_bytes()
    assert save_runs(find_runs([elsewhere, file]), file) == 3 and file.read_bytes() == before
    Path("more").mkdir(), shutil.copy(file, "more"), Path("more/log.jsonl").write_text("{}\n")
    runs = find_runs([file, "more", elsewhere])
    assert len(runs) == 3 and not any(run.record for run in runs)
    assert len(find_runs([file, "more"])) == 3


def test_a_file_as_windows_saves_it_reads_the_same(file):
    records = read_records(file)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert read_records(file) == records and len(recorded_runs(".")) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-40], "line 3: not a whole record"),
        (lambda text: "<<<<<<< HEAD\n" + text, "line 1: not a whole record"),
        (lambda text: text.replace('"labels"', '"other"'), "line 1: the record lacks labels"),
        (lambda text: text.replace('"format_version":', '"format_version":9'), "version 9"),
    ],
)
def test_a_broken_file_is_refused_and_never_overwritten(change, message, file, elsewhere):
    file.write_text(broken := change(file.read_text()))
    with pytest.raises(InputError, match=message):
        save_runs(find_runs(elsewhere), file)
    assert file.read_text() == broken


def test_a_stale_record_never_replaces_a_current_one(file):
    current = read_records(file)
    stale = [
        record | {"stale": ["it was resumed after the code had changed"]} for record in current
    ]
    assert save_records(file, stale) == 3 and read_records(file) == current
    save_records(Path("other.jsonl"), stale), save_records(Path("other.jsonl"), current)
    assert read_records(Path("other.jsonl")) == current


def test_a_sweep_runs_only_what_the_records_lack(file, started, capsys):
    code, out, _ = cli(capsys, "sweep", "--config", "grid.json", "--done", file)
    assert code == 0 and started == ["model_name=wa seed=2"] and "4 of 4 runs finished" in out
    file.unlink()
    runs = find_runs(Path("runs"))
    assert [(run.labels["seed"], bool(run.record)) for run in runs] == [
        (1, True),
        (2, True),
        (1, True),
        (2, False),
    ]
    assert "Known from records: 3." in cli(capsys, "status", "runs")[1]


def test_records_of_other_code_or_data_count_as_not_done(file, capsys, monkeypatch):
    records = read_records(file)
    records[0]["data"] = "other"
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    edit_source(monkeypatch, "models/wa.py", "1 - old_share", "1 + old_share")
    arguments = ["sweep", "--config", "grid.json", "--done", file, "--write-configs", "left"]
    assert "2 recorded run(s) had other code or data" in cli(capsys, *arguments)[2]
    left = sorted((path.name[:2], path.stem[-1]) for path in Path("left").iterdir())
    assert left == [("re", "1"), ("wa", "1"), ("wa", "2")]


@pytest.mark.parametrize("flag", ["--dry-run", "--estimate"])
def test_costs_leave_out_what_is_done(flag, file, capsys):
    arguments = ["sweep", "--config", "grid.json", "--done", file, flag]
    lines = cli(capsys, *arguments)[1].splitlines()
    assert lines[0] == "3 of 4 runs are in the records already."
    assert lines[2].split()[:2] == ["wa", "2"] and lines[3].startswith("1 run,")
    assert "Nothing is left" in cli(capsys, *arguments, "--only", "model_name=replay")[1]
    assert not Path("runs").exists()


def edited(file, change, name="edited.jsonl"):
    """Write the first record, after `change` has been applied to it."""
    record = json.loads(file.read_text().splitlines()[0])
    change(record)
    Path(name).write_text(json.dumps(record) + "\n")
    return Path(name)


def scoring(acc):
    return lambda record: record["results"].update(acc=acc, top1=[acc, acc], aaa=acc)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda results: results.update(acc=999), "results.acc: must be less than or equal to 100"),
        (lambda results: results.update(aaa=float("nan")), "results.aaa: must be a finite"),
        (lambda results: results["top1"].pop(), "results: top1 has 1 of 2 tasks"),
        (lambda results: results.pop("phases"), "the record lacks results.phases"),
        (lambda results: results["hardware"].update(name=None), "results.hardware.name: must be"),
    ],
)
def test_an_impossible_record_is_named_by_file_and_line(change, message, file):
    bad = edited(file, lambda record: change(record["results"]))
    bad.write_text(file.read_text() + bad.read_text())
    with pytest.raises(InputError, match=f"edited.jsonl, line 4: {message}"):
        flad.report(bad, formats="none")


def test_a_folders_records_are_read_or_named_however_they_were_saved(file):
    lines, text = [*map(json.loads, file.read_text().splitlines())], file.read_text()
    file.write_text("".join(json.dumps(line, sort_keys=True) + "\n" for line in lines))
    assert len(recorded_runs(".")) == 3
    file.write_text(text, encoding="utf-16")
    assert len(recorded_runs(".")) == 3
    file.write_text(text.splitlines()[0][100:])
    with pytest.raises(InputError, match=r"records\.jsonl, line 1: not a whole record"):
        recorded_runs(".")


def test_two_results_of_one_run_are_both_kept_and_the_first_counts(file, started, caplog):
    one, other = edited(file, scoring(90), "one.jsonl"), edited(file, scoring(20), "other.jsonl")
    for _ in range(2):
        _, (row,) = report(one, other, save="both.jsonl")
        assert [r["results"]["acc"] for r in read_records(Path("both.jsonl"))] == [90, 20]
    assert float(row["acc"]) == float(report("both.jsonl")[1][0]["acc"]) == 90
    assert re.search(r"Acc 90.00 from \S*one.jsonl, and not 20.00 from \S*other.jsonl", caplog.text)
    flad.sweep("grid.json", only=["model_name=replay", "seed=1"], done="both.jsonl", quiet=True)
    assert not started and read_records(Path("runs/grid/done.jsonl"))[0]["results"]["acc"] == 90
    report(other, save="both.jsonl", overwrite=True)
    assert [r["results"]["acc"] for r in read_records(Path("both.jsonl"))] == [20]


@pytest.mark.parametrize("hashes", [("aaaa", "aaaa"), ("aaaa", "bbbb")])
def test_runs_of_unlike_plugins_are_never_averaged(hashes, file):
    for seed, (code, acc) in enumerate(zip(hashes, (97.5, 21.25), strict=True)):

        def elsewhere(record, seed=seed, code=code, acc=acc):
            scoring(acc)(record)
            record["config"]["seed"], record["folder"] = seed, f"run/seed-{seed}"
            record["code"] = {f"file copy{seed}.py": code}
            record["sources"] = {f"file copy{seed}.py": {"path": "absent.py", "roots": []}}

        edited(file, elsewhere, f"{seed}.jsonl")
    text, rows = report("0.jsonl", "1.jsonl")
    alike = len(set(hashes)) == 1
    assert sorted(float(row["acc"]) for row in rows) == ([59.375] if alike else [21.25, 97.5])
    assert len(set(re.findall(r"code=\w+", text))) == (0 if alike else 2)


def test_a_sweep_starts_no_process_for_a_run_that_is_finished_and_current(started, monkeypatch):
    write_config(GRID, "grid.json")
    flad.sweep("grid.json", only="seed=1", quiet=True)
    started.clear()
    assert len(flad.sweep("grid.json", quiet=True).runs) == 4
    assert sorted(started) == ["model_name=replay seed=2", "model_name=wa seed=2"]
    edit_source(monkeypatch, "models/wa.py", "\n@register", "\nEDITED = 1\n@register")
    assert len(flad.sweep("grid.json", quiet=True).failures) == 2


def test_table_1_goes_on_from_the_bundled_records_outside_a_checkout():
    cell = ["benchmark=cifar100-10", "model_name=replay", "optimizer=sgd"]
    narrow = {"model_name": "replay", "optimizer": "sgd"}
    left = flad.sweep(
        "exps/flad/table1.json", narrow, only=cell, done="exps/flad/measured", write_configs="out"
    )
    assert sorted(json.loads(path.read_text())["seed"] for path in left) == [1994, 1995]


def test_records_of_the_same_images_in_another_order_count_as_done(monkeypatch):
    def write_cifar(order):
        Path("data/cifar-100-python").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(0).integers(0, 256, (100, 3072), np.uint8)[order]
        split = {"data": pixels, "fine_labels": order.tolist()}
        meta = {"fine_label_names": [f"c{n}" for n in range(100)]}
        for name, content in (("train", split), ("test", split), ("meta", meta)):
            Path("data/cifar-100-python", name).write_bytes(pickle.dumps(content))
        done._unordered_hash.cache_clear()

    def left():
        file = write_config({"base": keys, "axes": {"seed": [1993]}}, "grid.json")
        return flad.sweep(file, done="ours.jsonl", write_configs="out", overwrite=True)

    keys = BASE | {"dataset": "cifar100", "train_per_class": None, "test_per_class": None}
    write_cifar(np.arange(100))
    (run,) = find_runs(train(keys)["folder"])
    save_runs([run], "ours.jsonl")
    monkeypatch.setattr(done, "_BUNDLED_CIFAR100", run.data)
    monkeypatch.setattr(done, "_CIFAR100_IMAGES", done._unordered_hash("cifar100", Path("data")))
    write_cifar(np.arange(100)[::-1])
    assert not left()
    write_cifar(np.arange(100) // 2)
    assert left()
