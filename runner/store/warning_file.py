"""warnings.txt: what a run has warned of, for those who did not watch it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...utils.logs import log

_NAME = "warnings.txt"


def stored_warnings(folder: Path) -> list[str]:
    with suppress(OSError):
        # The last piece is empty, or is still being written.
        return (folder / _NAME).read_text("utf-8", "replace").split("\n")[:-1]
    return []


class Warnings(logging.Handler):
    """The distinct warnings so far, each as one line."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []
        self._folder: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        line = " ".join(record.getMessage().split())
        if line not in self.lines:
            self.lines.append(line)
            self._write()

    def keep_in(self, folder: Path | None) -> None:
        """Add these warnings, and later ones, to a run's file."""
        self._folder = folder
        self._write()

    def _write(self) -> None:
        if self._folder is None:
            return
        stored = stored_warnings(self._folder)
        if new := [f"{line}\n" for line in self.lines if line not in stored]:
            with suppress(OSError), (self._folder / _NAME).open("ab") as file:
                file.write("".join(new).encode(errors="backslashreplace"))


@contextmanager
def collected_warnings() -> Iterator[Warnings]:
    log.addHandler(warnings := Warnings())
    try:
        yield warnings
    finally:
        log.removeHandler(warnings)
