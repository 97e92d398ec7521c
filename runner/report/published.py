"""The papers' figures, for the groups that were run as the papers ran them."""

import csv
from functools import cache
from typing import Any

from ...utils.files import PROJECT_ROOT, digest
from ..config import OBSERVER_KEYS, Config, without
from ..published.figures import TABLE_1, Published, bundled
from ..published.matching import counterparts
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


def _thesis_signature(identity: dict[str, Any]) -> str:
    evaluation = without(identity.get("step_eval") or {}, "tasks")
    return digest([without(identity, *_INCIDENTAL, *OBSERVER_KEYS), evaluation])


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


def table1_cell(group: Group) -> Published | None:
    if not group.finished:
        return None
    rows = (row for row in bundled() if row.source == TABLE_1)
    matches = counterparts(group.setting(group.finished), rows)
    return next((match.row for match in matches if not match.departures), None)


def thesis_row(group: Group) -> Row | None:
    rotated = group.config["dataset"] == "rotated_mnist"
    return _thesis().get(_thesis_signature(group.identity)) if rotated else None
