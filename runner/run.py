"""Running a config: its seeds, and the folder and data of each."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..analysis.metrics import classifier_note
from ..utils.data.scenario import ScenarioData, load_scenario
from ..utils.extras import import_extra
from ..utils.files import digest, user_path
from ..utils.logs import to_console, to_file
from ..utils.team import team
from .admission import admit
from .assembly import train_run
from .config import Config, load_config
from .extension import load_extension
from .store.checkpoints import DamagedFileError
from .store.folder import RunFolder, folder_name
from .store.warning_file import collected_warnings
from .training.agreement import require_alike
from .training.joining import joined
from .training.observers import Observer
from .training.plan import PlannedPhase, plan_run
from .training.sharing import (
    Sharing,
)
from .training.signals import STOP_SIGNALS, deferred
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
            admit(config, plan, launch.data_dir)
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
                        train_run(
                            config,
                            plan,
                            data,
                            folder,
                            stop,
                            launch.observers,
                            launch.sharing,
                            launch.quiet,
                            launch.data_dir,
                        )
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
            train_run(config, plan, data, None, stop, launch.observers, None, True, launch.data_dir)
        stop.check()
    return team().from_first()
