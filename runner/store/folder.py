"""A run's folder: its name, its lock and its record."""

import itertools
import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...utils.data.scenario import ScenarioData
from ...utils.errors import FladError, InputError, StaleRunError
from ...utils.files import digest, write_atomically, write_json
from ..config import Config, without
from ..config.earlier import upgraded
from ..config.plugins import loaded_sources
from ..config.settings import Machine
from .checkpoints import (
    FORMAT_VERSION,
    Checkpoints,
    DamagedFileError,
    is_damaged,
    read_stored_json,
    require_readable_version,
)
from .fingerprints import Stamp, describe_changes, is_live, unchanged_in_format_1
from .outdated import wrong_figures

log = logging.getLogger("flad")
SUPERSEDED = ".superseded-"
DATA_CHANGED = "the data has changed"
_REPAIR = "Run the command that made it again, which repairs it without training."
_START_OVER = "Use --fresh to run it anew (in a sweep, --redo-stale); the old folder is kept."


class BusyError(FladError):
    """Another process holds the run's folder."""


def folder_name(config: Config, suffix: str = "") -> Path:
    """Return EXPERIMENT/seed-N, where the experiment's name ends in a hash of its settings."""
    settings = config.settings
    words = [settings.prefix, settings.model_name, settings.dataset, config.optimizer.options.name]
    experiment = "-".join(filter(None, [*words, digest(config.identity())[:10], suffix]))
    training = "" if config.train_seed == config.seed else f"-train-{config.train_seed}"
    return Path(experiment) / f"seed-{config.seed}{training}"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def started(self) -> bool:
        return (self.path / "run.json").exists()

    @property
    def finished(self) -> bool:
        return (self.path / "results.json").exists()

    def read(self, name: str) -> dict[str, Any]:
        """Read run.json or results.json."""
        content = read_stored_json(self.path / name, _START_OVER if name == "run.json" else _REPAIR)
        require_readable_version(content, self.path / name)
        return content

    def config_values(self) -> dict[str, Any]:
        return upgraded(read_stored_json(self.path / "config.json", _REPAIR))

    def checkpoints(self, seconds: float = 60, keep_all: bool = True) -> Checkpoints:
        return Checkpoints(
            self.path / "checkpoints", self.read("run.json")["id"], seconds, keep_all
        )

    def tasks_done(self) -> int:
        tasks, saved = len(self.read("run.json")["layout"]["tasks"]), self.checkpoints().task_path
        return max((task + 1 for task in range(tasks) if saved(task).exists()), default=0)

    def figures_so_far(self) -> dict[str, Any] | None:
        """Return what an unfinished run has measured, under the keys of results.json."""
        if not (done := self.tasks_done()):
            return None
        record, checkpoints = self.read("run.json"), self.checkpoints()
        progress = checkpoints.load(checkpoints.task_path(done - 1))[1]
        curves = (key for key in progress.tasks[-1] if key.endswith(("top1", "matrix")))
        return {
            **{key: [task.get(key) for task in progress.tasks] for key in curves},
            "classes_seen": [task["total"] for task in record["layout"]["tasks"]],
            "phases": progress.phases,
            **record["environments"][-1],
        }

    def _beside(self, suffix: str) -> Path:
        # Not inside the folder, so that a lock holds while --fresh renames it.
        return self.path.with_name(f".{self.path.name}.{suffix}")

    def _lock(self) -> FileLock:
        return FileLock(self._beside("lock"), timeout=0.2)

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = self._lock()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise self._taken() from None
        except OSError as error:
            raise InputError(f"Cannot use {self.path}: {error.strerror}.") from None
        job = f" (Slurm job {os.environ['SLURM_JOB_ID']})" if "SLURM_JOB_ID" in os.environ else ""
        try:
            with suppress(OSError):
                holder = f"process {os.getpid()} on {socket.gethostname()}{job}"
                self._beside("holder").write_text(holder, "utf-8")
            yield
        finally:
            with suppress(OSError):
                self._beside("holder").unlink()
            lock.release()

    def _taken(self) -> BusyError:
        return BusyError(f"Another process is already running in {self.path}: {self.holder()}.")

    def require_idle(self) -> None:
        if self.busy:
            raise self._taken()

    def holder(self) -> str:
        """Name the process that last took the lock."""
        with suppress(OSError):
            return self._beside("holder").read_text("utf-8", "replace") or "an unknown process"
        return "an unknown process"

    @property
    def busy(self) -> bool:
        if not self._beside("lock").exists():
            return False
        try:
            with self._lock():
                return False
        except Timeout:
            return True
        except OSError:  # Somebody else's folder, or a read-only one.
            return self._beside("holder").exists()

    def set_aside(self) -> None:
        if self.path.exists():
            names = (
                self.path.with_name(f"{self.path.name}{SUPERSEDED}{n}") for n in itertools.count(1)
            )
            kept = self.path.rename(next(name for name in names if not name.exists()))
            log.info("Starting afresh. The earlier run is kept in %s", kept)

    def create(self, config: Config, data: ScenarioData) -> None:
        if self.finished or any(self.path.glob("checkpoints/*.pt")):
            raise InputError(
                f"{self.path} has lost its run.json. Use --fresh to start over beside it."
            )
        write_json(self.path / "config.json", config.values())
        for number, path in enumerate(map(Path, config.machine.plugins)):
            if path in loaded_sources:
                write_atomically(
                    self.path / "plugins" / f"{number}-{path.name}", loaded_sources[path]
                )
        record = {
            "format_version": FORMAT_VERSION,
            "id": digest([config.identity(), config.seed, config.train_seed, data.fingerprint]),
            "identity": config.identity(),
            "layout": data.layout.to_json(),
            "data": data.fingerprint,
            **vars(stamp := Stamp.of(config)),
            "environments": [],
            "stale": [],
            "mixed": [],
        }
        write_json(self.path / "run.json", record)
        if edited := stamp.changed_on_disk():
            log.warning(
                "This process runs %s as it was when it was imported. Restart Python to use "
                "the edit.",
                ", ".join(edited),
            )

    def _is_cut(self, name: str) -> bool:
        try:
            if (self.path / name).exists():
                read_stored_json(self.path / name, "")
        except DamagedFileError:
            return True
        return False

    def data_path(self) -> Any:
        """Return where the run's own images were, or None if it has none or has lost its config."""
        lost = self._is_cut("config.json") or not (self.path / "config.json").exists()
        return None if lost else self.config_values().get("data_path")

    def _restore_config(self, config: Config) -> None:
        path = self.path / "config.json"
        lost = self._is_cut(path.name) or not path.exists()
        if lost and self.read("run.json")["identity"] == config.identity():
            log.warning("%s was damaged or missing, and is written anew.", path)
            write_json(path, config.values())

    def reopen_if_damaged(self, may_train: bool) -> bool:
        """Make a finished run unfinished if a file that it ended with is not whole.

        Files that are missing were deleted on purpose, and do not count.
        """
        last = self.checkpoints().task_path(len(self.read("run.json")["layout"]["tasks"]) - 1)
        memory, results = self.path / "memory.pt", self.path / "results.json"
        if self._is_cut(results.name):
            damaged = results
        elif may_train and is_damaged(last):
            damaged = last
        elif may_train and last.exists() and is_damaged(memory):
            damaged = memory
        else:
            return False
        results.replace(self.path / "results.earlier.json")
        log.warning("%s is damaged, so the run goes on from its last whole checkpoint.", damaged)
        return True

    def stamp(self) -> Stamp:
        return Stamp.stored(self.read("run.json"), self.config_values(), self.path)

    def last_seen(self) -> list[str]:
        """Return the reasons for staleness that only the latest launch could check."""
        reasons = self.read("run.json")["stale"]
        return [
            text for text in reasons if text == DATA_CHANGED or re.search("class |patch ", text)
        ]

    def update(self, **changes: Any) -> None:
        record = self.read("run.json")
        if record | changes != record:
            write_json(self.path / "run.json", record | changes)

    def verify(self, config: Config, data: ScenarioData, allow_stale: bool) -> list[str]:
        """Refuse another config's folder, and return why this run is stale, if it may be."""
        record = self.read("run.json")
        self._restore_config(config)
        elsewhere = ("data_path", "pretrained", "train_seed", "optimizer")
        current = without(config.values(), *Machine.model_fields, *elsewhere)
        stored = self.config_values()
        differing = [
            key for key, value in current.items() if not _agrees(stored.get(key, value), value)
        ]
        if not config.optimizer.is_plain and not _agrees(
            stored["optimizer"], config.optimizer.values()
        ):
            differing.append("optimizer")
        if record["identity"] != config.identity():
            raise InputError(
                f"{self.path} holds a run with other settings "
                f"({', '.join(differing) or 'see run.json'}). Use --fresh to set it aside."
            )
        changed = self._changed_code(config)
        other_data = [DATA_CHANGED] if record["data"] != data.fingerprint else []
        self.update(stale=describe_changes(list(filter(is_live, changed))) + other_data)
        reasons = describe_changes(changed) + other_data
        with suppress(DamagedFileError):
            reasons += wrong_figures(stored, self.read("results.json")) if self.finished else []
        if differing:
            reasons.append(f"the default of {', '.join(differing)} has changed")
        if reasons and not allow_stale:
            state = "finished" if self.finished else "unfinished"
            raise StaleRunError(
                f"The {state} run in {self.path} is stale: {' and '.join(reasons)}. "
                "Use --fresh to run it anew (in a sweep, --redo-stale; the old folder is kept), "
                "or --allow-stale to go on with it, marked as stale."
            )
        if reasons and not self.finished:
            if record["data"] != data.fingerprint:
                raise StaleRunError(f"{self.path} cannot resume on changed data. Use --fresh.")
            self.update(mixed=["it was resumed after the code had changed"])
        return reasons + self.read("run.json")["mixed"]

    def is_stale(self, config: Config, data: ScenarioData) -> bool:
        try:
            return self.started and bool(self.verify(config, data, allow_stale=False))
        except (StaleRunError, DamagedFileError):
            return True

    def _changed_code(self, config: Config) -> list[str]:
        record, stored, current = self.read("run.json"), self.stamp(), Stamp.of(config)
        changed = stored.changed_in(current)
        if record["format_version"] == 1:
            changed = [name for name in changed if not is_live(name)]
            listed = {f"file {Path(plugin).name}" for plugin in config.machine.plugins}
            unrecorded = current.sources.keys() - stored.code.keys() - listed
            changed = [name for name in changed if name not in unrecorded]
            if not unchanged_in_format_1(record["code"], config):
                changed += [name for name in record["code"] if is_live(name)]
            if not changed and set(current.code.values()) != {"1"}:
                # Format 1 knew too little of the user's own code to follow its later edits.
                self.update(format_version=FORMAT_VERSION, **vars(current))
                if any(map(is_live, current.code)):
                    log.warning(
                        "%s is from release 0.1, which missed some edits to a notebook's classes. "
                        "If you have edited yours since, use --fresh.",
                        self.path,
                    )
        elif not changed and current.sources != stored.sources:
            self.update(**vars(current))  # The user's files have moved.
        # An edit that this process has not imported must not be answered with the old result.
        unloaded = current.changed_on_disk() if self.finished else []
        return changed + [f"{name}: restart Python" for name in unloaded if name not in changed]


def _agrees(stored: Any, current: Any) -> bool:
    """Compare on the keys that both know: a later release may have added some."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return all(_agrees(stored[key], current[key]) for key in stored.keys() & current.keys())
    return bool(stored == current)
