"""The tables of comparisons."""

from collections.abc import Iterator, Sequence
from itertools import combinations, zip_longest

from ..config.labels import proper
from ..published.figures import Published
from ..report.cells import Cell, Table
from ..report.groups import Group
from ..report.statistics import partition
from .verdicts import NOT_COMPARABLE, Comparison

_NOTE = (
    "AAA is the mean accuracy over the tasks, and Acc the last. The published spread is the "
    "source's deviation. Where it gives none, it is 2 points in a task and 1 in AAA, by which "
    "published repeats differ, and 0.5 for a method that trains nothing."
)


def _figure(value: float | None, deviation: float | None = None) -> str:
    spread = "" if deviation is None else f" ± {deviation:.2f}"
    return "-" if value is None else f"{value:.2f}{spread}"


def title_of(comparison: Comparison) -> str:
    classifier = "" if comparison.classifier == "head" else f", {comparison.classifier}"
    return comparison.run + classifier


def verdict_table(comparisons: list[Comparison]) -> Table:
    rows: list[list[Cell]] = []
    for each in comparisons:
        row, state = each.published, f"{len(each.curves)} finished"
        if not each.finished:
            state = f"unfinished: {len(each.curve)} of {len(each.classes)} tasks"
        so_far = "" if each.finished or each.verdict == NOT_COMPARABLE else " so far"
        remarks = ["; ".join(each.reasons)] if each.reasons else []
        if each.match.unstated:
            remarks.append(f"the source does not state {', '.join(each.match.unstated)}")
        if any(_disagree(each, other) for other in comparisons):
            remarks.append("the sources disagree with each other")
        rows.append(
            [
                title_of(each),
                state,
                row.source,
                f"{_figure(each.ours('aaa'))} / {_figure(row.aaa, row.aaa_std)}",
                f"{_figure(each.ours('acc'))} / {_figure(row.acc, row.acc_std)}",
                each.verdict + so_far,
                " ".join(f"{text[0].upper()}{text[1:]}." for text in remarks),
            ]
        )
    header = ["Setting", "Runs", "Source", "AAA, ours / theirs", "Acc, ours / theirs", "Verdict"]
    return Table("Beside published figures", [*header, "Remarks"], rows, _NOTE)


def _disagree(one: Comparison, other: Comparison) -> bool:
    """Say whether two sources of one setting lie so far apart that no run could fit both."""
    alike = one.group is other.group and one.classifier == other.classifier
    if not alike or one.match.departures or one.match.unstated != other.match.unstated:
        return False
    return any(
        abs(getattr(a, figure) - getattr(b, figure)) > a.spread(figure) + b.spread(figure)
        for a, b in combinations([one.published, other.published], 2)
        for figure in ("aaa", "acc")
        if None not in (getattr(a, figure), getattr(b, figure))
    )


def curve_tables(comparisons: list[Comparison]) -> Iterator[Table]:
    alike = (each for each in comparisons if each.published.curve and not each.match.departures)
    for title, found in partition(alike, title_of).items():
        columns: list[Sequence[str]] = [list(map(_figure, found[0].curve))]
        for each in found:
            pairs = zip_longest(each.published.curve, each.task_gaps())
            columns.append([_figure(a) + ("" if b is None else f" ({b:+.2f})") for a, b in pairs])
        tasks = range(len(found[0].classes))
        cells = zip_longest(map(str, tasks), map(str, found[0].classes), *columns, fillvalue="-")
        header = ["Task", "Classes", "Ours", *(each.published.source for each in found)]
        sources = " ".join(_citation(each.published) for each in found)
        yield Table(title, header, list(cells), f"Brackets hold our lead. {sources}")


def _citation(row: Published) -> str:
    return f"{row.source}: {'; '.join(filter(None, [row.url, row.note])) or 'no more is given'}."


def unmatched_table(names: dict[Group, str]) -> Table:
    def reason(group: Group) -> str:
        if not any(run.figures() for run in group.runs):
            return "no run has finished a task"
        names = proper("model_name", group.learner), proper("dataset", group.config["dataset"])
        return "no figure of {} on {} is known".format(*names)

    rows = [
        [names[same[0]] if len(same) == 1 else f"{len(same)} settings", why]
        for why, same in partition(names, reason).items()
    ]
    return Table("Nothing to compare", ["Setting", "Reason"], rows)
