"""predict, evaluate and export."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from collections import deque
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import cli, coloured_images, learner_of, tiny, train, write_images
from PIL import Image
from torch.nn import functional as F

import flad
from flad.runner import load as trained
from flad.runner import predict

MLP = {"convnet_type": "mlp", "hidden_sizes": [16]}


def colours(learner="replay", folder="own", output="runs", **changes):
    """Train on four colours. Six of d's ten test images have a's colour."""
    write_images(f"{folder}/train", "abcd", 12), write_images(f"{folder}/test", "abcd", 4, seed=1)
    write_images(f"{folder}/test/d", "x", 6, seed=2)
    settings = {"dataset": "folder", "data_path": str(folder), "image_size": 12, "shuffle": False}
    return train(tiny(learner, max_classes=None, **settings | changes), output)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A run that has learned the colours, and its test folder."""
    root = tmp_path_factory.mktemp("stored")
    results = colours("replay", root / "own", root / "runs", **MLP, epoch_scale=0.05, batch_size=8)
    return results, Path(results["folder"]), root / "own/test"


def table(answers, names):
    return torch.tensor([[answer["probabilities"][name] for name in names] for answer in answers])


def pixels_of(answers):
    return np.stack([np.array(Image.open(answer["image"])) for answer in answers])


def test_the_results_weigh_classes_equally_in_the_balanced_accuracy(stored):
    results = stored[0]
    for prefix in ("", "nme_"):
        assert results[f"{prefix}class_accuracy"] == [[100, 100], [100, 100, 100, 40]]
        assert (results[f"{prefix}balanced_acc"], results[f"{prefix}acc"]) == (85, 72.73)
        assert results[f"{prefix}balanced_aaa"] == 92.5


@pytest.mark.parametrize("learner", ["foster", "memo", "bic"])
def test_predict_evaluate_and_export_agree_with_the_run(learner, monkeypatch):
    """These learners have a head or a backbone of their own. PODNet's is tried as ONNX."""
    monkeypatch.setattr("flad.runner.evaluate.save_figure", Mock())
    results = colours(learner, epoch_scale=0.001, **({} if learner == "memo" else MLP))
    folder, names = results["folder"], results["class_names"]
    for classifier, prefix in (("nearest-mean", "nme_"), ("head", "")):
        answers = flad.predict(folder, "own/test", classifier=classifier)
        right = [Path(answer["image"]).parts[2] == answer["class"] for answer in answers]
        assert round(100 * np.mean(right), 2) == results[f"{prefix}acc"]
    found = flad.evaluate(folder)
    assert found["reproduced"] and found["now"]["top1"] == results["acc"]
    program = torch.export.load(flad.export(folder)).module()
    torch.testing.assert_close(program(torch.tensor(pixels_of(answers))), table(answers, names))


def test_the_nearest_mean_ignores_the_head(stored, monkeypatch):
    results, folder, test = stored
    learner = learner_of(results)
    learner.network.head.bias[1] = 1e4
    monkeypatch.setattr(trained.TrainedRun, "learner", learner)
    monkeypatch.setattr("flad.runner.evaluate.save_figure", Mock())
    for classifier, answer, worst in (("head", "b", 0), ("nearest-mean", "c", 40)):
        assert flad.predict(folder, test / "c/0.png", classifier=classifier)[0]["class"] == answer
        assert flad.evaluate(folder, classifier=classifier)["classes"][0]["accuracy"] == worst


def test_close_means_are_ranked_as_in_double_precision():
    centre = torch.rand(64)
    means, features = (F.normalize(centre + 1e-3 * torch.randn(n, 64)) for n in (30, 500))
    assert torch.equal(
        predict.nearest_mean_scores(features, means).argmax(1),
        torch.cdist(F.normalize(features.double()), means.double()).argmin(1),
    )


def test_predict_prints_a_table_or_every_probability(stored, capsys):
    _, folder, test = stored
    out = cli(capsys, "predict", folder, test / "a", test / "c/0.png", "--top", 2)[1]
    assert [(row.split()[1], len(row.split())) for row in out.splitlines()] == [
        *[("a", 5)] * 4,
        ("c", 5),
    ]
    out = cli(capsys, "predict", folder, test / "a", "--json", "--task", 0)[1]
    assert out == json.dumps(flad.predict(folder, test / "a", task=0), indent=2) + "\n"
    assert list(json.loads(out)[0]["probabilities"]) == ["a", "b"]


def test_predict_holds_no_more_for_more_images(stored):
    run, image = flad.load(stored[1]), stored[2] / "a/0.png"
    run.network.head = run.network.head.grown(300)
    run.learner.task = flad.Task(1, 2, 300)
    run.layout.class_names.extend(map(str, range(296)))
    run.layout.tasks[1] = run.learner.task

    def peak(count):
        tracemalloc.start()
        deque(predict.answers(run, [image] * count, "head", None), 0)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(500) < 1.5 * peak(128)


def test_predict_and_evaluate_compute_as_the_run_did(monkeypatch):
    folder = colours(**MLP, precision="fp32", deterministic=True)["folder"]
    monkeypatch.setattr(trained, "configured", spy := Mock(wraps=trained.configured))
    monkeypatch.setattr("flad.runner.evaluate.save_figure", Mock())
    flad.predict(folder, "own/test/a"), flad.evaluate(folder)
    assert [call.args[1::2] for call in spy.call_args_list] == [("fp32", True)] * 2


def test_evaluate_names_the_worst_class_first(stored, capsys):
    code, out, _ = cli(capsys, "evaluate", stored[1])
    assert code == 0 and out.split("taken for\n")[1].split()[:4] == ["d", "40.00", "10", "a"]
    counts = json.loads((stored[1] / "confusion-task-1.json").read_text())["counts"]
    assert counts == [[4, 0, 0, 0], [0, 4, 0, 0], [0, 0, 4, 0], [6, 0, 0, 4]]
    assert Image.open(stored[1] / "confusion-task-1.png").format == "PNG"


def test_evaluate_on_some_known_and_some_unknown_classes(stored, capsys, monkeypatch):
    monkeypatch.setattr("flad.runner.evaluate.save_figure", Mock())
    (
        write_images("other", "d", 6, first_label=3, size=20),
        write_images("other", ["b", "zebra"], 2, seed=1),
    )
    found = flad.evaluate(stored[1], on="other")
    assert found["unknown"] == ["zebra"] and found["now"]["class_accuracy"] == [None, 0, None, 100]
    assert (found["now"]["top1"], found["now"]["balanced_top1"]) == (75, 50)
    code, out, error = cli(capsys, "evaluate", stored[1], "--on", "other")
    assert (
        code == 0 and "2 image(s)" in error and "'zebra'" in error and "stored" not in out.split()
    )
    assert flad.evaluate(stored[1], on="other", task=0)["unknown"] == ["d", "zebra"]
    assert flad.evaluate(stored[1], on=stored[2].parent)["now"]["top1"] == stored[0]["acc"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_name_that_is_not_utf_8(capsys):
    name = os.fsdecode(b"caf\xe9")
    write_images(name, [name, "$tea_"], 5)
    config = tiny(**MLP, dataset="folder", data_path=name, max_classes=None)
    code, out, _ = cli(capsys, "evaluate", train(config)["folder"], "--on", name)
    assert code == 0 and "Worst of 2" in out


def test_onnx_gives_what_predict_gives_at_any_batch_size(stored, capsys):
    import onnxruntime

    runs = {"head": colours("podnet", epoch_scale=0.001), "nearest-mean": stored[0]}
    for classifier, results in runs.items():
        folder, names = results["folder"], results["class_names"]
        arguments = ["export", folder, "--output", "m.ONNX", "--classifier", classifier]
        assert cli(capsys, *arguments) == (0, "Wrote m.ONNX\n", "")
        session = onnxruntime.InferenceSession(Path("m.ONNX").read_bytes())
        answers = flad.predict(folder, "own/test", classifier=classifier)
        for count in (1, 2, 22):
            (found,) = session.run(["probabilities"], {"pixels": pixels_of(answers[:count])})
            np.testing.assert_allclose(found, table(answers[:count], names), atol=1e-5)
        metadata = json.loads(session.get_modelmeta().custom_metadata_map["metadata.json"])
        assert (metadata["class_names"], metadata["classifier"]) == (names, classifier)


def test_an_onnx_model_that_disagrees_is_not_written(stored, monkeypatch):
    session = Mock(run=Mock(return_value=[np.zeros((1, 4), np.float32)]))
    monkeypatch.setattr("onnxruntime.InferenceSession", Mock(return_value=session))
    monkeypatch.setattr("flad.runner.export._as_onnx", Mock(return_value=b""))
    with pytest.raises(flad.FladError, match="off by"):
        flad.export(stored[1], "m.onnx")
    assert not Path("m.onnx").exists()


def test_the_export_loads_without_the_project(stored, capsys):
    code, _, error = cli(capsys, "export", stored[1], "--output", "model.pt")
    assert code == 0 and "torch.export.load" in error
    np.save("c.npy", coloured_images(2, 1))
    script = (
        "import json, sys; sys.modules['flad'] = None\n"
        "import numpy, torch\n"
        "files = {'metadata.json': ''}\n"
        "model = torch.export.load(open('model.pt', 'rb'), extra_files=files).module()\n"
        "best = model(torch.tensor(numpy.load('c.npy'))).argmax()\n"
        "print(json.loads(files['metadata.json'])['class_names'][best])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "c"


def test_mistakes_are_explained(stored, capsys):
    _, folder, test = stored
    digits = train(tiny("finetune", **MLP, max_classes=2))["folder"]
    write_images("other", "xy", 4)
    shutil.copytree(test.parent, "edited")
    Image.new("RGB", (12, 12)).save("edited/test/a/0.png")
    for arguments, expected, message in [
        (["predict", folder.parent, test], 2, "one seed's folder"),
        (["predict", folder, "absent.png"], 2, "does not exist"),
        (["predict", folder, test, "--task", 7], 2, "It has: [0, 1]"),
        (["predict", digits, test, "--classifier", "nearest-mean"], 2, "keeps no exemplars"),
        (["evaluate", folder, "--on", "other"], 2, "knows none of the classes in other: 'x', 'y'"),
        (["evaluate", folder, "--data-path", "other"], 3, "lacks the classes 'a', 'b', 'c', 'd'"),
        (["evaluate", folder, "--data-path", "edited"], 3, "data has changed"),
        (["evaluate", digits, "--data-path", "other"], 2, "--on FOLDER"),
        (["export", folder, "--output", "m.tflite"], 2, "cannot write .tflite"),
        (["export", folder, "--output", "other"], 2, "is a folder"),
    ]:
        code, _, error = cli(capsys, *arguments)
        assert code == expected and message in error
    with pytest.raises(flad.InputError, match="head or nearest-mean"):
        flad.predict(folder, test, classifier="nme")


def test_evaluate_gives_its_figures_where_it_cannot_write(stored, monkeypatch, capsys):
    monkeypatch.setattr(Path, "replace", Mock(side_effect=PermissionError(13, "Permission denied")))
    code, out, error = cli(capsys, "evaluate", stored[1])
    assert code == 0 and "top1" in out and "confusion matrix is not saved" in error
