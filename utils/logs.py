"""Where log lines go."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

log = logging.getLogger("flad")


def warn_of_input(message: str) -> None:
    """Warn of something in the user's data: once in a command, and again in each run's log."""
    log.warning(message, extra={"of_input": True})


def tell_of_input(message: str) -> None:
    """Say how the user's input was read: once in a command, and again in each run's log."""
    log.info(message, extra={"of_input": True})


class _Console(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(logging.INFO)
        self._shown_from = level
        self.input_warnings: dict[str, logging.LogRecord] = {}

    def emit(self, record: logging.LogRecord) -> None:
        message, warning = record.getMessage(), record.levelno >= logging.WARNING
        if hasattr(record, "of_input"):
            if message in self.input_warnings:
                return
            self.input_warnings[message] = record
        if record.levelno < self._shown_from:
            return
        with suppress(OSError, UnicodeError):  # A closed pipe must not end a run.
            stream = sys.stderr if warning else sys.stdout
            tqdm.write(("Warning: " if warning else "") + message, file=stream)
            stream.flush()


class _LogFile(logging.FileHandler):
    failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        if not isinstance(error, OSError):
            super().handleError(record)
        elif not self.failed:
            self.failed = True
            log.warning("Cannot write %s: %s. The run goes on.", self.baseFilename, error.strerror)


@contextmanager
def _handled_by(handler: logging.Handler) -> Iterator[None]:
    level = log.level
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        with suppress(OSError):
            handler.close()


@contextmanager
def to_console(quiet: bool = False) -> Iterator[None]:
    """Print progress, or with `quiet` only warnings. An enclosing block's choice stands."""
    if any(isinstance(handler, _Console) for handler in log.handlers):
        yield
        return
    with _handled_by(_Console(logging.WARNING if quiet else logging.INFO)):
        yield


@contextmanager
def to_file(path: Path) -> Iterator[None]:
    handler = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for console in log.handlers:
        for record in console.input_warnings.values() if isinstance(console, _Console) else ():
            handler.handle(record)
    with _handled_by(handler):
        yield


@contextmanager
def silenced() -> Iterator[None]:
    disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = disabled
