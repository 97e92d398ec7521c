"""No two of the toolbox's files import each other, not even for their types."""

import ast
import graphlib
from pathlib import PurePosixPath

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
