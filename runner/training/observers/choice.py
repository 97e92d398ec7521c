"""The observers that a run's config asks for."""

from ...store.folder import RunFolder
from ..context import RunContext
from . import Observer
from .accuracy import EpochAccuracy, StepAccuracy
from .anytime import Anytime, answers_throughout
from .console import Console
from .flatness import Flatness, Snapshots
from .health import Health
from .loggers import LOGGERS
from .pace import Pace
from .position import PositionWriter
from .published import PublishedCurves
from .summary import RunSummary
from .transfer import FixedTestSet, Transfer


def observers_of(run: RunContext, folder: RunFolder | None, quiet: bool) -> list[Observer]:
    config, view = run.config, run.view
    settings, observers = config.settings, list[Observer]()
    if config.dataset.has_domains:
        fixed = config.dataset.has_fixed_test_set
        observers.append(FixedTestSet() if fixed else Transfer(run.features))
    if settings.single_pass and answers_throughout(run.plan):
        observers.append(Anytime(settings.anytime_every, run.plan, view))
    if settings.eval_every:
        observers.append(EpochAccuracy(settings.eval_every))
    if settings.step_eval:
        path = folder.path if folder else None
        observers.append(StepAccuracy(settings.step_eval, config.train_seed, path))
    if settings.track_flatness:
        observers.append(Flatness(settings.track_flatness, settings.label_smoothing))
    if folder and settings.snapshot_every:
        observers.append(Snapshots(settings.snapshot_every, folder.path / "snapshots"))
    if folder:
        loggers = (LOGGERS[name] for name in config.machine.loggers)
        observers += [logger(folder.path, config.values(), view) for logger in loggers]
    pace = Pace(run.plan, config.optimizer.rule.passes, view)
    observers += [pace, Console(config, pace, quiet), PublishedCurves(config)]
    if folder:
        observers.append(PositionWriter(folder, pace))
    return [*observers, RunSummary(config, view, run.device), Health()]
