"""A run's set of checkpoints."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...utils.errors import InputError
from ...utils.files import when_closed
from ...utils.logs import log
from . import migrate
from .files import DamagedFileError, load_file, save_file
from .progress import Progress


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
        #: Where the outputs of long passes over images are kept until the run or the task ends.
        self.run_passes, self.task_passes = folder / "passes", folder / "passes" / "task"
        self._saved_at, self._save_seconds = time.monotonic(), 0.0

    def task_path(self, task: int) -> Path:
        return self._folder / f"task-{task}.pt"

    def due(self) -> bool:
        # Waiting 50 times as long as a save took keeps saving under 2% on a slow disk.
        wait = max(self._seconds, 50 * self._save_seconds) if self._seconds else 0
        return time.monotonic() - self._saved_at >= wait

    def save(self, learner: dict[str, Any], progress: Progress) -> None:
        started, (latest, previous) = time.monotonic(), self._recent
        content = {"run": self._run_id, "learner": learner, "progress": progress.to_data()}
        if progress.within_task:
            if latest.exists():
                when_closed(latest.replace, previous)
            save_file(latest, "checkpoint", content)
        else:
            save_file(self.task_path(progress.task - 1), "checkpoint", content)
            for task in () if self._keep_all else range(progress.task - 1):
                when_closed(self.task_path(task).unlink, missing_ok=True)
            shutil.rmtree(self.task_passes, ignore_errors=True)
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
        return content["learner"], Progress.from_data(migrate.progress(content["progress"]))

    def newest(self) -> tuple[dict[str, Any], Progress] | None:
        """Return the furthest state that can be read."""
        # Not glob, to which a folder that cannot be read looks empty.
        files = self._folder.iterdir() if self._folder.exists() else ()
        numbers = [p.stem.removeprefix("task-") for p in files if p.match("task-*.pt")]
        tasks = [*map(self.task_path, sorted(map(int, filter(str.isdigit, numbers))))][::-1]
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
            when_closed(path.unlink, missing_ok=True)
        shutil.rmtree(self.run_passes, ignore_errors=True)
