"""No two of the toolbox's files import each other, not even for their types."""

import ast
import graphlib
import os
import shutil
import subprocess
import sys
from pathlib import Path, PurePosixPath

from helpers import ROOT, tiny

import flad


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
