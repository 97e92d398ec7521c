"""Reports of runs whose figures are set by the test, so that every cell has a known answer."""

import csv
import json
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest
from helpers import cli, edit_source, tiny, train, write_config
from scipy import stats

from flad.runner.config import load_config
from flad.runner.store.folder import folder_name
from flad.runner.sweep.definition import load_sweep


@cache
def template():
    with tempfile.TemporaryDirectory() as output:
        folder = Path(
            train(
                tiny(max_classes=10, track_flatness={"measures": ["trace"], "probes": 2}), output
            )["folder"]
        )
        return [json.loads((folder / name).read_text()) for name in ("run.json", "results.json")]


def fake(config, *accuracies):
    record, results = template()
    for seed, accuracy in enumerate(accuracies):
        one = load_config(config, [("seed", seed)])
        folder = Path("runs") / folder_name(one)
        folder.mkdir(parents=True)
        write_config(one.values(), folder / "config.json")
        write_config(record | {"identity": one.identity()}, folder / "run.json")
        tracked = {"flatness": results["flatness"] if one.settings.track_flatness else []}
        write_config(
            results | tracked | {"aaa": accuracy + 10, "acc": accuracy}, folder / "results.json"
        )


def report(capsys):
    assert cli(capsys, "report", "runs")[0] == 0
    with Path("runs/report.csv").open() as file:
        return Path("runs/report.md").read_text(), list(csv.DictReader(file))


def test_means_marks_returns_and_paired_intervals(capsys):
    sgd, cflat, flad = [50, 60, 70], [53, 58, 75], [53, 63.2, 73.1]
    for name, values in (("sgd", sgd), ("cflat", cflat), ("flad", flad)):
        fake(tiny(optimizer=name, track_flatness={}), *values)
    text, rows = report(capsys)
    assert "| 60.00 ± 10.00 (n=3) |" in text and "| *62.00 ± 11.53 (n=3)* |" in text
    assert "**63.10 ± 10.05 (n=3)** | +1.10 (2 cells)" in text
    low, high = stats.ttest_rel(flad, sgd).confidence_interval()
    assert f"+3.10 [{low:+.2f}, {high:+.2f}] |" in text
    assert float(rows[2]["acc_gain_low"]) == pytest.approx(low, abs=1e-4)
    assert "+2.00 [-6.96, +10.96], not resolved" in text
    assert "## Flatness" in text and "Published AAA" not in text


def test_runs_that_differ_in_any_key_are_kept_apart(capsys):
    changes = [
        {},
        {"lrate": 0.2},
        {"crop_padding": 1},
        {"optimizer": "sam"},
        {"optimizer": {"name": "sam", "rho": 0.1}},
        {"precision": "bf16"},
    ]
    for number, change in enumerate(changes):
        fake(tiny(**change), number, number)
    _, rows = report(capsys)
    assert sorted((float(row["acc"]), row["n"]) for row in rows) == [(n, "2") for n in range(6)]
    assert len({(row["benchmark"], row["optimizer"], row["variant"]) for row in rows}) == 6


def test_published_figures_stand_only_beside_the_papers_protocol(capsys):
    cell = load_sweep("exps/flad/table1.json").cells[0].config.values()
    for change in (
        {"memory_size": 200},
        {"epoch_scale": 0.5},
        {"train_per_class": 9},
        {"convnet_type": "resnet8"},
    ):
        fake(cell | change, 1)
    _, rows = report(capsys)
    shown = [row for row in rows if row["published_acc"]]
    assert [(row["published_aaa"], row["published_acc"]) for row in shown] == [("61.84", "41.68")]
    assert shown[0]["variant"].endswith("memory_size=200")


def test_stale_runs_are_marked_and_superseded_ones_left_out(capsys, monkeypatch):
    fake(tiny(), 40)
    (folder,) = Path("runs").glob("*/seed-0")
    shutil.copytree(folder, folder.with_name("seed-9.superseded-1"))
    assert "STALE" not in report(capsys)[0]
    edit_source(monkeypatch, "runner/training/loop.py", "step += 1", "step += 2")
    text, (row,) = report(capsys)
    assert "(n=1) [STALE]" in text and "(core)" in text and row["stale"] == "True"


HOSTILE = "<script>x<b> | $a_1$ & 100% #{é} ^~ 猫 [l](u)"


def test_names_stay_text(capsys):
    fake(tiny(prefix=HOSTILE), 1), fake(tiny(prefix="=1+1"), 2)
    text, rows = report(capsys)
    page = Path("runs/report.html").read_text()
    assert (
        "<script>" not in page
        and "&lt;script&gt;" in page
        and "http" not in page.replace("base64", "").split("<img")[0]
    )
    assert 'src="data:image/png' in page and "\\<script\\>x\\<b\\> \\|" in text
    assert not any(value.startswith("=") for row in rows for value in row.values())


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_whatever_the_names(capsys):
    fake(tiny(prefix=HOSTILE), 1, 2), fake(tiny(optimizer="flad"), 2, 4)
    report(capsys)
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=batchmode", "report.tex"],
        cwd="runs",
        check=False,
    )
    assert done.returncode == 0, Path("runs/report.log").read_text(errors="replace")[-2000:]
