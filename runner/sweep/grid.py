"""Resolving every point on a sweep's axes to its runs."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...utils.config_files import Values, merge
from ...utils.errors import InputError, UnknownKeyError
from ...utils.files import digest
from ..config import SEED_KEYS, Config, without
from ..config.labels import as_text, flatten
from ..config.layers import full_key, merged, respelled
from ..config.resolution import resolve
from ..config.settings import Machine
from ..store.folder import folder_name
from .cell import ABSENT, Cell, RunSettings, describe
from .file import Override, SweepFile

MAX_RUNS = 100_000


class Grid:
    """The runs of a sweep file, under the overrides `last` from the command line."""

    def __init__(self, file: SweepFile, last: Sequence[tuple[str, Any]] = ()) -> None:
        self._file = file
        self._last = [{key: value} for key, value in last]
        #: The conditions of the file's overrides that some run has met, as (key, value's text).
        self.met: set[tuple[str, str]] = set()
        self.cells = self._distinct_cells()

    def _distinct_cells(self) -> list[Cell]:
        points = math.prod(map(len, self._file.axes.values()))
        seeds = merged([*self._file.base, *self._last]).get("seed")
        repeats = len(seeds) if isinstance(seeds, list) and "seed" not in self._file.axes else 1
        if not points or points * repeats > MAX_RUNS:
            raise InputError(f"axes: each needs a value, and together at most {MAX_RUNS:,} runs.")
        context = self._context()
        cells: dict[Path, Cell] = {}
        for place in self._places():
            for cell in self._cells_at(place):
                first = cells.setdefault(cell.folder, replace(cell, context=context))
                if first.settings.get("data_path") != cell.settings.get("data_path"):
                    raise InputError("data_path: give runs that differ only in it a prefix each.")
        if not cells:
            raise InputError("chosen: no combination of the axes has these values.")
        return list(cells.values())

    def _places(self) -> Iterator[Values]:
        axes, chosen = self._file.axes, self._file.chosen
        for point in itertools.product(*axes.values()):
            place = dict(zip(axes, point, strict=True))
            if not chosen or any(place == place | each.when | each.use for each in chosen):
                yield place

    def _context(self) -> str:
        incidental = (*Machine.model_fields, *SEED_KEYS, "data_path")
        keys = [without(merged(layers), *incidental) for layers in (self._file.base, self._last)]
        overrides = [override.model_dump() for override in self._file.overrides]
        return digest(json.dumps([keys, overrides], default=str))

    def _cells_at(self, place: Values) -> Iterator[Cell]:
        try:
            point, problem = _Point(self._file, place, self._last), None
        except InputError as error:
            try:
                point, problem = _Point(self._file, place, []), str(error)
            except InputError:
                raise InputError(f"In the run {describe(place)}: {error}") from None
        self.met |= point.met
        # A chosen value belongs to its case, and is nothing to compare along.
        settled = [axis for choice in self._file.chosen for axis in choice.use]
        labels, seeds = without(point.labels(), *settled), point.config.seeds
        for seed in seeds:
            config = point.config.for_seed(seed)
            own = labels | {"seed": seed} if len(seeds) > 1 or "seed" in labels else labels
            yield Cell(own, config, folder_name(config), place, problem, point.dropped)


class _Point:
    """The config at one place: the base, then all axes, the overrides that fit, and `last`."""

    def __init__(self, file: SweepFile, place: Values, last: list[Values]) -> None:
        self._file, self._place, self._last = file, place, last
        self._by_axis = {axis: self._keys_of(axis) for axis in place}
        self._overrides: list[Override] = []
        self.met: set[tuple[str, str]] = set()
        self._resolve()
        for override in file.overrides:
            if self._meets(override.when):
                self._overrides.append(override)
                self._resolve()
        self._drop_idle_axes()

    def _keys_of(self, axis: str) -> Values:
        values, value = self._file.axes[axis], self._place[axis]
        return values[value] if isinstance(values, dict) else {axis: value}

    def _axes_layer(self) -> Values:
        """Join the axes' keys in one layer, in which their order cannot matter."""
        setters: dict[str, tuple[str, Any]] = {}
        layer: Values = {}
        for axis, keys in self._by_axis.items():
            for key, value in flatten(respelled(keys)).items():
                other, theirs = setters.setdefault(key, (axis, value))
                if theirs != value:
                    raise InputError(
                        f"the axes {other} and {axis} both set {key}, to {as_text(theirs)} and "
                        f"{as_text(value)}. Leave it to one of them, and put exceptions into "
                        '"overrides".'
                    )
            layer = merge(layer, respelled(keys))
        return layer

    def _resolve(self, dropped: Mapping[str, str] = {}) -> None:
        """Set `config`. A key that this run does not have drops out."""
        self.dropped = dict(dropped)
        overrides = [override.set for override in self._overrides]
        layers = [*self._file.base, self._axes_layer(), *overrides, *self._last]
        while True:
            try:
                self.config: Config = resolve(*(_without(layer, self.dropped) for layer in layers))
                break
            except UnknownKeyError as error:
                if set(error.keys) <= self.dropped.keys():
                    raise
                self.dropped |= dict.fromkeys(error.keys, str(error))
        self._settings = RunSettings.of(self.config, self._place)

    def _meets(self, conditions: Values) -> bool:
        all_met = True
        for key, wanted in conditions.items():
            choices = wanted if isinstance(wanted, list) else [wanted]
            met = {(key, as_text(v)) for v in choices if self._settings.matches(key, v)}
            self.met |= met
            all_met &= bool(met)
        return all_met

    def _drop_idle_axes(self) -> None:
        """Runs that differ only in a key without effect are one run."""
        idle = {}
        for axis in (axis for axis, values in self._file.axes.items() if isinstance(values, list)):
            key = self._settings.full_key(axis)
            if reason := self.config.idle.get(key):
                idle[key] = f"{key} has no effect, because {reason}."
            elif key not in self._settings.values and key not in self.dropped:
                idle[key] = f"{key}: {self.config.settings.model_name} has no use for it."
        if idle:
            self._resolve(self.dropped | idle)

    def labels(self) -> Values:
        labels: Values = {}
        for axis, written in self._place.items():
            if isinstance(groups := self._file.axes[axis], dict):
                varied = {key for group in groups.values() for key in flatten(respelled(group))}
                # An override that asks for this group says what the group means in that case.
                later = [each.set for each in self._overrides if axis not in each.when]
                beaten = [key for key in flatten(merged([*later, *self._last])) if key in varied]
                labels[axis] = self._settings.group_label(written, groups[written], beaten)
            elif self._settings.full_key(axis) in self.dropped:
                labels[axis] = ABSENT
            else:
                labels[axis] = self._settings.label(axis, written)
        return labels


def _without(layer: Values, dotted_keys: Mapping[str, str]) -> Values:
    kept = {}
    for key, value in layer.items():
        full, _ = full_key(key, value)
        if isinstance(value, dict):
            value = {name: v for name, v in value.items() if f"{key}.{name}" not in dotted_keys}
        if full not in dotted_keys and full.partition(".")[0] not in dotted_keys:
            kept[key] = value
    return kept
