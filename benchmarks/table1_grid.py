"""One benchmark of the FLAD paper's Table 1, with our recorded cells beside the paper's."""

from functools import cache

from studies import records

from flad.runner.compare import comparison_report
from flad.runner.compare.verdicts import Comparison
from flad.runner.config.labels import proper
from flad.runner.published.figures import TABLE_1, Published, bundled

LEARNERS = ("replay", "icarl", "wa", "foster", "memo", "podnet")
OPTIMIZERS = ("sgd", "sam", "gam", "cflat", "flad")


@cache
def papers() -> list[Published]:
    return [row for row in bundled() if row.source == TABLE_1]


@cache
def ours() -> dict[Published, Comparison]:
    """Return the finished runs of the preset table1.json, by the paper's cell."""
    whole = [run for run in records() if run.results and run.config["recipe"] == "cflat"]
    found = comparison_report(whole, papers()).comparisons
    return {each.published: each for each in found if not each.match.departures}


def cell(learner: str, optimizer: str) -> str:
    place = learner, optimizer, "cifar100", 10
    row = next(r for r in papers() if (r.method, r.optimizer, r.dataset, r.tasks) == place)
    theirs = f"({row.aaa:.1f} / {row.acc:.1f})"
    if not (own := ours().get(row)):
        return f"not run {theirs}"
    return f"**{own.ours('aaa'):.1f} / {own.ours('acc'):.1f}** {theirs}"


def header() -> list[str]:
    return ["", *(proper("optimizer", name) for name in OPTIMIZERS)]


def rows() -> list[list[str]]:
    return [
        [proper("model_name", learner), *(cell(learner, name) for name in OPTIMIZERS)]
        for learner in LEARNERS
    ]


def coverage() -> str:
    near = sum(each.verdict.startswith("within") for each in ours().values())
    return (
        f"We have run {len(ours())} of the table's {len(papers())} cells, with {near} within the "
        "paper's deviations."
    )
