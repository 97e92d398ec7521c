"""Running a config: its seeds, and the folder and data of each."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..analysis.metrics import classifier_note
from ..utils.data.scenario import ScenarioData
from ..utils.distributed import process_group
from ..utils.errors import InputError
from ..utils.extras import import_extra
from ..utils.files import Paths, digest, user_path
from ..utils.logs import log, to_console, to_file
from .config import Config, Overrides, as_pairs
from .config.resolution import load_config
from .store.code.running import running_code
from .store.files import DamagedFileError
from .store.folder import RunFolder, folder_name
from .store.results import never_ruled
from .store.validity import is_stale, reopen_if_damaged, verify
from .store.warning_file import collected_warnings
from .training.distributed.batch_split import for_processes
from .training.distributed.launch import init_process_group
from .training.distributed.sync import require_same_on_all_ranks
from .training.observers.loggers import require_login
from .training.plan import PlannedPhase, plan_run, plan_warnings
from .training.preflight import preflight
from .training.run_data import load_data
from .training.signals import deferred
from .training.trainer import Launch, train_run

Results = dict[str, Any]


def run(
    config: str | Path | Mapping[str, Any],
    overrides: Overrides = None,
    *,
    output: str | Path = "runs",
    data_dir: str | Path = "data",
    plugin: Paths = (),
    fresh: bool = False,
    allow_stale: bool = False,
    quiet: bool = False,
    trust_plugins: bool = False,
    dry_run: bool = False,
    cflat: bool = False,
    rho: float | None = None,
    lamb: float | None = None,
) -> Any:
    """Run, resume or read a config, given as a file or as keys and values.

    Returns the content of results.json with the run's `folder` added: one dict, or a list of them
    if the config has several seeds. A `dry_run` returns its `config`, `phases` and `folders`, and
    as `data_error` why the run would find no data.
    """
    flags: list[tuple[str, Any]] = [("cflat", True)] if cflat else []
    flags += [(key, value) for key, value in (("rho", rho), ("lamb", lamb)) if value is not None]
    launch = Launch(user_path(output), user_path(data_dir), fresh, allow_stale, quiet)
    with to_console(quiet):
        checked = load_config(config, flags + as_pairs(overrides, plugin), trust_plugins)
        if dry_run:
            return _planned(checked, launch)
        results = run_seeds(checked, launch)
    return results if len(results) > 1 else results[0]


def _planned(config: Config, launch: Launch) -> dict[str, Any]:
    plan = plan_run(config, launch.data_dir)
    config = for_processes(config, plan, process_group().world_size)
    preflight(config, plan, launch.data_dir, fetch=False)
    for warning in plan_warnings(config, plan):
        log.warning(warning)
    folders = [launch.output / folder_name(config.for_seed(seed)) for seed in config.seeds]
    problem = None
    try:
        config.dataset.require_data(launch.data_dir)
    except InputError as error:
        problem = str(error)
    return {"config": config.values(), "phases": plan, "folders": folders, "data_error": problem}


def run_seeds(config: Config, launch: Launch) -> list[Results]:
    with to_console(launch.quiet), ExitStack() as stack:
        stack.enter_context(init_process_group())
        own = digest([config.identity(), config.settings.model_dump()])
        if any(other != own for other in process_group().all_gather(own)):
            stack.close()  # A script has given each process a run of its own.
        plan = plan_run(config, launch.data_dir)
        config = for_processes(config, plan, process_group().world_size)
        for name in config.machine.loggers:
            import_extra(name, name)
        configs = [config.for_seed(seed) for seed in config.seeds]
        folders = [RunFolder(launch.output / folder_name(each)) for each in configs]
        if process_group().is_main and (launch.fresh or not all(f.finished for f in folders)):
            require_login(config.machine.loggers)
        if launch.fresh or not all(folder.started for folder in folders):
            preflight(config, plan, launch.data_dir)
        if launch.fresh and len(configs) > 1:
            set_aside([locate(each, launch)[0] for each in configs if process_group().is_main])
            launch = replace(launch, fresh=False)
        require_same_on_all_ranks({"the config": digest(config.identity()), "seed": config.seeds})
        return [
            (_run_seed if process_group().is_main else _run_on_other_rank)(each, plan, launch)
            for each in configs
        ]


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
            redo = launch.redo_stale or not folder.has_progress
            if launch.fresh or (redo and is_stale(folder, config, data)):
                folder.set_aside()
            if not folder.started:
                folder.create(config, data, running_code(config))
            stale = verify(folder, config, data.fingerprint, launch.allow_stale)
            if folder.finished and reopen_if_damaged(folder, may_train=not stale):
                stale = verify(folder, config, data.fingerprint, launch.allow_stale)
            warnings.keep_in(None if folder.finished else folder.path)
            yield folder, data, stale


def _run_seed(config: Config, plan: list[PlannedPhase], launch: Launch) -> Results:
    with opened(config, launch) as (folder, data, stale):
        if process_group().broadcast(folder.finished):
            log.info("Already finished: %s (--fresh runs it again)", folder.path)
        else:
            with to_file(folder.path / "train.log"):
                try:
                    with deferred(launch.stop_signals) as stop:
                        train_run(config, plan, data, folder, launch, stop)
                except BaseException as error:
                    log.debug("Stopped: %s", error)
                    raise
            stop.check()
        if stale:
            log.warning("These results are stale: %s.", " and ".join(stale))
        results = folder.results()
        if not config.optimizer.is_plain and never_ruled(results):
            log.warning("No step of this run followed %s.", config.optimizer.options.name)
        if note := classifier_note(results):
            log.info(note)
        return process_group().broadcast(results | {"folder": str(folder.path), "stale": stale})


def _run_on_other_rank(config: Config, plan: list[PlannedPhase], launch: Launch) -> Results:
    """Train along with the first process, which alone reads and writes the run's folder."""
    finished = process_group().broadcast()
    if not finished:
        data = load_data(config, launch.data_dir)
        with deferred(launch.stop_signals) as stop:
            train_run(config, plan, data, None, launch, stop)
        stop.check()
    return process_group().broadcast()
