"""Versioned files of tensors and plain data, and a run's set of checkpoints."""

import io
import json
import logging
import pickle
import shutil
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...models import Learner
from ...models.core.state import learner_state
from ...utils.errors import InputError
from ...utils.files import write_atomically
from .progress import Progress

FORMAT_VERSION = 2
log = logging.getLogger("flad")


class DamagedFileError(InputError):
    """A file is cut short or corrupt, as opposed to being somebody else's."""


class UnreadableFileError(InputError):
    """The system would not hand a file over, which says nothing about its content."""


def read_whole(path: Path) -> bytes:
    """Read before parsing: parsers report a failing disk as a damaged file."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except OSError as error:
        raise UnreadableFileError(
            f"Cannot read {path}: {error.strerror}. It is left as it is; put that right and run "
            "the same command again."
        ) from None


def read_stored_json(path: Path, remedy: str) -> dict[str, Any]:
    text = read_whole(path)
    try:
        content = json.loads(text)
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise DamagedFileError(f"{path} is cut short or damaged. {remedy}")
    return content


def require_readable_version(content: dict[str, Any], path: Path) -> None:
    version = content.get("format_version")
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by flad-cil.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade flad-cil to open it."
        )


def save_file(path: Path, kind: str, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({"format": f"flad-{kind}", "format_version": FORMAT_VERSION} | content, buffer)
    write_atomically(path, buffer.getbuffer())


def _verified(path: Path, kind: str) -> io.BytesIO:
    stored = read_whole(path)
    try:
        with zipfile.ZipFile(io.BytesIO(stored)) as archive:
            if archive.testzip() is not None:  # torch.load checks no checksums.
                raise zipfile.BadZipFile("wrong checksum")
    except MemoryError:
        raise
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise DamagedFileError(f"{path} is damaged, or is no flad-cil {kind} ({error}).") from None
    return io.BytesIO(stored)


def is_damaged(path: Path) -> bool:
    """Say whether a file of tensors exists and is not whole."""
    try:
        if path.exists():
            _verified(path, "file")
    except DamagedFileError:
        return True
    return False


def load_file(path: Path, kind: str) -> dict[str, Any]:
    """Read a file onto the CPU, without running any code in it."""
    try:
        content = torch.load(_verified(path, kind), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        content = None
    if not isinstance(content, dict) or content.get("format") != f"flad-{kind}":
        raise InputError(f"{path} is not a flad-cil {kind}.")
    require_readable_version(content, path)
    return content


class Checkpoints:
    """One checkpoint per finished task, and the two latest from within the current one."""

    def __init__(
        self, folder: Path, run_id: str, seconds: float = 60, keep_all: bool = True
    ) -> None:
        #: Called after each save.
        self.listeners: list[Callable[[], None]] = []
        self._keep_all = keep_all
        self._folder, self._run_id, self._seconds = folder, run_id, seconds
        self._recent = [folder / "latest.pt", folder / "previous.pt"]
        #: Where the outputs of long passes over images are kept until the run ends.
        self.passes = folder / "passes"
        self._saved_at, self._save_seconds = time.monotonic(), 0.0

    def task_path(self, task: int) -> Path:
        return self._folder / f"task-{task}.pt"

    def due(self) -> bool:
        # Waiting 50 times as long as a save took keeps saving under 2% on a slow disk.
        wait = max(self._seconds, 50 * self._save_seconds) if self._seconds else 0
        return time.monotonic() - self._saved_at >= wait

    def save(self, learner: Learner, progress: Progress, average: Learner | None = None) -> None:
        """Store the state. With weight averaging, the learner's holds its twin's as "average"."""
        started, (latest, previous) = time.monotonic(), self._recent
        twin = {"average": learner_state(average)} if average else {}
        content = {
            "run": self._run_id,
            "learner": learner_state(learner) | twin,
            "progress": progress.to_data(),
        }
        if progress.within_task:
            if latest.exists():
                latest.replace(previous)
            save_file(latest, "checkpoint", content)
        else:
            save_file(self.task_path(progress.task - 1), "checkpoint", content)
            for task in () if self._keep_all else range(progress.task - 1):
                self.task_path(task).unlink(missing_ok=True)
        for listener in self.listeners:
            listener()
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - started

    def load(self, path: Path) -> tuple[dict[str, Any], Progress]:
        try:
            return self._load(path)
        except DamagedFileError as error:
            raise DamagedFileError(
                f"{error} Running the run's config again repairs its last checkpoint, and --fresh "
                "makes them all anew."
            ) from None

    def _load(self, path: Path) -> tuple[dict[str, Any], Progress]:
        content = load_file(path, "checkpoint")
        if content.get("run") != self._run_id:
            raise InputError(f"{path} belongs to another run. Move it away, or use --fresh.")
        return content["learner"], Progress.from_data(content["progress"])

    def newest(self) -> tuple[dict[str, Any], Progress] | None:
        """Return the furthest state that can be read."""
        # Not glob, to which a folder that cannot be read looks empty.
        files = self._folder.iterdir() if self._folder.exists() else ()
        numbers = [p.stem.removeprefix("task-") for p in files if p.match("task-*.pt")]
        tasks = [
            self.task_path(n) for n in sorted(map(int, filter(str.isdigit, numbers)), reverse=True)
        ]
        found = []
        for candidates in (self._recent, tasks):
            for path in filter(Path.exists, candidates):
                try:
                    found.append(self._load(path))
                    break
                except DamagedFileError as error:
                    log.warning("%s Going back to an earlier one.", error)
                    path.replace(path.with_suffix(".damaged"))
        return max(found, key=lambda state: state[1].position, default=None)

    def drop_recent(self) -> None:
        for path in self._recent:
            path.unlink(missing_ok=True)
        shutil.rmtree(self.passes, ignore_errors=True)
