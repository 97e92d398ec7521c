"""The manual's commands and scripts, run from a wheel in a folder that has its own utils.py."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from helpers import ROOT, tiny, train, write_config

import flad
from flad.runner.sweep.definition import load_sweep

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def installed(tmp_path):
    """Runs Python with the unpacked wheel as its only `flad`."""
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    Path("utils.py").write_text("raise RuntimeError('the user\\'s own file was imported')")
    (entry_points,) = Path("site").glob("*.dist-info/entry_points.txt")
    module, function = re.search(r"flad = (.*):(.*)", entry_points.read_text()).groups()
    Path("main.py").write_text(
        f"import flad; from {module} import {function}\n"
        "assert 'site' in flad.__file__\n"
        f"if __name__ == '__main__': raise SystemExit({function}())"
    )

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return python


def test_the_walk_from_nothing_to_a_comparison_table(installed):
    page = "docs/extending.md"
    Path("compare.json").write_text(blocks(page, "json")[0])
    for line in "".join(blocks(page, "sh")).splitlines():
        installed(*shlex.split(line)[1:])
    assert blocks(page, "python")[0] in Path("mine/anchor.py").read_text()
    table = Path("runs/compare/report.md").read_text()
    assert re.search(r"\| anchor \| sam \|.*n=2", table) and re.search(
        r"\| icarl \| sgd \|.*n=2", table
    )


def test_the_wheel_carries_the_kernels_sources(installed):
    sources = {path.name for path in (ROOT / "convs/kernels/cpu").iterdir() if path.is_file()}
    assert "conv.cpp" in sources and sources == set(os.listdir("site/flad/convs/kernels/cpu"))


def test_a_file_dropped_into_models_is_a_learner(installed):
    installed("main.py", "new", "learner", "dropped", "--output", "new")
    shutil.move("new/dropped.py", "site/flad/models")
    assert "Acc" in installed("main.py", "--config", write_config(tiny("dropped", strength=2)))


@pytest.mark.parametrize(
    "script", sorted((ROOT / "docs/examples").glob("*.py")), ids=lambda p: p.stem
)
def test_example_scripts_learn(script, installed):
    assert float(installed(str(script)).split("Final accuracy:")[1]) > 80


def test_the_example_optimizer_trains():
    Path("rule.py").write_text("import flad\n" + blocks("docs/extending.md", "python")[1])
    try:
        results = train(tiny(plugins=["rule.py"], optimizer="half_sam", max_classes=2))
    finally:
        flad.optimizers.RULES.pop("half_sam")
    assert results["nme_top1"][0] > 80 and results["phases"][0]["forward_passes"] == 8


def test_the_quickstart_passes_85_percent():
    results = flad.run("exps/quickstart.json", quiet=True)
    assert len(results["top1"]) == 5 and results["acc"] > 85
    assert all(0 < phase["sharp_epochs"] < phase["epochs"] for phase in results["phases"])


def test_the_example_sweep_is_valid():
    Path("example.json").write_text(blocks("docs/sweeps.md", "json")[0])
    assert len(load_sweep("example.json").cells) == 24


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_presets_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", text):
        assert (page.parent / target).exists(), target
    for preset in re.findall(r"exps/[\w/]+\.json", text):
        assert (ROOT / preset).exists(), preset


def test_requirements_match_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (ROOT / "requirements.txt").read_text().split() == project["dependencies"]
