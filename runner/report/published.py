"""The papers' figures, for the groups that were run as the papers ran them."""

import csv
from collections import Counter
from functools import cache
from typing import Any, NamedTuple

from ...utils.files import PROJECT_ROOT, digest
from ..config import OBSERVER_KEYS, Config, without
from ..published.figures import CLASSIFIERS, TABLE_1, Published
from .cells import Quoted
from .columns import FIGURES, column_of
from .groups import Group
from .pivot import Entry, Pivot

ThesisRow = dict[str, str]
_INCIDENTAL = ("prefix", "precision", "compile")


def _rows(folder: str) -> list[ThesisRow]:
    with (PROJECT_ROOT / "exps" / folder / "published.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(line for line in file if not line.startswith("#")))


def _configs(folder: str, *presets: str) -> list[Config]:
    from ..sweep.definition import load_sweep

    paths = (PROJECT_ROOT / "exps" / folder / f"{preset}.json" for preset in presets)
    return [cell.config for path in paths for cell in load_sweep(path, [("seed", 0)]).cells]


def _thesis_signature(identity: dict[str, Any]) -> str:
    evaluation = without(identity.get("step_eval") or {}, "tasks")
    return digest([without(identity, *_INCIDENTAL, *OBSERVER_KEYS), evaluation])


@cache
def _thesis() -> dict[str, ThesisRow]:
    rows = {(r["angles"], r["optimizer"], r["base"]): r for r in _rows("stability")}
    cells = {}
    for config in _configs("stability", "sgd", "adam", "other_order"):
        angles = " ".join(f"{angle:g}" for angle in config.values()["angles"])
        cells[_thesis_signature(config.identity())] = rows[
            angles, config.optimizer.options.name, config.optimizer.options.base
        ]
    return cells


def table1_cell(group: Group) -> Published | None:
    rows = group.comparable if group.finished else []
    return next((row for row in rows if row.source == TABLE_1), None)


class PublishedFigure(NamedTuple):
    mean: float
    deviation: float | None
    row: Published


class PublishedFigures:
    """The published figure for each cell of the main table, if the report's options ask for them.

    Where several sources have one, that with the most cells of this table is taken.
    """

    def __init__(self, pivot: Pivot) -> None:
        asked = pivot.options.published and not pivot.tuning
        offers = {
            (entry, key): _figures(entry.group, key)
            for entry in pivot
            for key in (pivot.options.columns if asked else ())
        }
        counts = Counter(figure.row.source for figures in offers.values() for figure in figures)
        self._chosen = {
            place: max(figures, key=lambda figure: counts[figure.row.source])
            for place, figures in offers.items()
            if figures
        }
        self._entries = {entry for entry, _ in self._chosen}
        self._sources = list(dict.fromkeys(_citation(f.row) for f in self._chosen.values()))
        self._asked = asked

    def has(self, entry: Entry) -> bool:
        return entry in self._entries

    def figure(self, entry: Entry, key: str) -> PublishedFigure | None:
        return self._chosen.get((entry, key))

    def cell(self, entry: Entry, key: str) -> Quoted | None:
        if not (figure := self.figure(entry, key)):
            return None
        number = self._sources.index(_citation(figure.row)) + 1 if self._sources[1:] else None
        return Quoted(column_of(key), figure.mean, figure.deviation, number)

    def footer(self) -> str:
        numbered = [f"[{number}] {source}" for number, source in enumerate(self._sources, 1)]
        sources = "; ".join(numbered if self._sources[1:] else self._sources)
        return f"In parentheses, published figures: {sources}." if sources else ""

    def note(self) -> str:
        if not self._sources:
            none = (
                "No published figure is comparable with these runs. The command compare says why."
            )
            return none if self._asked else ""
        return f"{self.footer()} The command compare lists the settings that a source leaves open."


def _figures(group: Group, key: str) -> list[PublishedFigure]:
    return [
        PublishedFigure(mean, getattr(row, f"{figure}_std"), row)
        for row in group.comparable
        for figure in FIGURES
        if CLASSIFIERS[row.classifier or "head"] + figure == key
        and (mean := getattr(row, figure)) is not None
    ]


def _citation(row: Published) -> str:
    """Name a source, and how its figure may be other than a cell's mean."""
    details = [f"seed {row.seed}"] if row.seed is not None else []
    details += ["a mean over tasks"] if row.averaged == "tasks" else []
    return f"{row.source} ({', '.join(details)})" if details else row.source


def thesis_row(group: Group) -> ThesisRow | None:
    rotated = group.config["dataset"] == "rotated_mnist"
    return _thesis().get(_thesis_signature(group.identity)) if rotated else None
