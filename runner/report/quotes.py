"""Figures from other papers, as rows of the main table."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...utils.data.listing import some
from ...utils.errors import InputError, letters, plural
from ...utils.logs import log
from ..config.labels import assignments, is_named, proper, varying
from ..published.figures import CLASSIFIERS, Published, read_published
from .columns import COLUMNS, COUNTS, FIGURES, spellings
from .groups import Group
from .pivot import Pivot
from .statistics import partition

_SETTINGS = {"memory", "backbone", "seed", "settings", "differs"}


class Quote(NamedTuple):
    method: str
    source: str
    #: The mean and its deviation, if it has one, by benchmark and column.
    cells: dict[tuple[str, str], tuple[float, float | None]]
    #: Whether another source has figures of this method too.
    has_namesake: bool = False

    @property
    def name(self) -> str:
        return (
            f"{self.method} (quoted, {self.source})"
            if self.has_namesake
            else f"{self.method} (quoted)"
        )


def read_quotes(path: Path, chosen: Sequence[str] = ()) -> list[Published]:
    """Read a table that may have a report's columns, and those that were `chosen` besides."""
    metrics = {
        key: (spellings(key), key in COUNTS) for key in (*COLUMNS, *chosen) if key.isidentifier()
    }
    return read_published(path, metrics)


def quotes(paths: Iterable[Path], pivot: Pivot) -> list[Quote]:
    """Gather each method's figures from one source, under the benchmarks that they are for."""
    benchmarks = {entry.benchmark: entry.group for entry in pivot}
    chosen = pivot.options.columns
    found: dict[tuple[str, str], Quote] = {}
    for path in paths:
        for name, benchmark, row in _fitting(path, read_quotes(path, chosen), benchmarks):
            cells = found.setdefault((name, row.source), Quote(name, row.source, {})).cells
            for key, cell in _figures(row, chosen).items():
                if cells.setdefault((benchmark, key), cell) != cell:
                    raise InputError(
                        f"{path} gives {name} from {row.source} two figures for {key} on "
                        f"{benchmark}. Remove one, or give its method another name."
                    )
    namesakes = partition(found.values(), lambda quote: quote.method).values()
    return [quote._replace(has_namesake=len(same) > 1) for same in namesakes for quote in same]


def _fitting(
    path: Path, rows: list[Published], benchmarks: dict[str, Group]
) -> Iterator[tuple[str, str, Published]]:
    """Yield the rows that are for these benchmarks, with names that tell their settings apart."""
    placed = partition(rows, lambda row: _benchmark(path, row, benchmarks))
    if others := placed.pop(None, []):
        methods = some(dict.fromkeys(row.method for row in others))
        log.warning(
            "%s: leaving out %s of %s, which fit none of: %s.",
            *(path, plural(len(others), "row"), methods, "; ".join(benchmarks)),
        )
    for benchmark, own in placed.items():
        for alike in partition(own, lambda r: (r.method, r.optimizer, r.source)).values():
            settings = [row.model_dump(include=_SETTINGS) for row in alike]
            for row, values in zip(alike, settings, strict=True):
                names = proper("model_name", row.method), proper("optimizer", row.optimizer)
                details = assignments(values, filter(values.get, varying(settings)))
                yield ", ".join(filter(None, [*names, details])), str(benchmark), row


def _figures(row: Published, chosen: Sequence[str]) -> dict[str, tuple[float, float | None]]:
    prefix, cells = CLASSIFIERS[row.classifier or "head"], row.model_dump()
    keys = {
        (prefix if key in FIGURES else "") + key: key for key in cells if cells[key] is not None
    }
    return {key: (cells[keys[key]], cells.get(f"{keys[key]}_std")) for key in chosen if key in keys}


def _benchmark(path: Path, row: Published, benchmarks: dict[str, Group]) -> str | None:
    def fits(name: str, group: Group) -> bool:
        config = group.config
        stated = {
            row.benchmark: letters(row.benchmark) in map(letters, (name, name.partition(" [")[0]))
            or is_named(row.benchmark, "dataset", config["dataset"]),
            row.dataset: is_named(row.dataset, "dataset", config["dataset"]),
        }
        named = all(agrees for text, agrees in stated.items() if text)
        return named and row.fits_split(group.task_sizes)

    found = [name for name in benchmarks if fits(name, benchmarks[name])]
    if len(found) > 1:
        raise InputError(
            f"{path}: {row.method} could be for several benchmarks. Add a column called "
            f"benchmark, with one of: {'; '.join(found)}."
        )
    return found[0] if found else None
