"""Rewrite the marked blocks of the results page and the README from exps/flad/measured/."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import compress

import table1_grid
from claims import MINI, RULES, claims, verdict
from scenario_tables import PERMUTED, SPLIT, published_rows, rule_rows
from studies import PRESETS, ROOT, gap, groups, pivot, pooled_gap, row, study

from flad.analysis.metrics import Spread
from flad.runner.compare import ComparisonReport, comparison_report
from flad.runner.compare.curves import curve_drawings
from flad.runner.published.figures import bundled
from flad.runner.report import statistics
from flad.runner.report.figures.axis import axis_drawings
from flad.runner.report.figures.cost import PASSES, cost_figure
from flad.runner.report.figures.drawing import Drawing
from flad.runner.report.groups import Figure, Group, machines
from flad.runner.report.pivot import Entry
from flad.runner.store.runs import recorded_runs
from flad.utils.files import write_atomically
from flad.utils.plotting import figure_bytes

PAGE = ROOT / "docs" / "results.md"
PAGES = (PAGE, ROOT / "README.md")
ABLATIONS = ("directions", "rho", "gamma", "decomposition", "transition", "period")
PRETRAINED = "../pretrained/all_learners"
_BLOCK = re.compile(r"(<!-- from the records: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in rows]
    rule = ["| " + " | ".join(head) + " |", "|" + "---|" * len(head)]
    return "\n".join(rule + lines) + "\n" if lines else ""


def mean(spread: Spread | None) -> str:
    deviation = f" ± {spread.deviation:.2f}" if spread and spread.deviation is not None else ""
    return f"{spread.mean:.2f}{deviation}" if spread else ""


def difference(spread: Spread | None) -> str:
    return statistics.gap_with_interval(spread) if spread else ""


def name(entry: Entry) -> str:
    block = entry.block.removeprefix("Replay").lstrip(", ")
    return entry.group.marked(", ".join(filter(None, [block, entry.name])))


def is_whole(preset: str) -> bool:
    found = study(preset)
    return found is not None and all(run.results for run in found.runs)


def progress(preset: str) -> str:
    """Say how much of a preset is recorded, unless all of it is."""
    found = study(preset)
    done = sum(bool(run.results) for run in found.runs) if found else 0
    if not found:
        return "**This study has not been run.**\n"
    partly = (
        f"**Of this study's {len(found.runs)} runs, {len(found.runs) - done} are unfinished.**\n\n"
    )
    return "" if is_whole(preset) else partly


def ratio(group: Group, base: Group | None, figure: Figure) -> str:
    own, other = group.spread(figure), base.spread(figure) if base else None
    return f"{own.mean / other.mean:.2f}" if own and other else ""


def time_ratio(group: Group, base: Group | None) -> str:
    """Leave the cell empty if the runs were on different processors, whose times do not compare."""
    alike = base and len(machines([group, base])) == 1
    return ratio(group, base, "processor_seconds") if alike else ""


def against_sgd(preset: str) -> str:
    """Tabulate a study on noisy MNIST, whose baseline is the same SGD runs for all."""
    sgd, rows = row(RULES, "SGD"), []
    for entry in pivot(preset):
        group = entry.group
        gain = "" if sgd and group.identity == sgd.identity else difference(gap(group, sgd))
        cost = ratio(group, sgd, "passes"), time_ratio(group, sgd)
        rows.append([name(entry), mean(group.spread("aaa")), gain, *cost])
    head = ["", "AAA", "AAA − SGD's", "Passes ÷ SGD's", "Time ÷ SGD's"]
    return progress(preset) + table(head, rows)


def table1() -> str:
    return f"{table(table1_grid.header(), table1_grid.rows())}\n{table1_grid.coverage()}\n"


def pretrained() -> str:
    def figures(group: Group) -> list[str]:
        (results,) = group.finished.values()
        return [
            group.marked(group.labels["method"]),
            *(f"{results[k]:.1f}" for k in ("aaa", "acc")),
        ]

    rows = sorted(map(figures, groups(PRETRAINED)), key=lambda cells: -float(cells[2]))
    return progress(PRETRAINED) + table(["Learner", "AAA", "Acc"], rows)


def mini() -> str:
    titles = {entry.group.labels["method"]: entry.name for entry in pivot(MINI)}
    rows = [
        [title, difference(pooled_gap(MINI, method, "SGD"))]
        for method, title in titles.items()
        if method != "SGD"
    ]
    return progress(MINI) + table(["", "AAA − SGD's"], rows)


@cache
def full_size() -> ComparisonReport:
    runs = recorded_runs(PRESETS / "measured" / "full_size.jsonl")
    return comparison_report([run for run in runs if run.results], bundled())


def published() -> str:
    """Give the comparison's first table, which has the verdicts. Its picture has the curves."""
    found = full_size().tables[0]
    picture = "![Our accuracy after each task, beside published ones](images/published.png)"
    alike = (not each.match.departures for each in full_size().comparisons)
    rows = [cells[:-1] for cells in compress(found.rows, alike)]
    return f"{table(found.header[:-1], rows)}\n{picture}\n"


def claims_table() -> str:
    rows = [[claim, what, difference(found), verdict(found)] for claim, what, found in claims()]
    return table(["Claim", "Difference", "Its value", "At this scale"], rows)


def advice() -> str:
    pairs = ("SGD, short", "FLAD"), ("LookSAM, α=0.7", "SGD, short"), ("FLAD, period 8", "FLAD")
    rows = [[f"{a} − {b}", difference(gap(row(RULES, a), row(RULES, b)))] for a, b in pairs]
    wider = gap(row("noisy_mnist/rho", 0.5), row(RULES, "SGD, short"))
    rows.append(["FLAD, ρ=0.5 (picked on test data) − SGD, short", difference(wider)])
    return table(["On noisy MNIST", "AAA"], rows)


def scenarios() -> str:
    head = ["", "Split", "Split, task-aware", "Permuted"]
    return progress(SPLIT) + progress(PERMUTED) + table(head, published_rows())


def scenario_rules() -> str:
    head = ["Minus SGD's", "Split: last", "Split: anytime", "Permuted: last", "Permuted: anytime"]
    return table(head, rule_rows())


BLOCKS: dict[str, Callable[[], str]] = {
    "claims": claims_table,
    "advice": advice,
    "rules": partial(against_sgd, RULES),
    "table1": table1,
    "pretrained": pretrained,
    "mini": mini,
    "published": published,
    "scenarios": scenarios,
    "scenario-rules": scenario_rules,
}


def rewritten(page: str) -> str:
    return _BLOCK.sub(lambda found: f"{found[1]}\n{BLOCKS[found[2]]()}\n{found[3]}", page)


def drawings() -> dict[str, Drawing]:
    def works(entry: Entry) -> bool:
        """One rule that fails would squeeze all the others into a line."""
        gain = gap(entry.group, row(RULES, "SGD"))
        return gain is not None and gain.mean > -10

    # Times would not compare, since the runs are from several machines.
    draw = partial(cost_figure, pivot(RULES).where(works), PASSES, "aaa")
    found = {"noisy-mnist-cost": Drawing(PASSES.title, draw)}
    found |= dict.fromkeys(["published"], *curve_drawings(full_size().comparisons))
    for short in ABLATIONS:
        if is_whole(preset := f"noisy_mnist/{short}") and (runs := study(preset)):
            found |= dict.fromkeys(
                [f"noisy-mnist-{short}"], *axis_drawings([runs], pivot(preset).options)
            )
    return found


def main() -> None:
    for page in PAGES:
        page.write_text(rewritten(page.read_text("utf-8")), "utf-8")
    for stem, drawing in drawings().items():
        path = PAGE.parent / "images" / f"{stem}.png"
        write_atomically(path, figure_bytes(drawing.draw(), dpi=150))


if __name__ == "__main__":
    main()
