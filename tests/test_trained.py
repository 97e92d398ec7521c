"""predict, evaluate, export and extend."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SIX, cli, coloured_images, learner_of, start_process, tiny, train, write_images
from PIL import Image


def colours(learner="replay", **changes):
    write_images("own/train", "abcd", 12), write_images("own/test", "abcd", 4, seed=1)
    settings = {"dataset": "folder", "data_path": "own", "image_size": 12, "max_classes": None}
    return train(tiny(learner, **settings | {"epoch_scale": 0.04, "batch_size": 8} | changes))


@pytest.mark.parametrize("learner", [*SIX, "bic"])
def test_predict_evaluate_and_export_agree_with_the_run(learner, capsys):
    results = colours(learner, epoch_scale=0.02)
    folder = Path(results["folder"])
    answers = json.loads(cli(capsys, "predict", folder, "own/test", "--json")[1])
    right = [Path(answer["image"]).parent.name == answer["class"] for answer in answers]
    assert round(100 * np.mean(right), 2) == results["acc"]
    early = json.loads(cli(capsys, "predict", folder, "own/test/a/0.png", "--json", "--task", 0)[1])
    assert sorted(early[0]["probabilities"]) == sorted(results["class_names"][:2])

    assert cli(capsys, "evaluate", folder)[0] == 0
    counts = np.array(json.loads((folder / "confusion-task-1.json").read_text())["counts"])
    assert counts.trace() == sum(right) and (folder / "confusion-task-1.png").exists()

    assert cli(capsys, "export", folder)[0] == 0
    program = torch.export.load(folder / "model.pt2").module()
    exported = program(torch.tensor(coloured_images(0, 4, seed=1)))
    expected = [[a["probabilities"][name] for name in results["class_names"]] for a in answers[:4]]
    torch.testing.assert_close(exported, torch.tensor(expected))


def test_fresh_processes_predict_and_load_the_export_without_the_project(capsys):
    results = colours("memo")
    cli(capsys, "export", results["folder"], "--output", "model.pt2")
    shutil.move("own/test/c/0.png", "c.png"), shutil.rmtree("own")
    assert (
        start_process("predict", results["folder"], "c.png")
        .communicate()[0]
        .splitlines()[-1]
        .split()[1]
        == "c"
    )
    script = (
        "import json, sys; sys.modules['flad'] = None\n"
        "import numpy, torch; from PIL import Image\n"
        "files = {'metadata.json': ''}\n"
        "model = torch.export.load('model.pt2', extra_files=files).module()\n"
        "best = model(torch.tensor(numpy.array(Image.open('c.png')))[None]).argmax()\n"
        "print(json.loads(files['metadata.json'])['class_names'][best])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "c"


def test_mistakes_are_explained(capsys):
    folder = Path(colours(epoch_scale=0.001)["folder"])
    for arguments, message in [
        (["predict", folder.parent, "own"], "one seed's folder"),
        (["predict", folder, "absent.png"], "does not exist"),
        (["predict", folder, "own", "--task", 7], "It has: [0, 1]"),
        (["extend", folder, "--data-path", "own"], "already knows"),
    ]:
        code, _, error = cli(capsys, *arguments)
        assert code == 2 and message in error
    Image.new("RGB", (12, 12)).save("own/test/a/0.png")
    assert "data has changed" in cli(capsys, "evaluate", folder)[2]


def extension(capsys, parent, names, first_label):
    before = set(Path("runs").glob("*/seed-*"))
    path = write_images(f"new-{names}", names, 15, first_label, size=20)
    assert cli(capsys, "extend", parent, "--data-path", path)[0] == 0
    shutil.rmtree(path)
    (folder,) = set(Path("runs").glob("*/seed-*")) - before
    return json.loads((folder / "results.json").read_text()) | {"folder": str(folder)}


@pytest.mark.parametrize("learner", SIX)
def test_extend_learns_new_classes_without_the_old_images(learner, capsys):
    parent = colours(learner)
    shutil.rmtree("own")
    child = extension(capsys, parent["folder"], "ef", 4)
    assert child["class_names"] == [*parent["class_names"], "e", "f"]
    assert child["top1"][:2] == parent["top1"] and min(child["nme_accuracy_matrix"][2]) > 80
    assert child["phases"][len(parent["phases"])]["images"] == 24 + (
        16 if learner == "foster" else 24
    )


def test_an_extension_of_a_built_in_set_can_be_extended_again(capsys):
    parent = train(tiny("memo"))
    grandchild = extension(capsys, extension(capsys, parent["folder"], "ef", 4)["folder"], "g", 6)
    assert grandchild["classes_seen"] == [2, 4, 6, 8, 9]
    first, last = (learner_of(run).network.backbone.branches[2] for run in (parent, grandchild))
    torch.testing.assert_close(first.state_dict(), last.state_dict(), rtol=0, atol=0)


def test_a_streamed_run_carries_its_exemplars_files(capsys):
    parent = colours(stream=True, num_workers=0)
    shutil.rmtree("own/train")
    assert min(extension(capsys, parent["folder"], "ef", 4)["nme_accuracy_matrix"][2]) > 80
