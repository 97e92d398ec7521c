"""Putting one run together: its device, learner and observers, and then its results."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...analysis.figures import accuracy_figure
from ...utils.data.scenario import Layout, ScenarioData
from ...utils.data.task_samples import Scenario
from ...utils.distributed import process_group
from ...utils.files import write_json
from ...utils.logs import log
from ...utils.plotting import save_figure
from ..config import Config, without
from ..config.labels import distinguish
from ..store.checkpoints import Checkpoints
from ..store.code.running import running_code
from ..store.folder import RunFolder
from ..store.progress import Progress
from ..store.results import summarise
from .context import RunContext
from .device.peak_memory import PeakMemory
from .device.setup import choose_device, configured, environment
from .distributed.sync import broadcast_tensors, require_same_on_all_ranks
from .learners import Learners
from .loop import train
from .observers import Observer, View
from .observers.choice import observers_of
from .plan import PlannedPhase, new_learner, plan_warnings
from .run_data import save_memory
from .sharing import Sharing, shared_phases
from .signals import STOP_SIGNALS, StopRequest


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


def train_run(
    config: Config,
    plan: list[PlannedPhase],
    data: ScenarioData,
    folder: RunFolder | None,
    launch: Launch,
    stop: StopRequest,
) -> None:
    """Train from the newest checkpoint to the end. Only the first process has the `folder`."""
    settings, machine = config.settings, config.machine
    title = f"{settings.model_name} on {settings.dataset} under {config.optimizer.options.name}"
    log.info(f"{title}: {settings.convnet_type}, recipe {settings.recipe}, seed {config.seed}")
    log.info("Folder: %s", folder and folder.path)
    for warning in plan_warnings(config, plan):
        log.warning(warning)
    device = choose_device(machine.device)
    with (
        configured(device, settings.precision, machine.threads, machine.deterministic),
        ExitStack() as stack,
    ):
        if process_group().world_size > 1:
            require_same_on_all_ranks(_facts(config, data, device))
        keep_all = machine.keep_checkpoints == "all"
        checkpoints = folder.checkpoints(machine.checkpoint_seconds, keep_all) if folder else None
        state, progress, current = None, Progress(), environment(device)
        if folder and checkpoints:
            state, progress = _restored(config, checkpoints)
            current = _record_environment(folder, device, progress, len(data.layout.tasks))
        state, position = broadcast_tensors((state, progress.to_data()))
        progress = progress if folder else Progress.from_data(position)
        learners = _learners(config, data.layout, state, progress, device)
        scenario = Scenario(data, config.dataset, device, machine.num_workers)
        memory = stack.enter_context(closing(PeakMemory(device)))
        run = RunContext(config, plan, scenario, learners, progress, checkpoints, stop, memory)
        observers = [*launch.observers, *observers_of(run, folder, launch.quiet or not folder)]
        run.observers = [stack.enter_context(closing(observer)) for observer in observers]
        train(run, shared_phases(run, launch.sharing, [data.fingerprint, _rounding(current)]))
        if folder:
            save_memory(folder.path / "memory.pt", config, learners.all, data, launch.data_dir)
            _finish(config, data, folder, run.view, observers, current)
        process_group().broadcast()  # Until the results are written, no process may heed a signal.


def _facts(config: Config, data: ScenarioData, device: torch.device) -> dict[str, Any]:
    """Return what all processes of a run must have in common."""
    found, settings, code_version = environment(device), config.settings, running_code(config)
    revisions = code_version.revisions | code_version.edited | code_version.code
    return {
        "train_seed": settings.train_seed,
        "the data": data.fingerprint,
        **{f"the version of {name}": version for name, version in found["versions"].items()},
        **{f"the revision of {name}": revision for name, revision in revisions.items()},
        "the device": found["hardware"]["name"],
        "threads": found["hardware"]["threads"] if device.type == "cpu" else None,
    }


def _restored(config: Config, checkpoints: Checkpoints) -> tuple[dict[str, Any] | None, Progress]:
    """Return the learner's state that the run goes on from, if any, and its position."""
    if saved := checkpoints.newest():
        log.info("Resuming at task %d, phase %d, step %d.", *saved[1].position)
    elif config.machine.continues:
        from .extension import inherited_state

        saved = inherited_state(config)
        log.info("Extending %s from task %d on.", config.machine.continues, saved[1].task)
    return saved or (None, Progress())


def _finish(
    config: Config,
    data: ScenarioData,
    folder: RunFolder,
    view: View,
    observers: list[Observer],
    current: dict[str, Any],
) -> None:
    settings, results = config.settings, summarise(config, data, view.progress)
    results |= {**data.facts, **view.learner.extra_results()}
    for observer in observers:
        results |= observer.results(view)
    exact = current["hardware"]["device"] == "cpu" and settings.precision == "tf32"
    results |= current | {"precision": "fp32" if exact else settings.precision}
    caption = f"{distinguish([config.values()])[0]} on {settings.dataset}"
    save_figure(partial(accuracy_figure, results, caption), folder.path / "accuracy.png")
    # Written last: its presence is what marks a run as finished.
    write_json(folder.path / "results.json", results | {"stale": folder.read("run.json")["mixed"]})
    folder.checkpoints().drop_recent()
    for leftover in folder.path.rglob(".*.partial"):
        leftover.unlink()
    log.debug("Finished.")


def _learners(
    config: Config,
    layout: Layout,
    state: dict[str, Any] | None,
    progress: Progress,
    device: torch.device,
) -> Learners:
    """Return a new learner, or the one that `state` holds."""
    new = partial(new_learner, config, layout.input_format, layout, pretrained=state is None)
    decay = config.optimizer.options.average_decay
    if decay is None:
        learners = Learners(new(), device)
    else:
        from .ema import LearnersWithEMA

        learners = LearnersWithEMA(new(), new(), decay, device)
    if state:
        learners.restore(layout.tasks[: progress.task + progress.within_task], state)
    return learners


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
