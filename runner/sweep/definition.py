"""Sweep files, and the runs they stand for."""

import itertools
import json
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from ...utils.config_files import Values, find_config, merge, parse_value, read_config
from ...utils.errors import InputError, suggestion
from ...utils.files import digest
from ...utils.options import Options, parse
from ..config import SEED_KEYS, Config, load_values, override, resolve, without
from ..config.settings import Machine
from ..store.folder import folder_name
from .report_options import ReportOptions

MAX_RUNS = 100_000


class SlurmOptions(Options):
    partition: str | None = Field(None, description="The partition; null is the cluster's default.")
    minutes: int = Field(240, ge=2, description="Time limit of a job, which then requeues itself.")
    nodes: int = Field(1, ge=1, description="Machines per run.")
    gpus: int = Field(1, ge=0, description="GPUs per machine; a run has a process on each.")
    cpus: int = Field(4, ge=1, description="Cores per process.")
    memory_gb: int | None = Field(None, ge=1, description="Memory per machine.")
    parallel: int = Field(64, ge=1, description="Most jobs at a time.")
    max_requeues: int = Field(50, ge=0, description="How often a job may run out of time.")
    sbatch: dict[str, str | int | bool] = Field({}, description="More options, such as account.")

    @property
    def processes(self) -> int:
        return self.nodes * max(1, self.gpus)


class Override(Options):
    when: dict[str, Any]
    set: dict[str, Any]


class Selection(Options):
    over: list[str] = Field(min_length=1)
    metric: Literal["val_aaa", "val_acc"] = "val_aaa"


class Plot(Options):
    x: str
    panels: str | None = None


class Chosen(Options):
    """Where the axes in `when` have these values, those in `use` take only these."""

    when: dict[str, Any] = {}
    use: dict[str, Any]


class SweepFile(Options):
    description: str = ""
    base: dict[str, Any] = {}
    #: A list gives values of the key of that name; an object gives named groups of keys.
    axes: dict[str, list[Any] | dict[str, dict[str, Any]]]
    overrides: list[Override] = []
    select: Selection | None = None
    chosen: list[Chosen] = []
    plot: Plot | None = None
    report: ReportOptions | None = None
    slurm: SlurmOptions = SlurmOptions.model_validate({})


@dataclass(frozen=True)
class Cell:
    """One run of a sweep, and its place on each axis."""

    labels: dict[str, Any]
    config: Config
    folder: Path
    #: Why a command-line override does not fit this run. That matters only if the run is chosen.
    misfit: str | None = None
    #: The same for runs that were launched with the same keys outside the axes.
    context: str = ""

    @property
    def title(self) -> str:
        return describe(self.labels)


def describe(labels: Values) -> str:
    return " ".join(f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in labels.items())


def _hint(word: Any, choices: Collection[str]) -> str:
    return suggestion(word, choices) or f"Choose from: {', '.join(sorted(choices))}."


def _lookup(values: Values, dotted: str) -> Any:
    found: Any = values
    for key in dotted.split("."):
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _matches(labels: Values, config: Config, key: str, wanted: Sequence[Any]) -> bool:
    """Compare with the axis of that name, or else with the config's key."""
    found = labels[key] if key in labels else _lookup(config.values(), key)
    forms = [found, found.get("name")] if isinstance(found, dict) else [found]

    def plain(value: Any) -> Any:
        is_word = isinstance(value, str) and value[:1] not in '[{"'
        return parse_value(value.lower()) if is_word else value

    return any(plain(form) == plain(value) for form in forms for value in wanted)


def _require_key(key: str, cells: Iterable[tuple[Values, Config]], origin: str) -> None:
    known: set[str] = set()
    for labels, config in cells:
        values = config.values()
        known |= {*labels, *values}
        known |= {f"{k}.{inner}" for k, v in values.items() if isinstance(v, dict) for inner in v}
        if key in known:
            return
    raise InputError(f"{origin}: {key!r} is neither an axis nor a key. {suggestion(key, known)}")


@dataclass(frozen=True)
class Sweep:
    name: str
    file: SweepFile
    cells: list[Cell]
    #: The overrides from outside the file that every run takes last.
    last: Sequence[tuple[str, Any]] = ()

    def only(self, conditions: Sequence[str]) -> list[Cell]:
        """Keep the cells that match every key, in any of the values given for it."""
        wanted: dict[str, list[Any]] = {}
        for condition in conditions:
            key, equals, text = condition.partition("=")
            if not equals:
                raise InputError(f"--only: expected KEY=VALUE, not {condition!r}.")
            parts = [text] if text.startswith(("[", "{")) else text.split(",")
            wanted.setdefault(key, []).extend(map(parse_value, parts))
        cells = self.cells
        for key, values in wanted.items():
            _require_key(key, ((c.labels, c.config) for c in self.cells), "--only")
            for value in values:
                if not any(_matches(c.labels, c.config, key, [value]) for c in self.cells):
                    known = (c.labels.get(key, _lookup(c.config.values(), key)) for c in self.cells)
                    found = set(map(str, known))
                    raise InputError(f"--only: no run has {key}={value}. {_hint(value, found)}")
            cells = [cell for cell in cells if _matches(cell.labels, cell.config, key, values)]
        if not cells:
            raise InputError("--only: no run meets all of these conditions.")
        for cell in cells:
            if cell.misfit:
                raise InputError(f"In the run {cell.title}: {cell.misfit}")
        return cells


def _extend_sweep(parent: Values, child: Values) -> Values:
    """Lay a sweep file over the one it extends. Axes are replaced whole, one by one."""
    combined = parent | child
    base = child.get("base", {})
    if isinstance(base, str | dict):
        combined["base"] = merge(parent.get("base", {}), load_values(base))
    for key in ("axes", "report", "slurm"):
        if isinstance(parent.get(key), dict) and isinstance(child.get(key), dict):
            combined[key] = parent[key] | child[key]
    return combined


def load_sweep(source: str | Path, overrides: Iterable[tuple[str, Any]] = ()) -> Sweep:
    """Read a sweep file and check every run in it. An override of an axis replaces that axis."""
    path = find_config(source)
    values, last = read_config(path, _extend_sweep), []
    if not isinstance(values.get("axes"), dict):
        raise InputError(f'{path} is not a sweep file: it needs an object "axes".')
    for key, value in overrides:
        if key.partition(".")[0] in ("slurm", "select", "plot", "report"):
            values = merge(values, {key: value})
        elif key in values["axes"]:
            values["axes"] = values["axes"] | {key: value if isinstance(value, list) else [value]}
        else:
            last.append((key, value))
    file = parse(SweepFile, values)
    named = [
        *(file.select.over if file.select else ()),
        *((file.plot.x, file.plot.panels) if file.plot else ()),
    ]
    for axis in filter(None, named):
        if axis not in file.axes:
            raise InputError(f"select or plot: there is no axis {axis!r}. {_hint(axis, file.axes)}")
    for axis in (axis for choice in file.chosen for axis in choice.when | choice.use):
        if axis not in file.axes:
            raise InputError(f"chosen: there is no axis {axis!r}. {_hint(axis, file.axes)}")
    cells = _cells(file, last)
    if file.select and not all(cell.config.split.val_fraction or cell.misfit for cell in cells):
        raise InputError("select: choosing needs val_fraction. Test labels never take part.")
    return Sweep(path.stem, file, cells, last)


def _context(file: SweepFile, last: list[tuple[str, Any]]) -> str:
    incidental = (*Machine.model_fields, *SEED_KEYS, "data_path", "plugins+")
    keys = [without(values, *incidental) for values in (file.base, dict(last))]
    return digest(json.dumps([keys, [case.model_dump() for case in file.overrides]], default=str))


def _cells(file: SweepFile, last: list[tuple[str, Any]]) -> list[Cell]:
    axes = [
        list(axis.items()) if isinstance(axis, dict) else [(value, {name: value}) for value in axis]
        for name, axis in file.axes.items()
    ]
    if not 0 < math.prod(map(len, axes)) <= MAX_RUNS:
        raise InputError(f"axes: each needs a value, and together at most {MAX_RUNS:,} runs.")
    cells: dict[Path, Cell] = {}
    context, settled = _context(file, last), {axis for c in file.chosen for axis in c.use}
    for point in itertools.product(*axes):
        labels, values = dict(zip(file.axes, (label for label, _ in point), strict=True)), file.base
        if file.chosen and not any(labels == labels | c.when | c.use for c in file.chosen):
            continue
        for _, changes in point:
            values = merge(values, changes)
        try:
            config, misfit = _resolve_case(file, labels, values, last), None
        except InputError as error:
            try:
                config, misfit = _resolve_case(file, labels, values, []), str(error)
            except InputError:
                raise InputError(f"In the run {describe(labels)}: {error}") from None
        for seed in config.seeds:
            one = config.for_seed(seed)
            own = labels | ({"seed": seed} if len(config.seeds) > 1 else {})
            cell = Cell(own, one, folder_name(one), misfit, context)
            twin = cells.setdefault(cell.folder, cell)
            if twin.config.values().get("data_path") != one.values().get("data_path"):
                raise InputError("data_path: give runs that differ only in it a prefix each.")
    if not cells:
        raise InputError("chosen: no combination of the axes has these values.")
    for key in {key for case in file.overrides for key in case.when}:
        _require_key(key, ((cell.labels, cell.config) for cell in cells.values()), "overrides.when")
    # A chosen value belongs to its case, and is nothing to compare along.
    return [replace(cell, labels=without(cell.labels, *settled)) for cell in cells.values()]


def _resolve_case(
    file: SweepFile, labels: Values, values: Values, last: list[tuple[str, Any]]
) -> Config:
    def finished(values: Values) -> Config:
        for key, value in last:
            values = override(values, key, value)
        return resolve(values)

    config = finished(values)
    for case in file.overrides:
        if all(
            _matches(labels, config, k, v if isinstance(v, list) else [v])
            for k, v in case.when.items()
        ):
            values = merge(values, case.set)
            config = finished(values)
    return config
