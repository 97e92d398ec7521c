"""A paper's main table and figure: columns, quoted rows, names, spreads and looks."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from fakes import fake, fake_sweep, read_csv, report, section, sweep_file
from helpers import DATA, cli, tiny, train
from matplotlib.colors import to_hex
from matplotlib.text import Text
from scipy import stats

import flad
from flad import InputError

MLP = {"convnet_type": "mlp", "hidden_sizes": [8]}
QUOTES = "Method;AAA (%);Acc;Forgetting;Source\r\nLUCIR;71,5 ± 0,3;60,2;–;Hou et al.\r\n"
MINE = """
import flad

@flad.register_learner("mine")
class Mine(flad.ExemplarLearner):
    title = "My Method"

    def extra_results(self):
        return {"gate": self.options.batch_size / 8}
"""


@pytest.fixture
def three():
    for learner, accuracies in (
        ("joint", (70, 72, 77)),
        ("replay", (40, 42, 47)),
        ("icarl", (50, 51, 52)),
    ):
        fake(tiny(learner), *accuracies)


def names(text):
    return [line.split(" | ")[1] for line in section(text, "Accuracy")[1:]]


def test_joint_stands_last_and_is_never_bold_or_the_baseline(three):
    text, rows = report()
    replay, icarl, joint = section(text, "Accuracy on Digits B0 Inc2")[1:]
    assert "**51.00 ± 1.00 (n=3)**" in icarl and "*" not in replay + joint
    assert "| Joint (upper bound) |" in joint
    assert {row["baseline"] for row in rows} == {"", "Replay"}
    (latex,) = Path("runs/report-tables").glob("accuracy-on-digits-b0-inc2.tex")
    assert "\\midrule\nJoint (upper bound)" in latex.read_text()


def test_rows_take_the_users_names_order_and_stress(three, capsys):
    flags = "--name", "iCaRL=Ours, v2", "--stress", "Ours, v2", "--order", "Joint,icarl"
    assert cli(capsys, "report", *flags, "--baseline", "Ours, v2", "--formats", "none")[0] == 0
    text = Path("runs/report.md").read_text()
    assert names(text) == ["**Ours, v2**", "Replay", "Joint (upper bound)"]
    assert "| Replay | Ours, v2 | 3 | -8.00" in text
    for keys in ({"stress": "Uors"}, {"order": ["Uors"]}, {"names": {"Uors": "x"}}):
        with pytest.raises(InputError, match=r"nothing is called 'Uors'.*iCaRL.*Replay"):
            report(**keys)
    with pytest.raises(InputError, match="would have the same name"):
        report(names={"Replay": "iCaRL"})


def test_any_figure_can_be_a_column_with_its_spread_and_a_learner_carries_its_title():
    Path("mine.py").write_text(MINE)
    keys = MLP | {"plugins": ["mine.py"]}
    runs = [train(tiny("mine", **keys, seed=seed)) for seed in (1, 2)]
    train(tiny("finetune", **MLP))
    found = flad.report(formats=[], columns="Forgetting,task_aware_top1,nme_acc,parameters,gate")
    cells = {cell["column"]: cell for cell in found.table if cell["row"] == "My Method"}
    for key in ("forgetting", "task_aware_acc", "nme_acc", "gate"):
        values = [run[key] for run in runs]
        expected = np.mean(values), np.std(values, ddof=1), 2
        assert [cells[key][part] for part in ("mean", "spread", "n")] == pytest.approx(expected)
    header, finetune, mine = section(found.files[0].read_text(), "Accuracy")
    assert "| Forgetting | Task-aware Acc | Nearest-mean Acc | Parameters (M) | Gate |" in header
    assert "0.000574 ± 0.000000 (n=2)" in mine and finetune.count("not recorded") == 2
    least = min(found.table, key=lambda c: (c["column"] != "forgetting", c["mean"]))
    assert f"**{least['mean']:.2f}" in finetune + mine
    assert (
        read_csv(found.files[1])[-1]["gate"] in ("2.5", "")
        and "Prediction (GFLOPs)" in found.files[0].read_text()
    )
    with pytest.raises(InputError, match=r"no number called 'forgeting'.*forgetting"):
        report(columns="forgeting")


def test_runs_that_were_stored_without_a_figure_say_so():
    records = DATA.parent.parent / "exps/flad/measured/table1_mini.jsonl"
    text = report(records, columns=["acc", "task_aware_acc", "parameters"], output="out")[0]
    assert section(text, "Accuracy")[1].count("not recorded") == 2
    assert "stored before the toolbox measured it" in text


def test_quoted_rows_are_marked_and_change_nothing_else(three):
    plain, rows = report(columns="aaa,acc,forgetting")
    Path("theirs.csv").write_text(QUOTES, "utf-16")
    text, again = report(quote="theirs.csv", columns="aaa,acc,forgetting")
    header, quoted, *ours = section(text, "Accuracy")
    assert quoted.startswith("| LUCIR (quoted) | 71.50 ± 0.30 | 60.20 | – |")
    assert [line.removeprefix("| SGD ") for line in section(plain, "Accuracy")[1:]] == ours
    assert header.startswith("| Learner |") and again == rows
    assert section(text, "differences") == section(plain, "differences")
    assert "Hou et al.: LUCIR." in next(Path("runs/report-tables").glob("accuracy-on*")).read_text()
    Path("theirs.csv").write_text(QUOTES.replace("LUCIR", "Replay"))
    (found,) = flad.compare(published="theirs.csv").comparisons
    assert found.published.aaa_std == 0.3 and "the data set (digits here)" in found.match.unstated


def test_a_sheet_may_have_a_title_and_other_columns_but_no_misspelled_one(caplog):
    fake(tiny(), 40)
    Path("q.csv").write_text("sep=;\nRelated work;;;\n\nMethod;Year;Acc;Source\nA;2019;61,5;x\n")
    assert flad.report(formats=[], quote="q.csv").table[0]["mean"] == 61.5
    assert "'Year' is not used" in caplog.text
    Path("q.csv").write_text("Method,Forgeting,Acc,Source\nA,3,61.5,x\n")
    with pytest.raises(InputError, match=r"'Forgeting'.*forgetting"):
        report(quote="q.csv")


def test_a_quote_goes_to_its_own_benchmark_and_classifier_or_is_refused(caplog):
    fake(tiny(), 40), fake(tiny(init_cls=4, increment=1), 50)

    def quoted(*lines):
        Path("q.csv").write_text(
            "\n".join(["method,benchmark,classifier,acc,parameters,source", *lines])
        )
        found = flad.report(formats=[], quote="q.csv", columns="acc,nme_acc,parameters").table
        return [(c["benchmark"][:14], c["column"], c["mean"]) for c in found if c["source"]]

    assert quoted('A,Digits B4 Inc1,NME,61,"463,504",x', "A,CIFAR-100 B0 Inc2,,5,,x") == [
        ("Digits B4 Inc1", "nme_acc", 61),
        ("Digits B4 Inc1", "parameters", 463_504),
    ]
    assert "leaving out 1 row of 'A'" in caplog.text
    with pytest.raises(InputError, match="could be for several benchmarks"):
        quoted("A,,,61,,x")
    with pytest.raises(InputError, match="two figures for acc"):
        quoted("A,digits b0 inc2,,61,,x", "A,digits B0Inc2,,62,,x")


def test_explicit_class_orders_are_averaged_and_paired_as_seeds_are():
    orders = {"A": [0, 1, 2, 3, 4, 5], "B": [5, 4, 3, 2, 1, 0], "C": [1, 0, 2, 3, 4, 5]}
    axes = {
        "model_name": ["replay", "icarl"],
        "order": {k: {"class_order": v} for k, v in orders.items()},
    }
    scores = {"A": 10, "B": 30, "C": 50}

    def outcome(labels):
        return scores[labels["order"]] + (labels["model_name"] == "icarl") * (
            2 + (labels["order"] == "C")
        )

    text, rows = report(fake_sweep(sweep_file(axes), outcome))
    assert [rows[0][key] for key in ("row", "n", "acc_std")] == ["Replay", "3", "20.0"]
    assert float(rows[1]["acc_difference_low"]) == pytest.approx(7 / 3 - 4.303 / 3, abs=1e-3)
    assert "seeds and class orders" in text
    assert {row["class_order"] for row in read_csv("runs/grid/report-runs.csv")} == {
        json.dumps(order) for order in orders.values()
    }
    fake(tiny(class_order=[0, 1, 2, 3, 4, 9]), 99, output="runs/grid")
    assert sorted(row["n"] for row in report("runs/grid")[1]) == ["1", "3", "3"]


@pytest.mark.parametrize(
    ("kind", "width"),
    [
        ("deviation", 13**0.5),
        ("error", (13 / 3) ** 0.5),
        ("interval", stats.t.ppf(0.975, 2) * (13 / 3) ** 0.5),
    ],
)
def test_tables_and_bands_show_the_same_spread(kind, width):
    fake(tiny(), 40, 42, 47)
    found = flad.report(formats="png", spread=kind)
    assert f"43.00 ± {width:.2f}" in found.files[0].read_text()
    (band,) = found.figures["digits-b0-inc2-accuracy-against-classes"].axes[0].collections
    assert band.get_paths()[0].vertices[:, 1].min() == pytest.approx(43 - width)


def visible_texts(figure):
    ticks = {
        label: low <= place <= high
        for panel in figure.axes
        for axis in (panel.xaxis, panel.yaxis)
        for low, high in [sorted(axis.get_view_interval())]
        for tick in axis.get_major_ticks()
        for place in [tick.get_loc()]
        for label in (tick.label1, tick.label2)
    }
    texts = figure.findobj(lambda part: isinstance(part, Text) and part.get_visible())
    return [text for text in set(texts) if text.get_text().strip() and ticks.get(text, True)]


def test_benchmarks_are_panels_in_the_users_look_and_no_labels_collide():
    splits = [{}, {"init_cls": 4, "increment": 1}, {"image_size": 6, "label_noise": 0.1}]
    for split, (number, learner) in itertools.product(
        splits, enumerate(["replay", "icarl", "wa", "der", "joint"])
    ):
        fake(tiny(learner, **split), 40 + number / 9, 41, work=1 + number % 2)
    Path("mine.mplstyle").write_text(
        "axes.prop_cycle: cycler(color=['red', 'lime'])\naxes.grid: False", "utf-8-sig"
    )
    look = {"style": "mine.mplstyle", "font": "serif", "colours": {"WA": "#123456"}, "stress": "WA"}
    long_name = {"DER": "Dynamically expandable representation, without pruning"}
    figures = flad.report(formats="png", ylabel="Accuracy $ (%)", names=long_name, **look).figures
    panels = figures["accuracy-on-each-benchmark"].axes
    assert (
        sorted(panel.get_title()[:14] for panel in panels)[2] == "Digits B4 Inc1"
        and len(panels) == 3
    )
    for panel in panels:
        assert [to_hex(line.get_color()) for line in panel.lines[:3]] == [
            "#ff0000",
            "#00ff00",
            "#123456",
        ]
        assert panel.lines[2].get_linewidth() > panel.lines[0].get_linewidth()
        assert (
            panel.title.get_fontfamily() == ["serif"]
            and not panel.xaxis.get_gridlines()[0].get_visible()
        )
    assert panels[0].get_ylabel() == r"Accuracy \$ (%)"
    for name, figure in figures.items():
        figure.draw_without_rendering()
        boxes = [(text.get_text(), Text.get_window_extent(text)) for text in visible_texts(figure)]
        for (first, a), (second, b) in itertools.combinations(boxes, 2):
            assert not a.padded(-0.5).overlaps(b), (name, first, second)
        for text, box in boxes:
            assert figure.bbox.padded(1).count_contains(box.corners()) == 4, (name, text)


def test_the_heat_map_shows_the_mean_accuracy_matrix_and_titles_can_go():
    runs = [train(tiny(**MLP, seed=seed)) for seed in (1, 2)]
    figures = flad.report(formats="png", titles=False).figures
    shown = figures["digits-b0-inc2-accuracy-matrix"].axes[0].images[0].get_array()
    assert shown[2, 0] == pytest.approx(np.mean([run["accuracy_matrix"][2][0] for run in runs]))
    assert (
        shown.mask[0, 1]
        and not figures["digits-b0-inc2-accuracy-against-classes"].axes[0].get_title()
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"font": "No Such Font"}, "is not installed"),
        ({"colours": {"Replay": "reddish"}}, "is no colour"),
        ({"style": "missing.mplstyle"}, "missing.mplstyle"),
        ({"spred": "error"}, "spread"),
    ],
)
def test_a_look_that_cannot_be_had_is_refused(keys, message):
    fake(tiny(), 40)
    with pytest.raises(InputError, match=message):
        flad.report(**keys)
