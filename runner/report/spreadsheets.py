"""The rows of report.csv."""

from collections.abc import Sequence
from typing import Any

from ...analysis.metrics import Spread
from ..config.labels import listed_place
from . import statistics
from .cells import OtherKeys
from .columns import CLOCKS, COUNTS, FIGURES, FLATNESS, SIZES
from .descriptions import Description, descriptions
from .groups import Group, machines
from .pivot import Entry, Pivot
from .published import PublishedFigures, table1_cell
from .statistics import partition

WORK = ("seconds", "backward_passes", "hessian_products")
_MORE = ("task_aware_acc", "anytime_auc", "backward_transfer", "forward_transfer", *SIZES)
_LATER = ("peak_memory_bytes", "base_acc", "novel_acc", "harmonic_acc")
#: What is known not to come from test images. A tuning sweep shows nothing else.
_WITHOUT_TEST_IMAGES = {*COUNTS, *CLOCKS, *FLATNESS, "steps", "kept_images"}


def in_order(pivots: Sequence[Pivot]) -> list[tuple[Pivot, Entry]]:
    """Return all entries, by learner and then by rule."""
    entries = [(pivot, entry) for pivot in pivots for entry in pivot]
    learners = list(dict.fromkeys(entry.group.learner for _, entry in entries))

    def place(group: Group) -> tuple[int, int]:
        return learners.index(group.learner), listed_place("optimizer", group.rule)

    return sorted(entries, key=lambda pair: place(pair[1].group))


def name_cells(description: Description) -> dict[str, Any]:
    return {
        key: getattr(description, key) for key in ("benchmark", "learner", "optimizer", "variant")
    }


def _mean(spread: Spread | None) -> float | None:
    return spread.mean if spread else None


def _gap(name: str, gap: Spread | None) -> dict[str, float | None]:
    low, high = (gap and gap.interval()) or (None, None)
    return {name: _mean(gap), f"{name}_low": low, f"{name}_high": high}


def _spreads(pivot: Pivot, group: Group, *keys: str) -> dict[str, float | None]:
    row: dict[str, float | None] = {}
    for key in keys:
        spread = group.mean(key) if is_shown(pivot, key) else None
        row |= {key: _mean(spread), f"{key}_std": spread.deviation if spread else None}
    return row


def numbers(pivots: Sequence[Pivot]) -> list[dict[str, Any]]:
    """One row of plain numbers per group, for report.csv. New columns go last."""
    described = descriptions([group for pivot in pivots for group in pivot.groups])
    bases = _under_base_optimizer(described)
    chosen = [key for pivot in pivots for key in pivot.options.columns]
    published, rows = PublishedFigures(pivots[-1]), []
    for pivot, entry in in_order(pivots):
        group, base = entry.group, bases.get(entry.group)
        row = name_cells(described[group])
        row |= {"n": len(group.finished), "gaps": group.gaps, "stale": group.stale}
        row |= _spreads(pivot, group, "aaa", "acc", "nme_acc", "forgetting")
        for figure in FIGURES:
            gain = group.difference(base, figure) if base and not pivot.tuning else None
            row |= _gap(f"{figure}_gain", gain)
            row[f"published_{figure}"] = getattr(table1_cell(group), figure, None)
        row |= {key: _mean(group.spread(key)) for key in WORK}
        row |= {"folder": group.runs[0].path.parent.name, "dead": group.dead}
        row["gain_dead"] = group.dead + base.dead if base else None
        row["gain_also_differs_in"] = str(OtherKeys(group.unlike(base))) if base else ""
        row |= _spreads(pivot, group, "val_aaa", "val_acc") | _from_baseline(pivot, entry)
        row |= {key: _mean(group.spread(key)) for key in ("passes", "processor_seconds")}
        row["hardware"] = " and ".join(machines([group]))
        further = _spreads(pivot, group, *_MORE, *chosen, *_LATER)
        row |= {key: value for key, value in further.items() if key not in row}
        if pivots[-1].options.published:
            row |= _published(published, entry, pivots[-1].options.columns)
        rows.append(row)
    return rows


def _under_base_optimizer(described: dict[Group, Description]) -> dict[Group, Group]:
    """Pair each group under a rule with the one under its base alone that differs least from it."""
    pairs = {}
    for alike in partition(described, lambda g: (described[g].benchmark, g.learner)).values():
        for group in (group for group in alike if not group.is_plain):
            plain = [other for other in alike if other.rule == group.config["optimizer"]["base"]]
            same = [
                other for other in plain if described[other].variant == described[group].variant
            ]
            # Runs that differ in more are a pair only where a sweep has set them side by side.
            swept = [
                other
                for other in plain
                if group.labels and group.labels.keys() == other.labels.keys()
            ]
            if base := group.nearest(same or swept):
                pairs[group] = base
    return pairs


def _published(published: PublishedFigures, entry: Entry, keys: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    figures = {key: published.figure(entry, key) for key in keys}
    for key, figure in figures.items():
        row[f"published_{key}"] = figure and figure.mean
        row[f"published_{key}_std"] = figure and figure.deviation
    sources = dict.fromkeys(figure.row.source for figure in figures.values() if figure)
    return row | {"published_source": "; ".join(sources)}


def is_shown(pivot: Pivot, metric: str) -> bool:
    return not pivot.tuning or metric.startswith("val_") or metric in _WITHOUT_TEST_IMAGES


def _from_baseline(pivot: Pivot, entry: Entry) -> dict[str, Any]:
    group, other = entry.group, pivot.baselines.get(entry)
    row: dict[str, Any] = {"block": entry.block, "row": entry.name}
    row |= {"baseline": other and other.name, "baseline_dead": other and other.group.dead}
    row["also_differs_in"] = other and str(OtherKeys(group.unlike(other.group, pivot.compared)))
    row["difference_on"] = other and ("validation" if pivot.tuning else "test")
    for figure in FIGURES:
        gap = group.difference(other.group, pivot.shown(figure)) if other else None
        row |= _gap(f"{figure}_difference", gap)
        unresolved = gap and not statistics.is_resolved(gap)
        row[f"{figure}_seeds_needed"] = statistics.seeds_needed(gap) if gap and unresolved else None
    return row
