"""Showing the warnings of runs that other processes make."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from ...utils.logs import log
from ..store.warning_file import stored_warnings


class WarningPrinter:
    """Shows each text once, except those in `known`, and counts the runs that gave it."""

    def __init__(self, known: Collection[str] = ()) -> None:
        self._known = set(known)
        self._seen: set[tuple[Path, str]] = set()
        self._counts: Counter[str] = Counter()

    def show(self, title: str, run: Path) -> None:
        for text in stored_warnings(run):
            if text not in self._known and (run, text) not in self._seen:
                self._seen.add((run, text))
                self._counts[text] += 1
                if self._counts[text] == 1:
                    log.warning("In the run %s: %s", title, text)

    def sum_up(self) -> None:
        for text, count in self._counts.items():
            if count > 1:
                log.warning("In %d runs: %s", count, text)
