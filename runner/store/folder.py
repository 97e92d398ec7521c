"""A run's folder: its name, its lock and its record."""

import itertools
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from ...utils.data.scenario import Layout, ScenarioData
from ...utils.errors import FladError, InputError
from ...utils.files import digest, read_json, when_closed, write_atomically, write_json
from ...utils.logs import log
from ..config import Config
from ..config.earlier import upgraded
from ..config.plugins import loaded_sources
from . import migrate
from .checkpoints import Checkpoints
from .code.version import CodeVersion
from .files import (
    FORMAT_VERSION,
    DamagedFileError,
    read_stored_json,
    require_readable_version,
)
from .later_figures import with_later_figures

SUPERSEDED = ".superseded-"
DATA_CHANGED = "the data has changed"
_REPAIR = "Run the command that made it again, which repairs it without training."
_START_OVER = "Use --fresh to run it anew (in a sweep, --redo-stale); the old folder is kept."


class BusyError(FladError):
    """Another process holds the run's folder."""


class Position(NamedTuple):
    """Where an unfinished run last said that it was."""

    task: int
    #: Counts from 1, in the phase at hand.
    epoch: int
    epochs: int
    host: str
    share_done: float
    seconds_left: float | None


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

    @property
    def has_progress(self) -> bool:
        return self.finished or any(self.path.glob("checkpoints/*.pt"))

    def read(self, name: str) -> dict[str, Any]:
        """Read run.json or results.json."""
        content = read_stored_json(self.path / name, _START_OVER if name == "run.json" else _REPAIR)
        require_readable_version(content, self.path / name)
        return content

    def record(self) -> dict[str, Any]:
        """Read run.json in today's format."""
        stored = self.read("run.json")
        if stored["format_version"] == FORMAT_VERSION:
            return stored
        return migrate.run_record(stored, self.config_values(), self.path)

    def layout(self) -> Layout:
        return Layout.from_json(self.record()["layout"])

    def config_values(self) -> dict[str, Any]:
        return upgraded(read_stored_json(self.path / "config.json", _REPAIR))

    def checkpoints(self, seconds: float = 60, keep_all: bool = True) -> Checkpoints:
        run_id = self.read("run.json")["id"]
        return Checkpoints(self.path / "checkpoints", run_id, seconds, keep_all)

    def tasks_done(self) -> int:
        tasks, saved = len(self.read("run.json")["layout"]["tasks"]), self.checkpoints().task_path
        return max((task + 1 for task in range(tasks) if saved(task).exists()), default=0)

    def results(self) -> dict[str, Any]:
        """Read results.json. A run that moved also gets all the hardware that its time is from."""
        used = {digest(e["hardware"]): e["hardware"] for e in self.read("run.json")["environments"]}
        moved = {"all_hardware": [*used.values()]} if len(used) > 1 else {}
        results = self.read("results.json") | moved
        return with_later_figures(self.config_values(), results) if self.has_config else results

    def figures(self) -> dict[str, Any] | None:
        """Return the results, or under their keys what an unfinished run has measured so far."""
        if self.finished:
            return self.results()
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
            names = (Path(f"{self.path}{SUPERSEDED}{number}") for number in itertools.count(1))
            kept = self.path.rename(next(name for name in names if not name.exists()))
            log.info("Starting afresh. The earlier run is kept in %s", kept)

    def create(self, config: Config, data: ScenarioData, code_version: CodeVersion) -> None:
        if self.has_progress:
            raise InputError(f"{self.path} has lost its run.json. Use --fresh to start over.")
        write_json(self.path / "config.json", config.values())
        for number, path in enumerate(map(Path, config.machine.plugins)):
            if path in loaded_sources:
                copy = self.path / "plugins" / f"{number}-{path.name}"
                write_atomically(copy, loaded_sources[path])
        record = {
            "format_version": FORMAT_VERSION,
            "id": digest([config.identity(), config.seed, config.train_seed, data.fingerprint]),
            "identity": config.identity(),
            "layout": data.layout.to_json(),
            "data": data.fingerprint,
            "data_stamp": data.stamp,
            **vars(code_version),
            "environments": [],
            "stale": [],
            "mixed": [],
        }
        write_json(self.path / "run.json", record)
        if edited := code_version.changed_on_disk():
            log.warning(
                "This process runs %s as it was when it was imported. Restart Python to use "
                "the edit.",
                ", ".join(edited),
            )

    def is_cut(self, name: str) -> bool:
        try:
            if (self.path / name).exists():
                read_stored_json(self.path / name, "")
        except DamagedFileError:
            return True
        return False

    @property
    def has_config(self) -> bool:
        return (self.path / "config.json").exists() and not self.is_cut("config.json")

    def data_path(self) -> Any:
        """Return where the run's own images were, or None if it has none or has lost its config."""
        return self.config_values().get("data_path") if self.has_config else None

    def code_version(self) -> CodeVersion:
        return CodeVersion.stored(self.record())

    def last_seen(self) -> list[str]:
        """Return the reasons for staleness that only the latest launch could check."""
        reasons = self.read("run.json")["stale"]
        return [text for text in reasons if text == DATA_CHANGED or "class " in text]

    def update(self, **changes: Any) -> None:
        record = self.record()
        # Format 1 did not record what a plugin imports, so from now on that is followed.
        learned = record["sources"] and self.read("run.json")["format_version"] == 1
        if learned or record | changes != record:
            write_json(self.path / "run.json", record | changes)

    def position(self) -> Position | None:
        with suppress(InputError, TypeError):
            return Position(**read_json(self.path / ".position.json"))
        return None

    def save_position(self, position: Position | None) -> None:
        if position:
            write_json(self.path / ".position.json", position._asdict())
        else:
            when_closed((self.path / ".position.json").unlink, missing_ok=True)

    @property
    def failure_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}.failed")

    def failure(self) -> str | None:
        """Return the first line of what a sweep's job left when it failed, if it did."""
        try:
            text = self.failure_path.read_text("utf-8", "replace")
        except FileNotFoundError:
            return None
        return text.partition("\n")[0] or "No reason was recorded."
