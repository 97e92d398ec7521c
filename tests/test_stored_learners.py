"""A run of every learner, and of each default that has changed since, stored in format 2.

Commit 506eccd wrote the archive, with what each run predicted then. Never regenerate it.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import DATA, final_state

import flad
from flad.runner.config.plugins import load_plugins

ARCHIVE = DATA / "learners-v2.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    EXPECTED = json.load(archive.extractfile("expected.json"))


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4 on
        archive.extractall(folder)
    return folder


@pytest.fixture(params=EXPECTED)
def stored(request, unpacked):
    """One case, moved here with its images."""
    case = EXPECTED[request.param]
    shutil.copytree(unpacked, ".", ignore=shutil.ignore_patterns("runs"), dirs_exist_ok=True)
    for folder in {case["folder"], EXPECTED["photos"]["folder"]}:
        shutil.copytree(unpacked / folder, folder)
        config = Path(folder, "config.json")
        config.write_text(config.read_text().replace("/tmp/stored", Path.cwd().as_posix()))
    if request.param == "extension":  # It has lost its run's plugin.
        load_plugins(["mini.py"])
    return case


def probabilities(folder, images):
    answers = flad.predict(folder, images, top=None, trust_plugins=True)
    return torch.tensor([[p for _, p in sorted(a["probabilities"].items())] for a in answers])


def assert_answers(folder, images, expected, tolerance):
    found = probabilities(folder, images)
    if Path(folder).parent.name.startswith(("acil", "ds-al")):
        found = (found.log() / 10).softmax(1)  # Their scores were not scaled then.
    torch.testing.assert_close(found, torch.tensor(expected), rtol=0, atol=tolerance)


def test_a_stored_run_predicts_extends_and_resumes_as_it_did(stored):
    folder, images = Path(stored["folder"]), stored["images"]
    assert_answers(folder, images, stored["probabilities"], 1e-4)
    # COIL's extension got no other old images than its exemplars, which this key now asks for.
    keys = {"centres_from_exemplars": True} if folder.parent.name.startswith("coil") else {}
    extension = flad.extend(
        folder, stored["added"], keys, output="more", trust_plugins=True, quiet=True
    )
    # Another processor rounds differently, and training carries that on.
    assert_answers(extension["folder"], images, stored["extended_probabilities"], 0.01)

    finished = flad.run(folder / "config.json", trust_plugins=True, quiet=True)
    assert Path(finished["folder"]) == folder and not finished["stale"]
    state = final_state(folder)["modules"]
    (folder / "results.json").unlink()
    max(folder.glob("checkpoints/task-*.pt")).unlink()
    resumed = flad.run(folder / "config.json", trust_plugins=True, quiet=True)
    assert Path(resumed["folder"]) == folder and not resumed["stale"]
    torch.testing.assert_close(final_state(folder)["modules"], state, rtol=0.01, atol=0.01)
