"""A run's folder: its name, its lock and its record."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...utils.data.scenario import ScenarioData
from ...utils.errors import FladError, InputError, StaleRunError
from ...utils.files import digest, read_json, write_atomically, write_json
from ..config import Config, without
from ..config.plugins import loaded_sources
from ..config.settings import Machine
from .checkpoints import FORMAT_VERSION, Checkpoints, require_readable_version
from .fingerprints import PROJECT_HASHES, code_changes, code_fingerprint

log = logging.getLogger("flad")
SUPERSEDED = ".superseded-"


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
        content = read_json(self.path / name)
        require_readable_version(content, self.path / name)
        return content

    def config_values(self) -> dict[str, Any]:
        return read_json(self.path / "config.json")

    def checkpoints(self, seconds: float = 60) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints", self.read("run.json")["id"], seconds)

    def _lock(self) -> FileLock:
        # Beside the folder, so that it holds while --fresh renames it.
        return FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=0.2)

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = self._lock()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise FladError(f"Another process is already running in {self.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot use {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()

    @property
    def busy(self) -> bool:
        if not self.started:
            return False
        try:
            with self._lock():
                return False
        except Timeout:
            return True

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
            "code": code_fingerprint(config),
            "environments": [],
            "stale": [],
            "mixed": [],
        }
        write_json(self.path / "run.json", record)

    def update(self, **changes: Any) -> None:
        record = self.read("run.json")
        if record | changes != record:
            write_json(self.path / "run.json", record | changes)

    def verify(self, config: Config, data: ScenarioData, allow_stale: bool) -> list[str]:
        """Refuse another config's folder, and return why this run is stale, if it may be."""
        record = self.read("run.json")
        current = without(
            config.values(), *Machine.model_fields, "data_path", "train_seed", "optimizer"
        )
        stored = self.config_values()
        differing = [
            key for key, value in current.items() if not _agrees(stored.get(key, value), value)
        ]
        if not config.optimizer.is_plain and not _agrees(
            stored["optimizer"], config.optimizer.values()
        ):
            differing.append("optimizer")
        if differing or record["identity"] != config.identity():
            raise InputError(
                f"{self.path} holds a run with other settings "
                f"({', '.join(differing) or 'see run.json'}). Use --fresh to set it aside."
            )
        reasons = code_changes(record["code"], PROJECT_HASHES | code_fingerprint(config))
        if record["data"] != data.fingerprint:
            reasons.append("the data has changed")
        self.update(stale=reasons)
        if reasons and not allow_stale:
            state = "finished" if self.finished else "unfinished"
            raise StaleRunError(
                f"The {state} run in {self.path} is stale: {' and '.join(reasons)}. "
                "Use --fresh to run it anew (the old folder is kept), or --allow-stale to go on "
                "with it, marked as stale."
            )
        if reasons and not self.finished:
            if record["data"] != data.fingerprint:
                raise StaleRunError(f"{self.path} cannot resume on changed data. Use --fresh.")
            self.update(mixed=["it was resumed after the code had changed"])
        return reasons + self.read("run.json")["mixed"]


def _agrees(stored: Any, current: Any) -> bool:
    """Compare on the keys that both know: a later release may have added some."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return all(_agrees(stored[key], current[key]) for key in stored.keys() & current.keys())
    return bool(stored == current)
