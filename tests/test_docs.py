"""The manual's commands and scripts, run from a wheel in a folder that has its own utils.py."""

import copy
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import results_page
from hatchling.builders.wheel import WheelBuilder
from helpers import ROOT, tiny, train, write_config, write_images
from PIL import Image
from processes import POSIX

import flad
from flad.runner.scaffold import new_learner, new_optimizer
from flad.runner.sweep.definition import load_sweep

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture(scope="session")
def unpacked_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def installed(unpacked_wheel, tmp_path):
    """Runs commands and scripts in one fresh Python, with the unpacked wheel as its only `flad`."""
    shutil.copytree(unpacked_wheel, "site")
    Path("utils.py").write_text("raise RuntimeError('the user\\'s own file was imported')")
    (entry_points,) = Path("site").glob("*.dist-info/entry_points.txt")
    module, function = re.search(r"flad = (.*):(.*)", entry_points.read_text()).groups()
    Path("main.py").write_text(f"""
import json, runpy, sys, flad
from {module} import {function}
assert "site" in flad.__file__
if __name__ == "__main__":
    for words in json.loads(sys.argv[1]):
        if words[0].endswith(".py"):
            runpy.run_path(words[0], run_name="example")
        else:
            assert {function}(words) == 0, words
""")

    def python(*commands):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        command = [sys.executable, "main.py", json.dumps(commands)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return python


def test_the_manuals_walk_its_examples_and_a_file_dropped_into_models(installed):
    page = "docs/extending.md"
    Path("compare.json").write_text(blocks(page, "json")[0])
    commands = [shlex.split(line)[2:] for line in "".join(blocks(page, "sh")).splitlines()]
    commands.pop()  # The contract's own tests check the new rule.
    small = ["--set", "convnet_type=mlp", "--set", "max_classes=4"]
    shorter = {"check": small, "--config": small, "sweep": small, "report": ["--formats", "none"]}
    shutil.move(new_learner("dropped", Path("new"))[0], "site/flad/models")
    out = installed(
        *(command + shorter.get(command[0], []) for command in commands),
        ["--config", write_config(tiny("dropped", strength=2, max_classes=4))],
        *([str(path)] for path in sorted((ROOT / "docs/examples").glob("*.py"))),
    )
    assert out.count("ok  ") == 7 and "dropped on digits" in out
    accuracies = [float(found) for found in re.findall(r"Final accuracy: *(\S+)", out)]
    assert len(accuracies) == 2 and min(accuracies) > 80
    for name in ("anchor", "lazy"):
        assert any(block in Path(f"mine/{name}.py").read_text() for block in blocks(page, "python"))
    table = Path("runs/compare/report.md").read_text()
    assert re.search(r"\| anchor \| SAM \|.*n=2", table)
    assert re.search(r"\| iCaRL \| SGD \|.*n=2", table)


def test_the_wheel_carries_the_kernels_sources(unpacked_wheel):
    sources = {path.name for path in (ROOT / "convs/kernels/cpu").iterdir() if path.is_file()}
    assert "conv.cpp" in sources
    assert sources == set(os.listdir(unpacked_wheel / "flad/convs/kernels/cpu"))


def test_the_example_optimizer_takes_the_passes_of_its_formula():
    settings = new_optimizer("lazy")[1]
    overrides = {"max_classes": 2, "train_per_class": 32, "steps": 30, "epoch_scale": 1}
    results = flad.run(settings, overrides | {"init_lr": 0.02}, quiet=True)
    assert results["top1"][0] > 90 and results["phases"][0]["forward_passes"] == 45


@pytest.mark.parametrize("path", results_page.PAGES, ids=lambda path: path.name)
def test_the_results_page_and_the_readme_show_the_records(path):
    page = path.read_text("utf-8")
    assert results_page.rewritten(page) == page, "Run `make results`."


def test_the_results_page_compares_times_on_one_processor_only():
    sgd = results_page.row(results_page.RULES, "SGD")
    slower = copy.deepcopy(sgd)
    for results in slower.finished.values():
        for phase in results["phases"]:
            phase["processor_seconds"] *= 3
    assert results_page.time_ratio(slower, sgd) == "3.00"
    results["hardware"]["name"] = "Another processor"
    assert results_page.time_ratio(slower, sgd) == ""


def test_the_quickstart_learns_all_digits_from_a_ninth_of_its_images():
    fewer = {"train_per_class": 16, "memory_size": 48, "batch_size": 32}
    results = flad.run("exps/quickstart.json", fewer, quiet=True)
    assert len(results["top1"]) == 5 and results["acc"] > 70  # A guess scores 10.
    assert all(0 < phase["sharp_epochs"] < phase["epochs"] for phase in results["phases"])


def test_the_example_sweep_is_valid():
    Path("example.json").write_text(blocks("docs/sweeps.md", "json")[0])
    assert len(load_sweep("example.json").cells) == 24


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_presets_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", text):
        assert (page.parent / target).exists(), target
    for target, anchor in re.findall(r"\]\(([\w/.-]*)#([^)]+)\)", text):
        titles = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles], (
            anchor
        )
    for preset in re.findall(r"exps/[\w/]+\.jsonl?", text):
        assert (ROOT / preset).exists(), preset


def test_requirements_match_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (ROOT / "requirements.txt").read_text().split() == project["dependencies"]


def test_the_api_reference_is_that_of_the_source():
    page = runpy.run_path(ROOT / "docs/api_page.py")["page"]()
    assert page == (ROOT / "docs/api.md").read_text("utf-8"), "Run `make reference`."
    assert "distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor" in page


def test_the_manual_shows_every_public_name():
    texts = (page.read_text() for page in PAGES if page.name != "api.md")
    words = set(re.findall(r"\w+", " ".join(texts)))
    assert set(flad.__all__) <= words


def test_every_other_command_of_the_manual_runs_outside_a_checkout(installed):
    """Training is cut down to a dry run, and each placeholder is a small folder of runs."""
    own_tests = ("tutorial.md", "extending.md")
    lines = [
        line
        for page in PAGES
        if page.name not in own_tests
        for block in blocks(page, "sh")
        for line in block.splitlines()
    ]
    commands = [
        shlex.split(line, comments=True)[2:] for line in lines if line.startswith("python main.py")
    ]
    for folder, names in (
        ("photos", "abcd"),
        ("labelled_photos", "ab"),
        ("new_photos", "ef"),
        ("more_photos", "gh"),
    ):
        write_images(folder, names, 6, seed=len(folder))
    for name in ("photo.jpg", "new_photo.jpg"):
        Image.open("photos/a/0.png").save(name)
    keys = {
        "dataset": "folder",
        "data_path": "photos",
        "image_size": 8,
        "max_classes": 4,
        "convnet_type": "mlp",
        "hidden_sizes": [4],
    }
    runs = [
        train(tiny(learner, **keys), "runs/table1")["folder"] for learner in ("icarl", "replay")
    ]
    longer = train(tiny(convnet_type="mlp", hidden_sizes=[4]), "digits")["folder"]
    for name in ("laptop.jsonl", "cluster.jsonl", "first.jsonl"):
        shutil.copy(ROOT / "exps/flad/measured/table1.jsonl", name)
    shutil.copytree(ROOT / "tests/data/logs", "logs")
    stand_ins = {"RUN": runs[0], "RUN1": runs[0], "RUN2": runs[1], "NAME": "mine"}
    stand_ins |= dict.fromkeys(["runs/table1_digits", "runs/lambda-final"], "runs/table1")
    shorter = {
        "--config": ["--dry-run"],
        "sweep": ["--write-configs", "configs", "--overwrite"],
        "report": ["--formats", "none", "--overwrite"],
        "analyze": ["--set", "resolution=3", "--set", "lanczos_steps=3", "--overwrite"],
        "extend": ["--output", "extended"],
    }
    ready = [
        [longer if w == "RUN" and "--task" in words else stand_ins.get(w, w) for w in words]
        + shorter.get(words[0], [])
        for words in commands
        if words[0] not in ("rerun", "check")  # The tutorial's and the port's tests have them.
        if POSIX or "slurm" not in words
    ]
    assert len(ready) > 35 and "init_epoch = 200" in installed(*ready)
