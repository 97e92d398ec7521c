"""A sweep: the runs that its file stands for, checked as a whole."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...utils.config_files import Values, find_config, merge
from ...utils.errors import InputError
from ...utils.logs import warn_of_input
from ...utils.options import parse
from ..config.labels import as_text, flatten
from ..config.layers import full_key, merged
from .cell import Cell
from .conditions import hint, meeting, no_run_has
from .file import SweepFile, read_sweeps
from .grid import Grid


@dataclass(frozen=True)
class Sweep:
    name: str
    file: SweepFile
    cells: list[Cell]
    #: The overrides from outside the file that every run takes last.
    last: Sequence[tuple[str, Any]] = ()

    def only(self, conditions: Sequence[str]) -> list[Cell]:
        """Keep the cells that meet these KEY=VALUE texts, and check them against the overrides."""
        cells = meeting(conditions, self.cells, [cell.settings for cell in self.cells])
        for cell in cells:
            if cell.problem:
                raise InputError(f"In the run {cell.title}: {cell.problem}")
        for key in flatten(merged({key: value} for key, value in self.last)):
            lacking = [cell for cell in cells if key in cell.dropped]
            if len(lacking) == len(cells):
                raise InputError(f"In the run {cells[0].title}: {cells[0].dropped[key]}")
            if lacking:
                warn_of_input(
                    f"{len(lacking)} of the {len(cells)} runs have no key {key}, and go without "
                    f"it. The first is {lacking[0].title}."
                )
        return cells


def load_sweep(source: str | Path, overrides: Iterable[tuple[str, Any]] = ()) -> Sweep:
    """Read a sweep file and check every run in it. An override of an axis replaces that axis."""
    path = find_config(source)
    written = read_sweeps(path)
    values, last = _overridden(written[-1], overrides)
    file = parse(SweepFile, values)
    _require_axes(file)
    grid = Grid(file, last)
    if faults := dict(_faults(file, grid)):
        # A key or condition may be for runs that --set, or a file that extends it, has left out.
        for wider in (sweep for sweep in written if "axes" in sweep and (sweep != values or last)):
            faults = _shared_faults(faults, wider, last)
    if faults:
        raise InputError(next(iter(faults.values())))
    validated = (cell.config.split.val_fraction or cell.problem for cell in grid.cells)
    if file.select and not all(validated):
        raise InputError("select: choosing needs val_fraction. Test labels never take part.")
    return Sweep(path.stem, file, grid.cells, last)


def _overridden(
    values: Values, overrides: Iterable[tuple[str, Any]]
) -> tuple[Values, list[tuple[str, Any]]]:
    """Apply the overrides that are for the file itself, and return those that are for its runs."""
    last: list[tuple[str, Any]] = []
    for key, value in overrides:
        full, plain = full_key(key, value)
        if key.partition(".")[0] in ("slurm", "select", "plot", "report"):
            values = merge(values, {key: value})
        elif axis := _replaced_axis(values["axes"], key, value):
            given = value if axis == key else plain
            replaced = {axis: given if isinstance(given, list) else [given]}
            values = values | {"axes": values["axes"] | replaced}
            # What was set earlier must not beat the new axis.
            last = [pair for pair in last if full_key(*pair)[0] != full]
        else:
            last.append((key, value))
    return values, last


def _replaced_axis(axes: Values, key: str, value: Any) -> str | None:
    """Return the axis that gives values to this very key, however either is spelt."""
    if isinstance(value, dict):
        return None  # It merges into the runs' own objects.
    if key in axes:
        return key
    wanted = full_key(full_key(key, value)[0], "")[0]
    for axis, values in axes.items():
        plain = isinstance(values, list) and not any(isinstance(v, dict | bool) for v in values)
        if plain and full_key(axis, "")[0] == wanted:
            return axis
    return None


def _require_axes(file: SweepFile) -> None:
    named: dict[str, Sequence[str | None]] = {
        "select": file.select.over if file.select else [],
        "plot": [file.plot.x, file.plot.panels] if file.plot else [],
        "chosen": [axis for choice in file.chosen for axis in choice.when | choice.use],
    }
    for section, axes in named.items():
        for axis in axes:
            if axis is not None and axis not in file.axes:
                raise InputError(f"{section}: there is no axis {axis!r}. {hint(axis, file.axes)}")


def _faults(file: SweepFile, grid: Grid) -> Iterator[tuple[str, str]]:
    """Yield each key that no run has and each condition that no run meets, with its message."""
    cells = grid.cells
    for key in dict.fromkeys(key for cell in cells for key in cell.dropped):
        if not any(key in cell.settings.values and key not in cell.dropped for cell in cells):
            first = next(cell for cell in cells if key in cell.dropped)
            yield key, f"In the run {first.title}: {first.dropped[key]}"
    for name, (key, value) in _conditions(file).items():
        if (key, as_text(value)) not in grid.met:
            yield (
                name,
                f"overrides.when: {no_run_has(key, value, [cell.settings for cell in cells])}",
            )


def _conditions(file: SweepFile) -> dict[str, tuple[str, Any]]:
    return {
        f"{key}={as_text(value)}": (key, value)
        for override in file.overrides
        for key, wanted in override.when.items()
        for value in (wanted if isinstance(wanted, list) else [wanted])
    }


def _shared_faults(
    faults: dict[str, str], wider: Values, last: list[tuple[str, Any]]
) -> dict[str, str]:
    """Leave out the faults of what another form of the sweep has good use for."""
    try:
        file = parse(SweepFile, wider)
        needed = [pair for pair in last if pair[0] in ("plugins", "plugins+", "data_path")]
        grid = Grid(file, needed)
    except InputError:
        return faults  # It is not complete by itself.
    used = {name for name, (key, v) in _conditions(file).items() if (key, as_text(v)) in grid.met}
    for cell in grid.cells:
        used |= cell.settings.values.keys() - cell.dropped.keys()
    typed = flatten(merged({key: value} for key, value in last))
    return {name: text for name, text in faults.items() if name in typed or name not in used}
