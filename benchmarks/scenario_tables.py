"""The rows of the results page's tables on Split and permuted MNIST."""

from collections.abc import Iterator

from studies import gap, pivot, row

from flad.analysis.metrics import Spread, mean_of_tasks
from flad.runner.compare.verdicts import compare_group
from flad.runner.published.figures import bundled
from flad.runner.report import statistics
from flad.runner.report.columns import COLUMNS, Results
from flad.runner.report.groups import Figure, Group

SPLIT, PERMUTED = "../scenarios/split_mnist", "../scenarios/permuted_mnist"
BASELINE = "ER, 500"


def last_mean(results: Results) -> float:
    return mean_of_tasks(results["accuracy_matrix"][-1])


def _beside(group: Group | None, classifier: str) -> str:
    """Give our figure with the paper's in brackets, and their distance in its deviations."""
    for each in compare_group(group, bundled()) if group else ():
        theirs = each.published
        if each.classifier == classifier and theirs.acc and theirs.acc_std and each.finished:
            ours = Spread.of([*each.by_seed("acc").values()])
            text = COLUMNS["acc"].text(ours.mean, ours.deviation)
            if each.match.departures:
                return text
            distance = (ours.mean - theirs.acc) / theirs.acc_std
            return f"{text} ({theirs.acc:.2f} ± {theirs.acc_std:.2f}; {distance:+.1f})"
    return ""


def published_rows() -> Iterator[list[str]]:
    for entry in pivot(SPLIT):
        split = _beside(entry.group, "head"), _beside(entry.group, "task-aware")
        yield [entry.name, *split, _beside(row(PERMUTED, entry.name), "head")]


def rule_rows() -> Iterator[list[str]]:
    figures: list[Figure] = [last_mean, "anytime_auc"]
    for name in (entry.name for entry in pivot(SPLIT) if entry.group.rule != "sgd"):
        gaps = (gap(row(p, name), row(p, BASELINE), f) for p in (SPLIT, PERMUTED) for f in figures)
        yield [name, *(statistics.gap_with_interval(g) if g else "" for g in gaps)]
