"""The papers' figures, for the groups that were run as the papers ran them."""

import csv
from functools import cache
from typing import Any

from ...models import MemoryOptions
from ...utils.files import PROJECT_ROOT, digest
from ..config import OBSERVER_KEYS, Config, without
from ..sweep.definition import load_sweep
from .groups import Group

Row = dict[str, str]
_INCIDENTAL = ("prefix", "precision", "compile")


def _rows(folder: str) -> list[Row]:
    with (PROJECT_ROOT / "exps" / folder / "published.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(line for line in file if not line.startswith("#")))


def _configs(folder: str, *presets: str) -> list[Config]:
    paths = (PROJECT_ROOT / "exps" / folder / f"{preset}.json" for preset in presets)
    return [cell.config for path in paths for cell in load_sweep(path, [("seed", 0)]).cells]


def _table1_signature(identity: dict[str, Any]) -> str:
    # The paper states no memory budget, so every budget is a candidate for its cell.
    unstated = MemoryOptions.model_fields.keys() - {"batch_size"}
    return digest(without(identity, *_INCIDENTAL, *OBSERVER_KEYS, *unstated))


def _thesis_signature(identity: dict[str, Any]) -> str:
    evaluation = without(identity.get("step_eval") or {}, "tasks")
    return digest([without(identity, *_INCIDENTAL, *OBSERVER_KEYS), evaluation])


@cache
def _table1() -> dict[str, Row]:
    rows = {(r["learner"], r["optimizer"], r["dataset"], int(r["tasks"])): r for r in _rows("flad")}
    cells = {}
    for config in _configs("flad", "table1", "table1_literal"):
        tasks = len(
            config.split.tasks({"cifar10": 10, "cifar100": 100}.get(config.settings.dataset, 200))
        )
        names = config.settings.model_name, config.optimizer.options.name, config.settings.dataset
        cells[_table1_signature(config.identity())] = rows[*names, tasks]
    return cells


@cache
def _thesis() -> dict[str, Row]:
    rows = {(r["angles"], r["optimizer"], r["base"]): r for r in _rows("stability")}
    cells = {}
    for config in _configs("stability", "sgd", "adam", "other_order"):
        angles = " ".join(f"{angle:g}" for angle in config.values()["angles"])
        cells[_thesis_signature(config.identity())] = rows[
            angles, config.optimizer.options.name, config.optimizer.options.base
        ]
    return cells


def table1_cell(group: Group) -> Row | None:
    if group.config["dataset"] not in ("cifar10", "cifar100", "tinyimagenet"):
        return None
    row = _table1().get(_table1_signature(group.identity))
    # A partial copy of a data set has the same keys, but fewer tasks.
    return row if row and int(row["tasks"]) == group.runs[0].tasks else None


def thesis_row(group: Group) -> Row | None:
    rotated = group.config["dataset"] == "rotated_mnist"
    return _thesis().get(_thesis_signature(group.identity)) if rotated else None
