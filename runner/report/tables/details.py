"""Further figures of accuracy, and flatness."""

from ...config.labels import assignments
from ..cells import Quoted, Table
from ..columns import FIGURES, FLATNESS, column_of
from ..pivot import Pivot
from ..published import table1_cell
from .parts import Row, entry_table, ranked_mean, spread_cells, spread_words

_DETAILS = ("nme_acc", "anytime_auc", "forgetting", "forward_transfer")
_LONG_TAIL = ("many_shot_acc", "medium_shot_acc", "few_shot_acc")


def detail_table(benchmark: str, pivot: Pivot) -> Table | None:
    if pivot.tuning:
        return None
    rows, note = [], f"{spread_words(pivot)}."
    papers = {entry: table1_cell(entry.group) for entry in pivot}
    for entry, paper in papers.items():
        row: Row = {}
        for key, title in FIGURES.items():
            row[title] = ranked_mean(pivot, entry, key)
            row[f"Published {title}"] = (
                Quoted(column_of(key), getattr(paper, key), paper.spread(key)) if paper else ""
            )
        rows.append((entry, row | spread_cells(pivot, entry.group, *_DETAILS, *_LONG_TAIL)))
    if any(papers.values()):
        note += (
            " Published figures (Chen et al., AAAI 2026) stand only where benchmark and schedule "
            "are the paper's; it states no memory budget."
        )
    if any(group.mean(key) for group in pivot.groups for key in _LONG_TAIL):
        note += (
            " Many-shot classes have over 100 training images, few-shot ones under 20, and "
            "medium-shot ones lie between."
        )
    return entry_table(f"{benchmark}: accuracy in detail", pivot, rows, note, marked=False)


def flatness_table(whole: Pivot) -> Table:
    pivot = whole.finished().where(
        lambda e: len(e.group.by_seed("flatness")) == len(e.group.finished)
    )
    several, rows = len(pivot.by_benchmark()) > 1, []
    for entry in pivot:
        row: Row = {"Benchmark": entry.benchmark if several else ""}
        row[pivot.column("acc").header] = ranked_mean(whole, entry, "acc")
        row |= spread_cells(
            pivot, entry.group, *([] if pivot.tuning else ["forgetting"]), *FLATNESS
        )
        choices = "data", "split", "samples", "loss", "batchnorm"
        row["Measured on"] = assignments(entry.group.config["track_flatness"], choices)
        rows.append((entry, row))
    table = entry_table("Flatness", pivot, rows, f"{spread_words(pivot)}, after the last task.")
    return table._replace(foldable=["Measured on"])
