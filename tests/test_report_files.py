"""A report's figures, fragments and pages, in which a user's names stay text."""

import itertools
import logging
import re
import shutil
import subprocess
import warnings
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from fakes import fake, fake_sweep, read_csv, report, sweep_file
from helpers import tiny
from matplotlib.figure import Figure
from PIL import Image

from flad.runner.report import pivots
from flad.runner.report.figures.axis import axis_drawings
from flad.runner.report.figures.cost import cost_drawings
from flad.runner.report.figures.curves import curve_drawings
from flad.runner.report.figures.labels import label_points
from flad.runner.report.sources import read_sources
from flad.utils import plotting

HOSTILE = "<script>x<b> | $a_1$ & 100% #{é} ^~ [l](u) \\input{x} --ř"


def hostile_sweep(**sections):
    methods = {HOSTILE: {}, "=1+1": {"optimizer": "flad"}, "_\x07猫": {"optimizer": "sam"}}
    splits = {"50% & $": {}, "{two": {"increment": 3}}
    axes = {"method": methods, "seed": [0, 1]} | ({"split": splits} if sections else {})
    return fake_sweep(sweep_file(axes, **sections), lambda v: 40 + v["seed"] + len(v["method"]) / 2)


def test_names_stay_text_in_every_format():
    folder = hostile_sweep()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        text, rows = report(folder, formats=["png", "pdf", "svg"])
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "<script>" not in page and "&lt;script&gt;" in page and "://" not in page
    assert page.count('src="data:image/png') == 5 and "\\<script\\>x\\<b\\> \\|" in text
    rows += read_csv(folder / "report-runs.csv")
    assert not any(value.startswith("=") for row in rows for value in row.values())
    stem = folder / "report-figures/digits-b0-inc2-accuracy-against-classes"
    drawn = " ".join(" ".join(ElementTree.parse(f"{stem}.svg").getroot().itertext()).split())
    assert HOSTILE in drawn and "_\\x07猫" in drawn and "Number of classes" in drawn
    assert b"/Type3" not in Path(f"{stem}.pdf").read_bytes()
    assert Image.open(f"{stem}.png").width == 3.3 * 300
    assert Path(f"{stem}.png").read_bytes() == (folder / "report-1.png").read_bytes()

    (folder / "report-figures/mine.png").write_text("A file of the user's.")
    report(folder)
    assert [path.name for path in folder.rglob("*.png") if "seed" not in str(path)] == ["mine.png"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_document_compiles_and_every_fragment_fits_a_column():
    folder = hostile_sweep(description="With two benchmarks.")
    report(folder)
    fragments = sorted(folder.glob("report-tables/*.tex"))
    assert len(fragments) == 11
    floats = "".join(
        rf"\begin{{table}}\centering\input{{report-tables/{path.name}}}\end{{table}}"
        for path in fragments
    )
    start = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
    (folder / "paper.tex").write_text(start + floats + r"Text.\end{document}")
    for name in ("report", "paper"):
        command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "-draftmode", name]
        done = subprocess.run(command, cwd=folder, check=False, capture_output=True)
        log = (folder / f"{name}.log").read_text(errors="replace")
        assert done.returncode == 0, log[-2000:]
    assert "Overfull" not in log


def test_a_fragment_moves_what_every_row_repeats_to_its_footer():
    fake(tiny(), 50, 60), fake(tiny(optimizer={"name": "sam", "lr": 1, "momentum": 0}), 49, 57)
    report()
    accuracy = Path("runs/report-tables/accuracy-on-digits-b0-inc2.tex").read_text()
    assert r"SGD & \textbf{65.00 $\pm$ 7.07} & \textbf{55.00 $\pm$ 7.07} \\" in accuracy
    assert "Learner: Replay. Seeds: 2." in accuracy
    differences = Path("runs/report-tables/digits-b0-inc2-differences.tex").read_text()
    assert r"& $-$2.00 {[}$-$14.71, +10.71{]} $\dagger$ & lr, momentum \\" in differences
    assert r"Minus: SGD. Seeds: 2. $\dagger$: not resolved." in differences


@pytest.mark.parametrize(("letter", "complaints"), [("\U0001d49c", 0), ("\u0378", 1)])
def test_a_letter_that_our_font_lacks_comes_from_another_or_is_named(letter, complaints, caplog):
    figure = Figure((1, 1))
    figure.text(0, 0, letter)
    with warnings.catch_warnings(), caplog.at_level(logging.WARNING, "flad"):
        warnings.simplefilter("error", UserWarning)
        plotting.figure_bytes(figure)
    assert caplog.text.count("no installed font") == complaints


def drawings(kind):
    runs, studies = read_sources("runs", Path("data"))
    ((_, pivot),) = pivots(runs, studies)
    return list(axis_drawings(studies, pivot.options) if kind is axis_drawings else kind(pivot))


def test_all_methods_share_one_axis_of_classes():
    fake(tiny(), 40, 50), fake(tiny("icarl"), 60, dead=True)
    curves = drawings(curve_drawings)[0]
    (panel,) = curves.draw().axes
    assert curves.note.endswith("iCaRL: 1 of 1 dead.")
    assert {line.get_label(): line.get_xydata().tolist() for line in panel.lines} == {
        "Replay": [[2, 65], [4, 55], [6, 45]],
        "iCaRL": [[2, 80], [4, 70], [6, 60]],
    }


def test_cost_is_drawn_in_passes_and_in_the_time_of_one_machine():
    fake(tiny(), 50), fake(tiny(optimizer="flad"), 60)
    fake(tiny(optimizer="sam"), 55, machine="Loom")
    found = {}
    for picture in drawings(cost_drawings):
        (panel,) = picture.draw().axes
        labels = (text for text in panel.texts if text.get_text())
        found[panel.get_xlabel()] = {label.get_text(): label.xy for label in labels}
    assert found == {
        "Gradient passes (× SGD)": {"SGD": (1, 50), "SAM": (2, 55), "FLAD": (7, 60)},
        "Processor time (× SGD)": {"SGD": (1, 50), "FLAD": (7, 60)},
    }


def test_the_labels_of_crowded_points_do_not_overlap():
    random = np.random.default_rng(0)
    points = [
        (0, 0),
        (9, 9),
        *zip(random.choice([2, 3, 4], 19), random.normal(6, 1, 19), strict=True),
    ]
    figure, (panel,) = plotting.new_figure(1, 4.2)
    figure.set_figwidth(plotting.PAGE)
    panel.plot(*np.transpose(points), "o")
    label_points(panel, points, [f"Method number {n}" for n in range(21)])
    boxes = [text.get_window_extent() for text in panel.texts if text.get_text()]
    assert len(boxes) == 21 and not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert not any(box.count_contains(panel.transData.transform(points)) for box in boxes)


def test_a_tuning_sweep_plots_validation_scores_and_keeps_a_smoke_test_apart():
    sections = {"base": tiny(val_fraction=0.25), "select": {"over": ["lrate"]}}
    file = sweep_file({"lrate": [0.1, 0.2]}, **sections)
    fake_sweep(file, lambda _: {"accuracy": 90, "val": 5}, steps=1)
    fake_sweep(file, lambda v: {"accuracy": 90, "val": 100 * v["lrate"], "dead": v["lrate"] == 0.2})
    _, panel = drawings(axis_drawings)[0].draw().axes
    assert sorted(bars.lines[0].get_ydata().tolist() for bars in panel.containers) == [
        [5, 5],
        [10, 20],
    ]
    assert re.fullmatch(r"lrate=0.2\S*( \S+)?: 1 of 1 dead\.", drawings(axis_drawings)[0].note)
    assert panel.get_ylabel() == "Validation Acc (%)"
    (panel,) = drawings(curve_drawings)[0].draw().axes
    assert max(line.get_ydata().max() for line in panel.lines) == 22


def test_titles_say_what_was_run_and_file_names_stay_short():
    fake(tiny(image_size=4), 40), fake(tiny("icarl", image_size=4), 60)
    title = "Digits B0 Inc2 [6 classes, 4 pixels, 12 images a class, 10 test images a class]"
    assert f"## Accuracy on {title}" in report()[0]
    assert Path("runs/report-tables/accuracy-on-digits-b0-inc2.tex").exists()
    (panel,) = drawings(curve_drawings)[0].draw().axes
    assert panel.get_title().replace("\n", " ") == f"{title}: SGD"


def test_lengths_of_training_share_one_axis_of_cost():
    axes = {"epochs": [1, 2, 4], "optimizer": ["sgd", "sam", "flad"]}
    fake_sweep(sweep_file(axes), lambda v: {"accuracy": 10 * v["epochs"], "work": v["epochs"]})
    (panel,) = drawings(cost_drawings)[0].draw().axes
    lines = {bars.get_label(): bars.lines[0].get_xydata().tolist() for bars in panel.containers}
    assert lines["SGD"] == [[300, 10], [600, 20], [1200, 40]]
    assert lines["FLAD"] == [[2100, 10], [4200, 20], [8400, 40]]
