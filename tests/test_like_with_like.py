"""Figures stand beside each other only if they were measured alike, and as their names say."""

import json
from pathlib import Path

import pytest
import torch
from helpers import tiny, train, write_images
from torch import nn

import flad
from flad.optimizers import create_optimizer
from flad.runner.store.runs import find_runs

ER = {"model_name": "er", "dataset": "digits", "convnet_type": "mlp", "hidden_sizes": [8]}
ER |= {"single_pass": True, "train_per_class": 12, "test_per_class": 4, "batch_size": 6}


def verdict(row, columns):
    Path("theirs.csv").write_text(f"method,source,acc,{columns}\ner,Theirs,50,{row}\n")
    found = flad.compare("runs", published="theirs.csv", overwrite=True).comparisons
    return next(each for each in found if each.published.source == "Theirs").match.departures


@pytest.mark.parametrize(
    ("keys", "columns", "fitting", "other"),
    [
        ({"increment": 2}, "tasks", "5", "10"),
        ({"increment": 2}, "curve", "90 80 70 60 50", "95 90 85 80 75 70 65 60 55 50"),
        ({"increment": 2}, "init_cls", "2", "4"),
        ({"dataset": "rotated_digits"}, "tasks", "3", "20"),
    ],
)
def test_a_source_with_other_tasks_is_not_comparable(keys, columns, fitting, other, monkeypatch):
    monkeypatch.setattr("flad.runner.compare.curve_drawings", lambda _: [])
    train(ER | keys)
    assert not any("the split" in text for text in verdict(fitting, columns))
    assert any("the split" in text for text in verdict(other, columns))


def test_a_quote_goes_with_the_tasks_that_the_run_really_has():
    train(ER | {"task_sizes": [6, 2, 2]})
    Path("quotes.csv").write_text(
        "method,benchmark,acc,source\nA,Digits B0 Inc10,11,S\nB,Digits B6 Inc2,22,S\n"
    )
    table = flad.report("runs", quote="quotes.csv", formats="none").table
    assert [cell["mean"] for cell in table if cell["marks"] == "quoted"] == [22]


def test_areas_under_curves_of_unlike_spacing_are_not_ranked():
    for every in (6, 60):
        train(ER | {"increment": 2, "anytime_every": every})
    text = flad.report("runs", columns="anytime_auc", formats="none").files[0].read_text()
    main_table = text.split("\n## ")[1]
    assert "tested every 60 images" in main_table and "**" not in main_table


@pytest.mark.parametrize(
    ("learner", "has_curve"), [("ssiat", False), ("cofima", False), ("l2p", True)]
)
def test_a_head_that_is_fitted_after_the_pass_has_no_anytime_curve(learner, has_curve):
    assert ("anytime_auc" in train(tiny(learner, single_pass=True, max_classes=4))) == has_curve


def test_epochs_go_by_within_a_single_pass():
    places = []

    @flad.register_learner("mine")
    class Mine(flad.Learner):
        def phases(self):
            def note(step):
                places.append((step.epoch, step.epochs, step.number))

            schedule = flad.Schedule(2, 0.1, 0.0, 5)
            return [flad.Phase("main", schedule, self.network, before_step=note)]

    train(ER | {"model_name": "mine", "increment": 2, "max_classes": 2})
    assert places == [(0, 2, 0), (0, 2, 1), (0, 2, 2), (1, 2, 0), (1, 2, 1)]


@pytest.mark.parametrize("learner", ["acil", "ds-al"])
def test_a_regression_that_is_always_right_gives_high_probabilities(learner):
    write_images("photos", "abcd", 10)
    keys = {"dataset": "folder", "data_path": "photos", "image_size": 8, "max_classes": 4}
    results = train(tiny(learner, convnet_type="mlp", hidden_sizes=[32], init_epochs=0, **keys))
    answers = flad.predict(results["folder"], "photos")
    assert results["acc"] == 100 and min(answer["probability"] for answer in answers) > 0.8


def test_asam_scales_a_matrix_whatever_it_is_called():
    def stepped(name):
        model = nn.Module()
        model.register_parameter(name, matrix := nn.Parameter(torch.tensor([[3.0, 0.1]])))
        create_optimizer("asam", model, lr=0.1).step(lambda: matrix.pow(4).sum())
        return matrix.detach()

    assert torch.equal(stepped("down"), stepped("weight"))


@pytest.mark.parametrize(
    ("keys", "stored", "reason"),
    [
        ({"model_name": "coil", "buffer_size": None}, {}, "stayed in the first epoch"),
        ({}, {"test_images_in_training": 3}, "tested on training images"),
        ({}, {"per_image_top1": [50, 50]}, "sorted by class"),
    ],
)
def test_figures_that_an_earlier_release_got_wrong_are_stale(keys, stored, reason):
    config = {key: value for key, value in (ER | keys).items() if value is not None}
    path = Path(train(config | {"increment": 5})["folder"], "results.json")
    assert [run.state for run in find_runs("runs")] == ["finished"]
    results = json.loads(path.read_text())
    path.write_text(json.dumps(results | stored | {"versions": {"flad": "0.3.0"}}))
    (run,) = find_runs("runs")
    assert run.state == "stale" and reason in run.detail
