"""A run's folder: its name, its lock and its record."""

import itertools
import logging
import re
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
from .fingerprints import Stamp, describe_changes, is_live, unchanged_in_format_1

log = logging.getLogger("flad")
SUPERSEDED = ".superseded-"
DATA_CHANGED = "the data has changed"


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

    def checkpoints(self, seconds: float = 60, keep_all: bool = True) -> Checkpoints:
        return Checkpoints(
            self.path / "checkpoints", self.read("run.json")["id"], seconds, keep_all
        )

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
        if record["identity"] != config.identity():
            raise InputError(
                f"{self.path} holds a run with other settings "
                f"({', '.join(differing) or 'see run.json'}). Use --fresh to set it aside."
            )
        changed = self._changed_code(config)
        other_data = [DATA_CHANGED] if record["data"] != data.fingerprint else []
        self.update(stale=describe_changes(list(filter(is_live, changed))) + other_data)
        reasons = describe_changes(changed) + other_data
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
        except StaleRunError:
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
