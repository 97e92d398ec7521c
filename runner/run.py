"""Running a config: its folder, its data, its observers and its results."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..analysis.figures import accuracy_figure
from ..analysis.metrics import classifier_note
from ..models import Learner
from ..models.core.state import restore_learner
from ..utils.data.scenario import Scenario, ScenarioData, load_scenario
from ..utils.extras import import_extra
from ..utils.files import digest, user_path, write_json
from ..utils.logs import to_console, to_file
from ..utils.plotting import save_figure
from ..utils.team import team
from .config import Config, load_config, without
from .config.labels import distinguish
from .extension import inherited_state, load_extension, save_memory
from .store.checkpoints import Checkpoints, DamagedFileError
from .store.fingerprints import Stamp
from .store.folder import RunFolder, folder_name
from .store.progress import Progress
from .store.results import summarise
from .store.warning_file import collected_warnings
from .training.agreement import copied_from_first, require_alike
from .training.devices import choose_device, configured, environment
from .training.joining import joined
from .training.loop import Trainer
from .training.observers import Observer, View
from .training.observers.accuracy import EpochAccuracy, StepAccuracy
from .training.observers.briefing import Briefing
from .training.observers.console import Console
from .training.observers.flatness import Flatness, Snapshots
from .training.observers.health import Health
from .training.observers.loggers import LOGGERS
from .training.plan import PlannedPhase, new_learner, plan_run, plan_warnings
from .training.sharing import (
    RunState,
    SharedPhases,
    Sharing,
    TeamPhases,
    phase_contexts,
    phase_keys,
)
from .training.signals import STOP_SIGNALS, StopRequest, deferred
from .training.split import for_processes

log = logging.getLogger("flad")
Results = dict[str, Any]


@dataclass(frozen=True)
class Launch:
    """How to run a config, as opposed to what it says."""

    output: Path = Path("runs")
    data_dir: Path = Path("data")
    fresh: bool = False
    allow_stale: bool = False
    quiet: bool = False
    sharing: Sharing | None = None
    stop_signals: Sequence[int] = STOP_SIGNALS
    observers: Sequence[Observer] = ()
    #: Whether a stale run is set aside and made anew.
    redo_stale: bool = False


def run(
    config: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    output: str | Path = "runs",
    data_dir: str | Path = "data",
    fresh: bool = False,
    allow_stale: bool = False,
    quiet: bool = False,
    trust_plugins: bool = False,
) -> Any:
    """Run, resume or read a config, given as a file or as keys and values.

    Returns the content of results.json with the run's `folder` added: one dict, or a list of them
    if the config has several seeds.
    """
    checked = load_config(config, (overrides or {}).items(), trust_plugins)
    results = run_seeds(
        checked, Launch(user_path(output), user_path(data_dir), fresh, allow_stale, quiet)
    )
    return results if len(results) > 1 else results[0]


def run_seeds(config: Config, launch: Launch) -> list[Results]:
    with to_console(launch.quiet), ExitStack() as stack:
        stack.enter_context(joined())
        if len(set(team().gather(digest([config.identity(), config.settings.model_dump()])))) > 1:
            stack.close()  # A script has given each process a run of its own.
        plan = plan_run(config, launch.data_dir)
        config = for_processes(config, plan, team().size)
        for name in config.machine.loggers:
            import_extra(name, name)
        configs = [config.for_seed(seed) for seed in config.seeds]
        folders = (RunFolder(launch.output / folder_name(each)) for each in configs)
        if launch.fresh or not all(folder.started for folder in folders):
            config.require_weights(launch.data_dir)
        if launch.fresh and len(configs) > 1:
            set_aside([locate(each, launch)[0] for each in configs if team().first])
            launch = replace(launch, fresh=False)
        require_alike({"the config": digest(config.identity()), "seed": config.seeds})
        return [(_run_seed if team().first else _assist)(each, plan, launch) for each in configs]


def load_data(config: Config, data_dir: Path) -> ScenarioData:
    if config.machine.continues:
        return load_extension(config, data_dir)
    return load_scenario(config.dataset, config.split, config.seed, data_dir)


def locate(config: Config, launch: Launch) -> tuple[RunFolder, ScenarioData | None]:
    """Find the run's folder. Other images under another path get their own; moved ones do not."""
    folder = RunFolder(launch.output / folder_name(config))
    if not folder.started or _has_same_paths(folder, config):
        return folder, None
    data = load_data(config, launch.data_dir)
    with suppress(DamagedFileError):  # Opening the run deals with that.
        if folder.read("run.json")["data"] != data.fingerprint:
            folder = RunFolder(launch.output / folder_name(config, f"data-{data.fingerprint[:6]}"))
    return folder, data


def _has_same_paths(folder: RunFolder, config: Config) -> bool:
    """An extension's images come from its own path, and from the run that it continues."""
    parent = config.machine.continues
    return folder.data_path() == config.values().get("data_path") and (
        not parent or folder.config_values().get("continues") == parent
    )


def set_aside(folders: list[RunFolder]) -> None:
    """Carry out --fresh for all runs at once, so that a stop halfway leaves no old result."""
    for folder in folders:
        folder.require_idle()
    for folder in (folder for folder in folders if folder.path.exists()):
        with folder.locked():
            folder.set_aside()


@contextmanager
def opened(config: Config, launch: Launch) -> Iterator[tuple[RunFolder, ScenarioData, list[str]]]:
    """Lock, check and repair the run's folder. Yields it, the data, and why the run is stale."""
    with collected_warnings() as warnings:
        folder, data = locate(config, launch)
        with folder.locked():
            data = data or load_data(config, launch.data_dir)
            if launch.fresh or (launch.redo_stale and folder.is_stale(config, data)):
                folder.set_aside()
            if not folder.started:
                folder.create(config, data)
            stale = folder.verify(config, data, launch.allow_stale)
            if folder.finished and folder.reopen_if_damaged(may_train=not stale):
                stale = folder.verify(config, data, launch.allow_stale)
            warnings.keep_in(None if folder.finished else folder.path)
            yield folder, data, stale


def _run_seed(config: Config, plan: list[PlannedPhase], launch: Launch) -> Results:
    with opened(config, launch) as (folder, data, stale):
        if team().from_first(folder.finished):
            log.info("Already finished: %s (--fresh runs it again)", folder.path)
        else:
            with to_file(folder.path / "train.log"):
                try:
                    with deferred(launch.stop_signals) as stop:
                        _train(config, plan, data, folder, launch, stop)
                except BaseException as error:
                    log.debug("Stopped: %s", error)
                    raise
            stop.check()
        if stale:
            log.warning("These results are stale: %s.", " and ".join(stale))
        results = folder.read("results.json")
        if note := classifier_note(results):
            log.info(note)
        return team().from_first(results | {"folder": str(folder.path), "stale": stale})


def _assist(config: Config, plan: list[PlannedPhase], launch: Launch) -> Results:
    """Train along with the first process, which alone reads and writes the run's folder."""
    finished = team().from_first()
    if not finished:
        data = load_data(config, launch.data_dir)
        with deferred(launch.stop_signals) as stop:
            _train(config, plan, data, None, replace(launch, quiet=True), stop)
        stop.check()
    return team().from_first()


def _train(
    config: Config,
    plan: list[PlannedPhase],
    data: ScenarioData,
    folder: RunFolder | None,
    launch: Launch,
    stop: StopRequest,
) -> None:
    settings, machine = config.settings, config.machine
    title = f"{settings.model_name} on {settings.dataset} under {config.optimizer.options.name}"
    log.info(
        "%s: %s, recipe %s, seed %d", title, settings.convnet_type, settings.recipe, config.seed
    )
    log.info("Folder: %s", folder and folder.path)
    for warning in plan_warnings(config, plan):
        log.warning(warning)
    device = choose_device(machine.device)
    with ExitStack() as stack:
        stack.enter_context(
            configured(device, settings.precision, machine.threads, machine.deterministic)
        )
        if team().size > 1:
            require_alike(_facts(config, data, device))
        keep_all = machine.keep_checkpoints == "all"
        checkpoints = folder.checkpoints(machine.checkpoint_seconds, keep_all) if folder else None
        state, progress, current = None, Progress(), dict[str, Any]()
        if folder and checkpoints:
            state, progress = _restored(config, checkpoints)
            current = _record_environment(folder, device, progress, len(data.layout.tasks))
        state, position = copied_from_first((state, progress.to_data()))
        progress = progress if folder else Progress.from_data(position)
        learner, average = _learner(config, data, state, progress, device), None
        if config.optimizer.options.average_decay is not None:
            average = _learner(
                config, data, state and state.get("average", state), progress, device
            )
        scenario = Scenario(data, config.dataset, device, machine.num_workers)
        view = View(average or learner, scenario, progress)
        observers = [
            stack.enter_context(closing(o))
            for o in _observers(config, plan, view, folder, launch, device)
        ]
        shared: SharedPhases | None = None
        watched = average or any(observer.needs_every_phase for observer in observers)
        if launch.sharing and checkpoints and not watched:
            contexts, former = phase_contexts(config, plan, data.fingerprint, current)
            here = RunState(learner, progress, plan, config.optimizer.rule, checkpoints)
            keys = phase_keys(config, plan)
            shared = SharedPhases(launch.sharing, keys, contexts, stop, former, here)
        together = team().size > 1 and team().from_first(shared is not None)
        Trainer(
            config,
            plan,
            scenario,
            learner,
            progress,
            device,
            checkpoints,
            stop,
            observers,
            TeamPhases(shared, learner, progress) if together else shared,
            average,
        ).train()
        if folder:
            _finish(config, data, folder, learner, view, observers, current)
        team().from_first()  # Until the results are written, no process may heed a signal.


def _facts(config: Config, data: ScenarioData, device: torch.device) -> dict[str, Any]:
    """Return what all processes of a run must have in common."""
    found, settings = environment(device), config.settings
    return {
        "train_seed": settings.train_seed,
        "the data": data.fingerprint,
        **{f"the version of {name}": version for name, version in found["versions"].items()},
        **{f"the revision of {name}": code for name, code in Stamp.of(config).code.items()},
        "the device": found["hardware"]["name"],
        "threads": found["hardware"]["threads"] if device.type == "cpu" else None,
    }


def _restored(config: Config, checkpoints: Checkpoints) -> tuple[dict[str, Any] | None, Progress]:
    """Return the learner's state that the run goes on from, if any, and its position."""
    if saved := checkpoints.newest():
        log.info("Resuming at task %d, phase %d, step %d.", *saved[1].position)
    elif config.machine.continues:
        saved = inherited_state(config)
        log.info("Extending %s from task %d on.", config.machine.continues, saved[1].task)
    return saved or (None, Progress())


def _finish(
    config: Config,
    data: ScenarioData,
    folder: RunFolder,
    learner: Learner,
    view: View,
    observers: list[Observer],
    current: dict[str, Any],
) -> None:
    settings, results = config.settings, summarise(config, data.layout, view.progress)
    results |= view.learner.extra_results()
    for observer in observers:
        results |= observer.results(view)
    exact = current["hardware"]["device"] == "cpu" and settings.precision == "tf32"
    results |= current | {"precision": "fp32" if exact else settings.precision}
    save_memory(folder.path / "memory.pt", config, learner, data)
    caption = f"{distinguish([config.values()])[0]} on {settings.dataset}"
    save_figure(accuracy_figure(results, caption), folder.path / "accuracy.png")
    # Written last: its presence is what marks a run as finished.
    write_json(folder.path / "results.json", results | {"stale": folder.read("run.json")["mixed"]})
    folder.checkpoints().drop_recent()
    for leftover in folder.path.rglob(".*.partial"):
        leftover.unlink()
    log.debug("Finished.")


def _learner(
    config: Config,
    data: ScenarioData,
    state: dict[str, Any] | None,
    progress: Progress,
    device: torch.device,
) -> Learner:
    """Return a new learner, or the one that `state` holds."""
    learner = new_learner(config, data.layout.framing, data.layout, pretrained=state is None)
    if state:
        tasks = data.layout.tasks[: progress.task + progress.within_task]
        restore_learner(learner, tasks, state, device)
    return learner


def _record_environment(
    folder: RunFolder, device: torch.device, progress: Progress, tasks: int
) -> dict[str, Any]:
    """Return where the run's last steps are taken."""
    record, current = folder.read("run.json"), environment(device)
    earlier = record["environments"]
    if earlier and progress.task == tasks:
        return earlier[-1]
    if record["mixed"] or any(_rounding(each) != _rounding(current) for each in earlier):
        progress.current.start = None  # No other run would end this phase with the same bits.
    if current not in earlier:
        if earlier and _rounding(current) not in map(_rounding, earlier):
            log.warning(
                "The hardware, the number of threads or processes, or versions have changed, so "
                "rounding will too."
            )
        folder.update(environments=[*earlier, current])
    return current


def _rounding(environment: dict[str, Any]) -> list[Any]:
    """Return what rounding depends on. The toolbox's own share in that is its revisions."""
    return [without(environment["versions"], "flad"), environment["hardware"]]


def _observers(
    config: Config,
    plan: list[PlannedPhase],
    view: View,
    folder: RunFolder | None,
    launch: Launch,
    device: torch.device,
) -> list[Observer]:
    settings, observers = config.settings, list(launch.observers)
    if settings.eval_every:
        observers.append(EpochAccuracy(settings.eval_every))
    if settings.step_eval:
        path = folder.path if folder else None
        observers.append(StepAccuracy(settings.step_eval, config.train_seed, path))
    if settings.track_flatness:
        observers.append(Flatness(settings.track_flatness))
    if folder and settings.snapshot_every:
        observers.append(Snapshots(settings.snapshot_every, folder.path / "snapshots"))
    if folder:
        loggers = (LOGGERS[name] for name in config.machine.loggers)
        observers += [logger(folder.path, config.values(), view) for logger in loggers]
    return [*observers, Console(config, plan, view, launch.quiet), Briefing(view, device), Health()]
