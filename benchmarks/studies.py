"""The studies of exps/flad/, filled from the records that the project keeps of them."""

from functools import cache
from pathlib import Path

from flad.analysis.metrics import Spread
from flad.runner.report import pivots, statistics
from flad.runner.report.groups import Figure, Group
from flad.runner.report.pivot import Pivot
from flad.runner.report.study import Study
from flad.runner.report.sweep_files import study_of
from flad.runner.store.runs import Run, recorded_runs
from flad.runner.sweep.definition import load_sweep
from flad.runner.sweep.report_options import ReportOptions
from flad.utils.errors import InputError

ROOT = Path(__file__).resolve().parent.parent
PRESETS = ROOT / "exps" / "flad"


@cache
def records() -> list[Run]:
    return recorded_runs(PRESETS / "measured")


@cache
def study(preset: str) -> Study | None:
    """Return a preset's runs, or None if none of them has been recorded."""
    try:
        return study_of(load_sweep(PRESETS / f"{preset}.json"), records(), ROOT / "data")
    except InputError:
        return None


@cache
def pivot(preset: str) -> Pivot:
    """Return a preset's rows that have a result, each with all of its seeds."""
    if not (found := study(preset)):
        return Pivot([], ReportOptions.model_validate({}), ("", ""))
    return pivots(found.runs, [found])[0][1].finished()


def groups(preset: str) -> list[Group]:
    return pivot(preset).groups


def row(preset: str, *labels: object) -> Group | None:
    """Return the row that has all these values on its axes."""
    matches = (g for g in groups(preset) if all(label in g.labels.values() for label in labels))
    return next(matches, None)


def gap(one: Group | None, other: Group | None, figure: Figure = "aaa") -> Spread | None:
    return statistics.paired(one.by_seed(figure), other.by_seed(figure)) if one and other else None


def pooled_gap(preset: str, one: str, other: str, figure: str = "aaa") -> Spread | None:
    """Return one method's gain over another, averaged over all of a preset's learners."""
    found, gains = study(preset), []
    for learner in dict.fromkeys(run.config["model_name"] for run in (found.runs if found else ())):
        a, b = row(preset, learner, one), row(preset, learner, other)
        gains.append(
            statistics.differences(a.by_seed(figure), b.by_seed(figure)) if a and b else {}
        )
    return statistics.pooled(gains)
