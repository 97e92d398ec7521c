"""Describing the interface, so that it can be compared with a release's.

`python tests/released.py FILE`, in a checkout of a release, writes that release's description.
"""

import argparse
import ast
import importlib
import inspect
import json
import re
import sys
from pathlib import Path
from unittest.mock import patch

from pydantic import BaseModel

import flad
from flad.runner.commands import main
from flad.runner.config import load_config
from flad.runner.folder import folder_name
from flad.runner.sweep.definition import load_sweep
from flad.utils.files import PROJECT_ROOT, digest
from flad.utils.options import default_values

FOLDERS = ("analysis", "convs", "models", "optimizers", "runner", "utils")


def public_names(path):
    """The names that a module defines, or lists in `__all__`."""
    names = []
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            own = [n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)]
            names += ast.literal_eval(node.value) if own == ["__all__"] else own
    return [name for name in names if not name.startswith("_")]


def plain(value):
    return re.sub(r" at 0x\w+|Posix|Windows", "", repr(value))


def parameters(function):
    """Each parameter as NAME or NAME=DEFAULT, marked with * unless it can go by position."""
    return [
        "*" * (p.kind > p.POSITIONAL_OR_KEYWORD)
        + p.name
        + ("" if p.default is p.empty else f"={plain(p.default)}")
        for p in inspect.signature(function).parameters.values()
    ]


def describe(value):
    """A function's parameters, a class's members and defaults, or else None."""
    if not callable(value) or not str(getattr(value, "__module__", "")).startswith("flad"):
        return None
    if not inspect.isclass(value):
        return parameters(value)
    members = {
        name: describe(getattr(value, name))
        for parent in value.__mro__
        if parent.__module__.startswith("flad")
        for name in vars(parent)
        if not name.startswith(("_", "model_")) or name in ("__init__", "__new__", "__call__")
    }
    if issubclass(value, BaseModel):
        for recipe in ("pycil", "cflat"):
            members[f"{recipe} defaults"] = {
                key: plain(default) for key, default in default_values(value, recipe).items()
            }
    return members


def flags():
    """Each command's arguments, with their defaults."""
    with patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.return_value = argparse.Namespace(command=lambda _: 0)
        main(["list"])
    (commands,) = (a for a in parse.call_args[0][0]._actions if isinstance(a.choices, dict))
    return {
        command: {
            flag: plain(action.default)
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for command, parser in commands.choices.items()
    }


def folders(preset):
    """The folder of a preset's run, or a hash of all the folders of its sweep."""
    text = (PROJECT_ROOT / preset).read_text()
    if re.search(r'"axes"|table1.json|adam.json', text):
        return digest(sorted(cell.folder.as_posix() for cell in load_sweep(preset).cells))
    return folder_name(load_config(preset)).as_posix()


def interface():
    names = {"flad": {name: describe(getattr(flad, name)) for name in flad.__all__}}
    for path in sorted(p for folder in FOLDERS for p in (PROJECT_ROOT / folder).rglob("*.py")):
        steps = path.relative_to(PROJECT_ROOT).with_suffix("").parts
        module = importlib.import_module(".".join(["flad", *steps]).removesuffix(".__init__"))
        names[module.__name__] = {n: describe(getattr(module, n)) for n in public_names(path)}
    presets = [
        path.relative_to(PROJECT_ROOT).as_posix()
        for path in sorted((PROJECT_ROOT / "exps").rglob("*.json"))
        if re.search('"model_name"|"axes"|table1|adam.json', path.read_text())
        and path.stem != "schema"
    ]
    return {"names": names, "flags": flags(), "folders": {p: folders(p) for p in presets}}


if __name__ == "__main__":
    sections = [
        f'"{title}": {{\n'
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for title, entries in interface().items()
    ]
    Path(sys.argv[1]).write_text("{" + ",\n".join(sections) + "}\n")
