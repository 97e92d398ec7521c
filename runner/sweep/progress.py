"""The line that a sweep prints as each of its runs ends."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ...utils.errors import InputError, duration
from ...utils.logs import log
from ..store.folder import RunFolder


class SweepProgress:
    """Estimates the time left from the work that has been done since the sweep started."""

    def __init__(self, work: Mapping[Path, float]) -> None:
        self._whole, self._started = work, time.monotonic()
        self._at_start = {path: self._left_of(path) for path in work}
        self._waiting = dict(self._at_start)
        self._done = 0.0

    def report(self, path: Path, text: str, running: Iterable[Path]) -> None:
        self._done += self._waiting.pop(path) - self._left_of(path)
        count = f"[{len(self._whole) - len(self._waiting)}/{len(self._whole)}]"
        details = ", ".join(filter(None, [_accuracy(path), self._time_left(running)]))
        log.info("%s", f"{count} {text}: {details}" if details else f"{count} {text}")

    def _left_of(self, path: Path) -> float:
        folder = RunFolder(path)
        if folder.finished:
            return 0
        position = folder.position()
        return self._whole[path] * (1 - position.share_done if position else 1)

    def _time_left(self, running: Iterable[Path]) -> str:
        under_way = sum(self._at_start[path] - self._left_of(path) for path in running)
        done, left = self._done + under_way, sum(self._waiting.values()) - under_way
        if not self._waiting or done <= 0:
            return ""
        return f"about {duration((time.monotonic() - self._started) * left / done)} left"


def _accuracy(path: Path) -> str:
    """A run with validation images may be for tuning, which must not look at test images."""
    with suppress(InputError):
        results = RunFolder(path).read("results.json")
        if results.get("val_acc") is not None:
            return f"validation Acc {results['val_acc']:.2f}"
        return f"Acc {results['acc']:.2f}"
    return ""
