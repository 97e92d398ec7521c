"""The tables and figures that a paper prints: published grids, tasks, ablations and features."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
from fakes import fake, fake_sweep, report, section, sweep_file
from helpers import ROOT, cli, tiny, train

import flad
from flad import InputError

MLP = {"convnet_type": "mlp", "hidden_sizes": [8]}
TABLE_1 = "exps/flad/table1.json", "exps/flad/measured/full_size.jsonl"


def test_a_slice_of_a_sweep_is_reported_without_its_empty_rows_and_columns():
    axes = {"increment": [2, 3], "model_name": ["replay", "wa"], "optimizer": ["sgd", "sam"]}
    started = [[2, "replay", "sgd"], [2, "wa", "sgd"], [2, "wa", "sam"]]
    folder = fake_sweep(sweep_file(axes), lambda v: 50 if [*v.values()] in started else None)
    text, rows = report(folder)
    names = [line.split(" | ")[:2] for line in section(text, "Accuracy on Digits B0 Inc2")[1:]]
    assert names == [["| Replay", "SGD"], ["| WA", "SGD"], ["| WA", "SAM"]]
    assert "missing" not in text and len(rows) == 8
    for source in ([folder], ["grid.json", folder]):
        rows = report(*source, only=["model_name=WA", "increment=2"], output="slice")[1]
        assert [(row["learner"], row["acc"]) for row in rows] == [("wa", "50.0")] * 2
    with pytest.raises(InputError, match="no run has optimizer=gam"):
        report(folder, only="optimizer=gam")


@pytest.mark.parametrize(
    ("columns", "images"),
    [
        (["acc"], ["the test images"]),
        (["val_aaa", "val_acc"], ["held-out training images"]),
        (["val_acc", "acc"], ["the test images", "held-out training images"]),
    ],
)
def test_the_main_tables_note_names_the_images_that_its_columns_were_scored_on(columns, images):
    text = report("exps/defaults/bic.json", "exps/flad/measured", columns=columns, output="out")[0]
    note = next(line for line in text.splitlines() if "Accuracies are top-1" in line)
    assert re.findall("the test images|held-out training images", note) == images


def test_published_figures_fill_the_papers_grid_in_every_format(capsys):
    only = "--only", "seed=1993", "--only", "model_name=replay,podnet"
    code, _, error = cli(
        capsys, "report", *TABLE_1, *only, "--published", "--formats", "none", "--output", "out"
    )
    assert code == 0, error
    with (ROOT / "runner/published/published.csv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file)
        theirs = [
            r for r in rows if r["source"] == "FLAD paper, Table 1" and r["method"] == "podnet"
        ]
    assert len(theirs) == 20
    for name in ("report.md", "report.html", "report.tex", "report-tables/accuracy.tex"):
        text = Path("out", name).read_text(encoding="utf-8")
        assert all(f"({float(row[key]):.2f}" in text for row in theirs for key in ("aaa", "acc"))
    assert "50.24 (n=1) (49.89 ± 1.04) | 29.12 (n=1) (29.07 ± 1.30)" in Path(
        "out/report.md"
    ).read_text(encoding="utf-8")
    with Path("out/report.csv").open(encoding="utf-8") as file:
        ours = [row for row in csv.DictReader(file) if row["learner"] == "podnet"]
    assert sorted(float(r["published_acc"]) for r in ours) == sorted(
        float(r["acc"]) for r in theirs
    )


def test_no_published_figure_stands_beside_a_run_that_was_made_otherwise():
    found = flad.report(
        "exps/flad/measured/table1_mini.jsonl", only="model_name=wa", published=True, formats="none"
    )
    assert not any(cell["source"] for cell in found.table)
    assert "No published figure is comparable" in found.files[0].read_text(encoding="utf-8")


def test_the_table_by_task_counts_from_one_and_ranks_each_task():
    fake(tiny(), 40, 50), fake(tiny("icarl"), 60, 62)
    header, replay, icarl = section(report()[0], "accuracy by task")
    assert "| Accuracy after task: 1 | Accuracy after task: 2 | Accuracy after task: 3 |" in header
    assert "| 65.00 | 55.00 | 45.00 | 55.00 | 2 |" in replay
    assert "| **81.00** | **71.00** | **61.00** | **71.00** | 2 |" in icarl


def test_keys_that_are_turned_on_and_off_make_an_ablation_table():
    axes = {"optimizer.gamma": [0.04, 0], "label_smoothing": [0, 0.1]}
    file = sweep_file(axes, base=tiny(optimizer="flad"))
    folder = fake_sweep(file, lambda v: 40 + 100 * v["optimizer.gamma"] + 10 * v["label_smoothing"])
    header, *rows = section(report(folder)[0], "Ablation")
    gamma, smoothing = (header.split(" | ").index(title) for title in ("γ", "Label smoothing"))
    cells = [row.strip("|").split("|") for row in rows]
    found = {(c[gamma].strip(), c[smoothing].strip()): c[-1].strip(" *")[:5] for c in cells}
    assert found == {("", ""): "40.00", ("✓", ""): "44.00", ("", "✓"): "41.00", ("✓", "✓"): "45.00"}
    assert "**45.00" in rows[-1] and "40.00" in rows[0]
    named = section(report(folder, ablation={"Hard": "label_smoothing=0"})[0], "Ablation")
    assert [row.split(" | ")[:2] for row in named[1::2]] == [
        ["| Replay, gamma=0.04", ""],
        ["| Replay, gamma=0.0", ""],
    ]
    assert ["**45.00" in named[1], "**41.00" in named[3]] == [True, True]
    with pytest.raises(InputError, match=r"'flipp' is neither.*flip"):
        report(folder, ablation={"Flip": "flipp"})


def test_a_grid_of_values_is_no_ablation():
    file = sweep_file({"lrate": [0.1, 0.2], "label_smoothing": [0, 0.1]})
    assert "Ablation" not in report(fake_sweep(file, lambda _: 50))[0]


def test_marks_are_footnotes_in_print():
    fake(tiny(), 40), fake(tiny("icarl"), 60, dead=True)
    report()
    text = Path("runs/report-tables/accuracy-on-digits-b0-inc2.tex").read_text()
    assert r"\textbf{60.00}$^{a}$" in text and "(a) 1 of 1 dead." in text


def test_panels_share_their_range_and_a_file_name_survives_a_greek_letter():
    axes = {
        "model_name": ["replay", "wa", "icarl"],
        "optimizer.rho": [0.1, 0.2, 0.3],
        "seed": [0, 1],
    }
    file = sweep_file(axes, base=tiny(optimizer="sam"), plot={"x": "optimizer.rho"})
    folder = fake_sweep(file, lambda v: 10 * len(v["model_name"]) + v["seed"])
    figures = flad.report(folder, formats="png", bands=False).figures
    assert (folder / "report-figures/accuracy-against-rho.png").exists()
    curves = figures["digits-b0-inc2-accuracy-against-classes"]
    assert len(curves.axes) == 3 and len({panel.get_ylim() for panel in curves.axes}) == 1
    assert not any(panel.collections for panel in curves.axes)
    assert all(
        "Digits" in figures[name].get_suptitle()
        for name in ("accuracy-against-rho", "digits-b0-inc2-accuracy-against-classes")
    )


def test_confusion_and_tsne_come_from_the_checkpoints_of_one_seed():
    train(tiny(**MLP, seed=1))
    runs = [train(tiny(learner, **MLP, seed=2)) for learner in ("replay", "icarl")]
    found = flad.report(formats="pdf,svg", confusion=True, tsne=True, save="runs.jsonl")
    for panel, results in zip(found.figures["digits-b0-inc2-confusion"].axes, runs, strict=False):
        assert np.diag(panel.images[0].get_array()).tolist() == pytest.approx(
            results["class_accuracy"][-1]
        )
    for panel in found.figures["digits-b0-inc2-t-sne"].axes:
        assert {line.get_label(): len(line.get_xdata()) for line in panel.lines} == dict.fromkeys(
            runs[0]["class_names"], 10
        )
    stem = "runs/report-figures/digits-b0-inc2-t-sne"
    assert Path(f"{stem}.pdf").exists() and "with seed 2" in Path(f"{stem}.txt").read_text()
    with pytest.raises(InputError, match="Records hold no weights"):
        flad.report("runs.jsonl", confusion=True)


def test_an_ablation_ranks_no_row_against_a_shorter_launch():
    axes = {"optimizer.gamma": [0.04, 0], "label_smoothing": [0, 0.1]}
    file = sweep_file(axes, base=tiny(optimizer="flad"))
    fake_sweep(file, lambda v: 90 if all(v.values()) else None, epochs=7)
    folder = fake_sweep(file, lambda v: None if all(v.values()) else 40 + 10 * v["label_smoothing"])
    parts = {"γ": "optimizer.gamma", "Smoothing": "label_smoothing"}
    rows = section(report(folder, ablation=parts)[0], "Ablation")[1:]
    (short,) = [row for row in rows if "90.00" in row]
    assert "epochs=7" in short and "**" not in short and any("**41.00" in row for row in rows)


def test_a_slice_may_lack_the_rows_that_its_sweep_names():
    options = {"baseline": "SGD", "order": ["SGD"], "names": {"SGD": "Plain", "SAM": "Sharp"}}
    options["ablation"] = {"Rule": "optimizer=gam"}
    file = sweep_file({"optimizer": ["sgd", "sam", "gam"]}, report=options)
    assert "| Sharp |" in report(fake_sweep(file, lambda _: 50), only="optimizer=sam")[0]


def test_a_slice_of_a_tuning_sweep_shows_the_choice_that_rerun_makes():
    file = sweep_file(
        {"lrate": [0.1, 0.2]}, base=tiny(val_fraction=0.25), select={"over": ["lrate"]}
    )
    folder = fake_sweep(file, lambda v: {"accuracy": 50, "val": 100 * v["lrate"]})
    whole, part = (report(folder, only=only)[0] for only in ((), "lrate=0.1"))
    assert section(part, "hosen") == section(whole, "hosen")
