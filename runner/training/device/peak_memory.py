"""The most memory that a phase of training takes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from .setup import release_freed_memory

_SECONDS_BETWEEN_SAMPLES = 0.01


class PeakMemory:
    """The most bytes in use since `restart`: in a GPU's tensors, or else in the whole process."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None
        self._process, self._most = psutil.Process(), 0
        self._lock, self._closed = threading.Lock(), threading.Event()
        if self._gpu is None:
            # The system's own peak is that of the process's whole life, with its earlier runs.
            threading.Thread(target=self._watch, daemon=True).start()

    def restart(self, earlier: int = 0) -> None:
        if self._gpu:
            torch.cuda.reset_peak_memory_stats(self._gpu)
        else:
            release_freed_memory()
        with self._lock:
            self._most = earlier

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out what the block takes, such as a measurement's Hessian products."""
        before = self.bytes
        yield
        if self.bytes > before:
            self.restart(before)

    @property
    def bytes(self) -> int:
        if self._gpu:
            return max(self._most, torch.cuda.max_memory_allocated(self._gpu))
        return max(self._most, self._process.memory_info().rss)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_SAMPLES):
            with self._lock:
                self._most = self.bytes
