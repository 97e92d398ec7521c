"""What the toolbox's files import, and when."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path, PurePosixPath

from helpers import ROOT, tiny, train

import flad
from flad.models import LEARNERS
from flad.optimizers import RULES, Passes
from flad.optimizers.periodic import Periodic
from flad.runner.config import labels
from flad.runner.published import settings
from flad.runner.report import columns


def imported_files(file):
    """Yield the files that one imports when it loads, or for a type checker."""
    statements = list(ast.parse(flad._sources[file]).body)
    statements += [inner for each in statements if isinstance(each, ast.If) for inner in each.body]
    for node in statements:
        if isinstance(node, ast.ImportFrom) and node.level:
            home = (
                PurePosixPath(file)
                .parents[node.level - 1]
                .joinpath(*(node.module or "").split("."))
            )
            for alias in node.names:
                places = f"{home / alias.name}.py", f"{home}.py", f"{home}/__init__.py"
                yield next((place for place in places if place in flad._sources), "flad.py")


def test_imports_form_no_cycle():
    """Not even for their types."""
    graph = {file: set(imported_files(file)) for file in flad._sources if file.endswith(".py")}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("models/core/step.py") < order.index("runner/training/loop.py")


def test_a_run_imports_its_own_learner_and_no_rare_feature():
    script = f"""
import sys, flad
flad.run({tiny("wa", convnet_type="mlp", max_classes=2)!r}, quiet=True)
print(*sys.modules)
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    modules = {name for name in done.stdout.split() if name.startswith("flad.")}
    assert {name for name in modules if name.rpartition(".")[0] == "flad.models"} == {
        *("flad.models.core", "flad.models.parts", "flad.models.wa"),
    }
    rare = ("extension", "heartbeat", "ema", "report", "sweep")
    assert not [name for name in modules if name.endswith(tuple(f".{word}" for word in rare))]


def test_a_file_counts_as_it_was_when_it_was_imported():
    copy = Path("copy")
    for folder in ("analysis", "convs", "models", "optimizers", "runner", "utils"):
        shutil.copytree(ROOT / folder, copy / folder)
    shutil.copy(ROOT / "flad.py", copy)
    script = (
        "import flad, pathlib; file = pathlib.Path('utils/errors.py');"
        "file.write_bytes(file.read_bytes() + b'EDITED = 1');"
        "import flad.utils.errors as errors;"
        "assert errors.EDITED and flad._sources['utils/errors.py'].endswith(b'EDITED = 1')"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=copy).returncode == 0


def test_reading_results_imports_no_torch():
    train(tiny(convnet_type="mlp", max_classes=4, optimizer={"name": "flad", "period": 2}))
    script = """
import sys
from flad.runner.commands import main
sources = "runs", "exps/flad/measured/full_size.jsonl"
assert not any(main(["status", source]) for source in sources)
assert not main(["report", *sources, "--formats", "none", "--published"])
assert not main(["compare", *sources])
assert not {"torch", "sklearn", "scipy.stats"} & sys.modules.keys()
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"FLAD paper, Table 1: within the published spread" in done.stdout


def test_what_reports_know_without_torch_is_what_the_registries_say():
    assert {*labels.PERIODIC_RULES} == {
        n for n, rule in RULES.items() if issubclass(rule, Periodic)
    }
    assert {*labels.UPPER_BOUNDS} == {n for n, learner in LEARNERS.items() if learner.upper_bound}
    phases = [{"backward_passes": 7, "hessian_products": 3}]
    assert columns.value("passes", {"phases": phases}) == Passes(7, 3).cost
    assert settings.TABLE.read_text("utf-8") == settings.table_text(), "run: make reference"


def test_no_file_is_read_or_written_in_the_systems_own_encoding():
    """On Windows that is no UTF-8."""
    places = {"read_text": 0, "write_text": 1}
    for file, source in flad._sources.items():
        calls = ast.walk(ast.parse(source)) if file.endswith(".py") else ()
        for call in (node for node in calls if isinstance(node, ast.Call)):
            name, text = getattr(call.func, "attr", None), ast.unparse(call)
            if "encoding=" in text or "Image.open" in text:
                continue
            if name in places:
                assert len(call.args) > places[name], f"{file}: {text}"
            elif name == "open" or text.startswith("open("):
                assert re.search("'[rwax]b'|tarfile|zipfile|gzip|^(os|archive)[.]open", text), (
                    f"{file}: {text}"
                )
