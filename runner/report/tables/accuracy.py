"""The main table: every row on every benchmark, in the chosen columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from ....utils.errors import sentences
from ..cells import NOTHING, Cell, Mean, Quoted, Table
from ..columns import FIGURES
from ..pivot import Entry, Pivot
from ..published import PublishedFigures
from ..quotes import Quote
from ..statistics import partition
from .parts import NOT_RECORDED, ranked_mean, spread_words, with_names

_ABSENT = (
    f"A figure is {NOT_RECORDED} if a run's learner or scenario has none, or if the run was "
    "stored before the toolbox measured it."
)
_DEAD = "A dead run finished without learning. It stays in the mean, and is listed below."


def shown_keys(pivot: Pivot) -> list[str]:
    """A tuning sweep shows nothing that was measured on test images."""
    return [*FIGURES] if pivot.tuning else pivot.options.columns


def main_table(whole: Pivot, quotes: Sequence[Quote] = ()) -> Table:
    published, keys = PublishedFigures(whole), shown_keys(whole)
    pivot = _without_empty_lines(whole, published)
    benchmarks = list(dict.fromkeys(entry.benchmark for entry in pivot))
    places = [(benchmark, key) for benchmark in benchmarks for key in keys]
    lines = pivot.lines()

    def cell(line: list[Entry], benchmark: str, key: str) -> Cell:
        entry = next((entry for entry in line if entry.benchmark == benchmark), None)
        if entry is None:
            return NOTHING
        return replace(ranked_mean(pivot, entry, key), published=published.cell(entry, key))

    rows = [[cell(line, *place) for place in places] for line in lines]
    header, spans = [pivot.column(key).header for _, key in places], [name for name, _ in places]
    notes = [_note(pivot, keys), published.note()]
    if any(isinstance(cell, Mean) and NOT_RECORDED in str(cell) for row in rows for cell in row):
        notes.append(_ABSENT)
    if len(pivot) < len(whole):
        notes.append("Rows and columns in which no run has started are left out.")
    for title, cells, note in _last_columns(pivot, lines):
        header.append(title)
        spans.append("")
        notes.append(note)
        for row, text in zip(rows, cells, strict=True):
            row.append(text)
    title = "Validation accuracy" if pivot.tuning else "Accuracy"
    if len(benchmarks) == 1:
        title, spans = f"{title} on {benchmarks[0]}", []
    bounds = [number for number, line in enumerate(lines) if number and line[0].group.upper_bound]
    table = Table(
        title, header, rows, sentences(*notes), spans, footer=published.footer(), rules=bounds[:1]
    )
    table = with_names(table, pivot, [line[0] for line in lines], marked=False)
    return _with_quotes(table, pivot, quotes, places) if quotes else table


def _without_empty_lines(pivot: Pivot, published: PublishedFigures) -> Pivot:
    """Leave out the rows and benchmarks that have nothing to show, unless all are so."""
    filled = [entry for entry in pivot if entry.group.started or published.has(entry)]
    rows = {(entry.block, entry.name) for entry in filled}
    benchmarks = {entry.benchmark for entry in filled}
    return pivot.where(lambda e: (e.block, e.name) in rows and e.benchmark in benchmarks) or pivot


def _with_quotes(
    table: Table, pivot: Pivot, quotes: Sequence[Quote], places: list[tuple[str, str]]
) -> Table:
    """Put the quoted rows above ours. What all of ours share is not known of theirs."""
    remarks = []
    if table.names == 2 and len({row[0] for row in table.rows}) == 1:
        remarks.append(f"{table.header[0]} in our runs: {table.rows[0][0]}.")
        table = table.without_columns([0])
    above = []
    for quote in quotes:
        cells: list[Cell] = [""] * len(table.header)
        cells[0 if table.header[0] == "Learner" else table.names - 1] = quote.name
        for number, (benchmark, key) in enumerate(places, table.names):
            figures = quote.cells.get((benchmark, key))
            cells[number] = Quoted(pivot.column(key), *figures) if figures else NOTHING
        above.append(cells)
    for source, same in partition(quotes, lambda quote: quote.source).items():
        remarks.append(f"Quoted from {source}: {', '.join(quote.method for quote in same)}.")
    remarks.append("Only our own runs can be bold.")
    caution = "Quoted rows keep their sources' spreads, and enter no ranking or interval."
    return table._replace(
        rows=[*above, *table.rows],
        rules={len(above) + number for number in (0, *table.rules)},
        footer=sentences(table.footer, *remarks),
        note=sentences(table.note, *remarks, caution),
    )


def _note(pivot: Pivot, keys: list[str]) -> str:
    groups = pivot.groups
    validated = [pivot.tuning or key.startswith("val_") for key in keys]
    images = "held-out training images" if all(validated) else "the test images"
    several_orders = any(run.repeat[2:] for group in groups for run in group.runs)
    notes = [
        f"{spread_words(pivot)} over n seeds{' and class orders' if several_orders else ''}.",
        f"Accuracies are top-1 on {images}, in percent, and the head's unless named otherwise.",
        "AAA is the mean over tasks and Acc the last.",
        "Among the rows that are compared, the best mean is bold and the second best underlined "
        "or italic; the table of differences says whether such a gap is resolved.",
    ]
    if any(validated) and not all(validated):
        notes.append("Validation accuracies are on held-out training images.")
    if any(group.upper_bound for group in groups):
        notes.append("An upper bound is never bold.")
    if any(key.startswith("task_aware") for key in keys):
        notes.append(
            "Task-aware accuracy is the mean of each task's accuracy among its own classes."
        )
    differing = dict.fromkeys(
        key
        for entry in pivot
        for key in entry.group.unlike(pivot.compared_with(entry)[0].group, pivot.compared)
    )
    if differing:
        notes.append(f"Rows that are compared also differ in: {', '.join(differing)}.")
    if any(group.dead for group in groups):
        notes.append(_DEAD)
    return sentences(*notes)


def _last_columns(pivot: Pivot, lines: list[list[Entry]]) -> Iterator[tuple[str, list[str], str]]:
    """Yield the title, cells and note of each column that stands after the benchmarks."""
    if any(len({other.group.memory for other in pivot.compared_with(e)}) > 1 for e in pivot):
        cells = [", ".join(dict.fromkeys(entry.group.memory for entry in line)) for line in lines]
        note = "The rows that are compared keep unlike numbers of images, which Memory gives."
        yield "Memory", cells, note
    if (contrast := pivot.options.contrast) and any(
        cells := [_contrast(pivot, line) for line in lines]
    ):
        lead, other = next(iter(pivot.contrasts.items()))
        note = (
            f"{contrast.title} is the mean of {lead.name} minus {other.name} over a row's AAA and "
            f"Acc, in points. {contrast.note}"
        )
        yield contrast.title, cells, note.strip()


def _contrast(pivot: Pivot, line: list[Entry]) -> str:
    pairs = [(e.group, pivot.contrasts[e].group) for e in line if e in pivot.contrasts]
    found = (one.difference(other, pivot.shown(key)) for one, other in pairs for key in FIGURES)
    gaps = [gap.mean for gap in found if gap]
    dead = sum(one.dead + other.dead for one, other in pairs)
    mark = f" [{dead} dead]" if dead else ""
    return f"{fmean(gaps):+.2f} ({len(gaps)} cells){mark}" if gaps else ""


def main_numbers(pivot: Pivot, quotes: Sequence[Quote] = ()) -> list[dict[str, Any]]:
    """Return the table's cells as plain numbers, one entry for each."""
    fields = "block", "row", "benchmark", "column", "mean", "spread", "n", "source", "marks"
    cells: list[tuple[Any, ...]] = [
        ("", quote.name, *place, *figures, None, quote.source, "quoted")
        for quote in quotes
        for place, figures in quote.cells.items()
    ]
    published = PublishedFigures(pivot)
    for entry in pivot:
        marks = "; ".join(filter(None, [entry.group.gaps, *entry.group.marks]))
        for key in map(pivot.shown, shown_keys(pivot)):
            place = entry.block, entry.name, entry.benchmark, key
            if spread := entry.group.mean(key):
                cells.append(
                    (*place, spread.mean, spread.width(pivot.options.spread), spread.n, None, marks)
                )
            if theirs := published.figure(entry, key):
                cells.append(
                    (*place, theirs.mean, theirs.deviation, None, theirs.row.source, "published")
                )
    return [dict(zip(fields, cell, strict=True)) for cell in cells]
