"""Noticing that another process of the run has failed, died or fallen silent."""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from ....utils.logs import log

#: Seconds without a sign of life from a process that has started, and from one that has not.
SILENCE, STARTING = 30, 120
#: Seconds for a process to run into a failure by itself, and so to end in an orderly way.
GRACE = 8
_TICK = 0.25
LOST = "Another process of this run was killed, or can no longer be reached."


def with_advice(reason: str) -> str:
    return f"{reason} The same command goes on from the last checkpoint."


class Heartbeat:
    """Ends this process if another has failed, wherever its main thread may be stuck.

    Each process counts up in torch's key-value store, and follows the count of the next one.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._stopped = threading.Event()
        self._failure: str | None = None
        # Ticks and not the clock, which would run on while a whole job is suspended.
        self._ticks_unheard = 0
        # A call to a store that has vanished may never return, so another thread keeps the time.
        self._threads = [
            threading.Thread(target=work, daemon=True) for work in (self._listen, self._judge)
        ]
        for thread in self._threads:
            thread.start()

    def report(self, failure: str) -> str:
        """Tell the others, and return the run's first failure, which may be another's."""
        with suppress(RuntimeError):
            self._failure = self._store.compare_set("failure", "", failure).decode()
        return self._failure or failure

    def linger(self) -> None:
        """After a failure, give the others a moment to learn its cause before connections close."""
        with suppress(RuntimeError):
            self._store.add("leaving", 1)
            deadline = time.monotonic() + 2
            while self._store.add("leaving", 0) < self._size and time.monotonic() < deadline:
                time.sleep(0.02)

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(2)

    def _listen(self) -> None:
        watched, last, unchanged = (self._rank + 1) % self._size, 0, 0
        try:
            store = self._store.clone()  # The main thread's connection may be busy waiting.
            while not self._failure and not self._stopped.wait(_TICK):
                store.add(f"pulse {self._rank}", 1)
                pulse = store.add(f"pulse {watched}", 0)
                last, unchanged = pulse, unchanged + 1 if pulse == last else 0
                if unchanged * _TICK > (limit := SILENCE if pulse else STARTING):
                    silent = f"Process {watched} has given no sign of life for {limit} seconds."
                    store.compare_set("failure", "", silent)
                if store.check(["failure"]):
                    self._failure = store.get("failure").decode()
                self._ticks_unheard = 0
        except RuntimeError:
            self._failure = self._failure or LOST

    def _judge(self) -> None:
        while not self._stopped.wait(_TICK):
            self._ticks_unheard += 1
            if self._ticks_unheard * _TICK > (GRACE if self._failure else SILENCE):
                try:
                    log.debug("Stopped: %s", reason := self._failure or LOST)
                    print(f"Error: {with_advice(reason)}", file=sys.stderr, flush=True)
                finally:
                    os._exit(1)
