"""A table filled in pieces: files of records, and the sweeps that skip what they hold."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import cli, edit_source, train, without_plots, write_config
from processes import small

from flad import InputError
from flad.runner.store.records import read_records, save_records
from flad.runner.store.runs import find_runs, recorded_runs, save_runs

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
    assert cli(capsys, "status", "runs")[1].count("from a record") == 3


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
    assert lines[2].split()[:2] == ["wa", "2"] and lines[3].startswith("1 runs")
    assert "Nothing is left" in cli(capsys, *arguments, "--only", "model_name=replay")[1]
    assert not Path("runs").exists()
