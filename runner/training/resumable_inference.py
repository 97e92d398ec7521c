"""Passes over many images that take minutes, with progress and without losing work at a stop."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm

from ...models.core.network import batch_outputs, passes_through
from ...utils.data.samples import Samples
from ...utils.errors import InputError
from ...utils.hashing import checksum
from ...utils.logs import log
from ..store.files import load_file, save_file
from .signals import StopRequest

#: A shorter pass ends before a signal is heeded, and is not worth saving.
_LONG_SECONDS = 10
Outputs = list[tuple[Tensor, Tensor]]


class ResumableInference:
    """Keeps the outputs of `infer` in `folder`, so that a resumed run need not compute them again.

    A pass is known by its name, its number under that name, its images and its network's weights.
    """

    def __init__(self, folder: Path, stop: StopRequest, seconds: float) -> None:
        self._folder, self._stop, self._seconds = folder, stop, seconds

    @contextmanager
    def named(self, *name: Any) -> Iterator[None]:
        count = 0

        def outputs(network: nn.Module, samples: Samples, size: int) -> Outputs:
            nonlocal count
            count += 1
            known_by = [name, count, size, samples.rows, network.state_dict()]
            return self._outputs(network, samples, size, lambda: checksum(known_by)[:16])

        with passes_through(outputs):
            yield

    def _outputs(
        self, network: nn.Module, samples: Samples, size: int, key: Callable[[], str]
    ) -> Outputs:
        done: Outputs = []
        if self._folder.exists():
            with suppress(InputError):  # There is none, or it is damaged.
                stored = load_file(self._folder / f"{key()}.pt", "pass")["outputs"]
                device = samples.source.device
                done = [(logits.to(device), features.to(device)) for logits, features in stored]
        first = len(done) * size
        started = told = saved = time.monotonic()
        for output in batch_outputs(network, samples[first:], size) if first < len(samples) else ():
            done.append(output)
            now, count = time.monotonic(), min(len(done) * size, len(samples))
            left = (now - started) * (len(samples) - count) / (count - first)
            if now - started < 1 or now - started + left < _LONG_SECONDS:
                continue
            if self._stop.number or not left or now - saved >= self._seconds:
                save_file(self._folder / f"{key()}.pt", "pass", {"outputs": done})
                saved = time.monotonic()
                self._stop.check()
            if now - told >= _LONG_SECONDS and left:
                state = f"{count} of {len(samples)}, {tqdm.format_interval(left)} left"
                log.info("Passing images through the network: %s", state)
                told = now
        return done
