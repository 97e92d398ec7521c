"""The main table: every row on every benchmark, in the chosen columns."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from ...analysis.metrics import SPREAD_WORDS
from .columns import CLOCKS, FIGURES, column_of
from .formats import Marked, Table, Text
from .groups import Group, machines
from .layout import figure_title, named_table
from .quotes import Quote
from .statistics import partition

_QUOTED = " Quoted rows keep their sources' spreads, and enter no ranking or interval."
_NOT_RECORDED = "not recorded"
_ABSENT = (
    f" A figure is {_NOT_RECORDED} if a run's learner or scenario has none, or if the run was "
    "stored before the toolbox measured it."
)
_DEAD = " A dead run finished without learning. It stays in the mean, and is listed below."


def measured(group: Group | None, key: str) -> Text:
    if group is None or not group.finished:
        return group.gaps if group else "not in the sweep"
    if (spread := group.entry(key)) is None:
        return _NOT_RECORDED
    column, lacking = column_of(key), len(group.finished) - spread.n

    def score(mean: float) -> float:
        return column.better * float(format(mean, column.style.replace(",", "")))

    peers = [peer for peer in group.place.peers if not peer.upper_bound and peer.entry(key)]
    comparable = [s for peer in peers if group.measured_alike(peer, key) and (s := peer.entry(key))]
    scores, rank = [score(each.mean) for each in comparable], 0
    if column.better and not group.upper_bound:
        rank = sorted(set(scores), reverse=True).index(score(spread.mean)) + 1
    remarks = [group.gaps, f"{lacking} {_NOT_RECORDED}" if lacking else "", *group.marks]
    if len(comparable) < len(peers):
        remarks.append(f"tested every {group.anytime_every} images")
    if key in CLOCKS and len(machines(group.place.peers)) > 1:
        remarks.append(f"on {' and '.join(machines([group]))}")
    text = spread.text(group.place.options.spread, column.style)
    text += f" [{'; '.join(filter(None, remarks))}]" if any(remarks) else ""
    # The second of two is only the worse one.
    return Marked(text, rank if rank < len(scores) else 0)


def _quoted(quote: Quote, benchmark: str, key: str) -> str:
    mean, deviation = quote.cells.get((benchmark, key), (None, None))
    figures = (figure for figure in (mean, deviation) if figure is not None)
    return " ± ".join(format(figure, column_of(key).style) for figure in figures) or "–"


def _keys(groups: list[Group]) -> list[str]:
    """A tuning sweep shows nothing that was measured on test images."""
    return [*FIGURES] if groups[0].tuning else groups[0].place.options.columns


def main_table(groups: list[Group], quotes: Sequence[Quote] = ()) -> Table:
    benchmarks, keys = list(dict.fromkeys(group.place.column for group in groups)), _keys(groups)
    lines = list(partition(groups, lambda g: (g.place.block, g.place.name)).values())
    header = [figure_title(groups[0], key) for _ in benchmarks for key in keys]
    spans = [benchmark for benchmark in benchmarks for _ in keys]
    rows: list[list[Text]] = []
    for line in lines:
        by_benchmark = {group.place.column: group for group in line}
        rows.append([measured(by_benchmark.get(b), key) for b in benchmarks for key in keys])
    note = _note(groups, keys) + (_ABSENT if any(_NOT_RECORDED in str(row) for row in rows) else "")
    for title, cells, remark in _last_columns(groups, lines):
        header, spans, note = [*header, title], [*spans, ""], f"{note} {remark}"
        rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
    title = "Validation accuracy" if groups[0].tuning else "Accuracy"
    title += f" on {benchmarks[0]}" if len(benchmarks) == 1 else ""
    firsts = [line[0] for line in lines]
    table = named_table(title, firsts, header, rows, note.strip(), spans if benchmarks[1:] else [])
    rows = [list(row) for row in table.rows]
    for row, group in zip(rows, firsts, strict=True):
        name = str(row[table.names - 1]) + (" (upper bound)" if group.upper_bound else "")
        row[table.names - 1] = Marked(name, 1) if group.place.stressed else name
    bounds = [number for number, group in enumerate(firsts) if group.upper_bound]
    table = table._replace(rows=rows, rules={*bounds[:1]} - {0})
    places = [(benchmark, key) for benchmark in benchmarks for key in keys]
    return _with_quotes(table, quotes, places) if quotes else table


def _with_quotes(table: Table, quotes: Sequence[Quote], places: list[tuple[str, str]]) -> Table:
    """Put the quoted rows above ours. What all of ours share is not known of theirs."""
    header, rows, remarks = table.header, table.rows, []
    if table.names == 2 and len({row[0] for row in rows}) == 1:
        remarks = [f"{header[0]} in our runs: {rows[0][0]}."]
        header, rows = header[1:], [row[1:] for row in rows]
        table = table._replace(header=header, spans=table.spans[1:], names=1)
    above = []
    for quote in quotes:
        names = [quote.name, ""] if header[0] == "Learner" else ["", quote.name]
        cells = [
            *(names if table.names == 2 else [quote.name]),
            *(_quoted(quote, *p) for p in places),
        ]
        above.append(cells + [""] * (len(header) - len(cells)))
    for source, same in partition(quotes, lambda quote: quote.source).items():
        methods = ", ".join(quote.name.partition(" (quoted")[0] for quote in same)
        remarks.append(f"Quoted from {source}: {methods}.")
    remarks.append("Only our own runs can be bold.")
    rules, footer = {len(above) + number for number in (0, *table.rules)}, " ".join(remarks)
    note = f"{table.note} {footer}{_QUOTED}"
    return table._replace(rows=[*above, *rows], rules=rules, footer=footer, note=note)


def _note(groups: list[Group], keys: list[str]) -> str:
    images = "held-out training images" if groups[0].tuning else "the test images"
    repeats = "seeds" + (
        " and class orders" if any(r.repeat[2:] for g in groups for r in g.runs) else ""
    )
    note = (
        f"Mean ± {SPREAD_WORDS[groups[0].place.options.spread]} over n {repeats}. "
        f"Accuracies are top-1 on {images}, in percent, and the head's unless named otherwise. "
        "AAA is the mean over tasks and Acc the last. "
        "Among the rows that are compared, the best mean is bold and the second best underlined "
        "or italic; the table of differences says whether such a gap is resolved."
    )
    note += " An upper bound is never bold." if any(group.upper_bound for group in groups) else ""
    if any(key.startswith("task_aware") for key in keys):
        note += " Task-aware accuracy is the mean of each task's accuracy among its own classes."
    return note + _also_differing(groups) + (_DEAD if any(group.dead for group in groups) else "")


def _last_columns(
    groups: list[Group], lines: list[list[Group]]
) -> Iterator[tuple[str, list[str], str]]:
    """Yield the title, cells and note of each column that stands after the benchmarks."""
    if any(len({peer.memory for peer in group.place.peers}) > 1 for group in groups):
        cells = [", ".join(dict.fromkeys(group.memory for group in line)) for line in lines]
        note = "The rows that are compared keep unlike numbers of images, which Memory gives."
        yield "Memory", cells, note
    lead = next((group.place for group in groups if group.place.minus), None)
    if lead and lead.minus and (contrast := lead.contrast):
        note = (
            f"{contrast.title} is the mean of {lead.name} minus {lead.minus.place.name} over a "
            f"row's AAA and Acc, in points. {contrast.note}"
        )
        yield contrast.title, [*map(_contrast, lines)], note


def _also_differing(groups: list[Group]) -> str:
    keys = dict.fromkeys(
        key for group in groups for key in group.unlike(group.place.peers[0], group.place.compared)
    )
    return f" Rows that are compared also differ in: {', '.join(keys)}." if keys else ""


def _contrast(line: list[Group]) -> str:
    pairs = [(group, group.place.minus) for group in line if group.place.minus]
    found = (g.difference(other, g.shown(figure)) for g, other in pairs for figure in FIGURES)
    gaps = [gap.mean for gap in found if gap]
    dead = sum(group.dead + other.dead for group, other in pairs)
    mark = f" [{dead} dead]" if dead else ""
    return f"{fmean(gaps):+.2f} ({len(gaps)} cells){mark}" if gaps else ""


def main_numbers(groups: list[Group], quotes: Sequence[Quote] = ()) -> list[dict[str, Any]]:
    """Return the table's cells as plain numbers, one entry for each."""
    fields = "block", "row", "benchmark", "column", "mean", "spread", "n", "source", "marks"
    cells: list[tuple[Any, ...]] = [
        ("", quote.name, *place, *figures, None, quote.source, "quoted")
        for quote in quotes
        for place, figures in quote.cells.items()
    ]
    for group, key in ((group, key) for group in groups for key in _keys(groups)):
        if spread := group.entry(key):
            place, marks = group.place, "; ".join(filter(None, [group.gaps, *group.marks]))
            figures = spread.mean, spread.width(place.options.spread), spread.n
            cells.append(
                (place.block, place.name, place.column, group.shown(key), *figures, None, marks)
            )
    return [dict(zip(fields, cell, strict=True)) for cell in cells]
