"""Where log lines go."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

log = logging.getLogger("flad")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        with suppress(OSError, UnicodeError):  # A closed pipe must not end a run.
            stream = sys.stderr if warning else sys.stdout
            tqdm.write(("Warning: " if warning else "") + record.getMessage(), file=stream)
            stream.flush()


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
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with _handled_by(handler):
        yield
