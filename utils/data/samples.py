"""Sets of labelled images, and the batches drawn from them."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from ..errors import InputError
from ..registry import is_built_in
from ..seeding import generator
from .augmentations import AUGMENTATIONS
from .image_files import ImageFiles
from .transform import DRAWS, Transform
from .workers import (
    forks,
    in_lasting_workers,
    obey_only_the_run,
    spare_cores,
    start_workers,
    usable_cores,
)

Request = tuple[Tensor, Tensor | None]  # rows, and their draws when augmenting


class Batch(NamedTuple):
    """What a loss receives. `constants` is whatever the phase's `constants` function returned."""

    images: Tensor
    labels: Tensor
    constants: Any = None


class RawBatch(NamedTuple):
    """A batch on the device, before `Transform`."""

    pixels: Tensor
    labels: Tensor
    draws: Tensor | None


@dataclass
class _Preparer(data.Dataset[Any]):
    """A worker's part of a batch: decoding its images, augmenting them, or both."""

    images: np.ndarray | ImageFiles
    transform: Transform | None

    def __getitem__(self, request: tuple[np.ndarray, np.ndarray | None]) -> Tensor | InputError:
        rows, draws = request
        try:
            if isinstance(self.images, ImageFiles):
                regions = None if draws is None else draws[:, 0].tolist()
                pixels = torch.from_numpy(self.images.decode(rows.tolist(), regions))
            else:
                pixels = torch.from_numpy(self.images[rows])
            if self.transform is None or draws is None:
                return pixels
            return self.transform.augmented(pixels, torch.from_numpy(draws)).byte()
        except InputError as error:  # The loader would bury its message in a traceback.
            return error

    def as_task(self, request: tuple[np.ndarray, np.ndarray | None]) -> Callable[[], Any]:
        """Return the request with its own images, for a worker that has none."""
        rows, draws = request
        own = _Preparer(self.images[rows], self.transform)
        return partial(own.__getitem__, (np.arange(len(rows)), draws))


class Source:
    """One split's images and labels: on the device if they fit in memory, else streamed."""

    def __init__(
        self,
        images: np.ndarray | ImageFiles,
        labels: np.ndarray,
        transform: Transform,
        device: torch.device,
        workers: int | None = 0,
    ) -> None:
        self.images = (
            images if isinstance(images, ImageFiles) else torch.tensor(images, device=device)
        )
        self.labels = torch.tensor(labels, dtype=torch.int64)
        #: Whether some rows have no image, as in an extension.
        self.has_gaps = bool((labels < 0).any())
        self.transform, self.device = transform.to(device), device
        self._host_images, self._workers = images, workers
        self._device_labels = self.labels.to(device)
        streamed = isinstance(self.images, ImageFiles)
        self.evaluation_batch = 512 if device.type == "cuda" and not streamed else 128
        side = images.input_format.height if isinstance(images, ImageFiles) else images.shape[1]
        if device.type == "cpu" and side > 128:  # A ViT would take a minute for a batch.
            self.evaluation_batch = 32

    def select(self, rows: Tensor | np.ndarray) -> "Samples":
        return Samples(self, torch.as_tensor(rows, dtype=torch.int64).cpu())

    def fetch(
        self, requests: Iterable[Request], transform: Transform | None = None
    ) -> Iterator[RawBatch]:
        """Load batches. If `transform` names augmentations, they come augmented and without draws.

        Named augmentations take far longer than a GPU's step, so workers apply them ahead of it.
        """
        transform = transform if transform and transform.augmentations else None
        if isinstance(self.images, Tensor) and not transform:
            for rows, draws in requests:
                labels = self._device_labels.index_select(0, rows)
                yield RawBatch(self.images.index_select(0, rows), labels, draws)
            return
        alone = isinstance(requests, Sized) and len(requests) == 1  # Not worth starting workers.
        asked, served = itertools.tee(requests)
        preparer = _Preparer(self._host_images, transform and copy.deepcopy(transform).cpu())
        on_host = ((r.cpu().numpy(), d if d is None else d.cpu().numpy()) for r, d in asked)
        workers = 0 if alone else self._worker_count(transform)
        if workers and not forks():
            prepared = in_lasting_workers(map(preparer.as_task, on_host), workers)
        else:
            loader = data.DataLoader(
                preparer,
                batch_size=None,
                sampler=on_host,
                num_workers=workers,
                worker_init_fn=obey_only_the_run,
                pin_memory=self.device.type == "cuda",
                generator=torch.Generator(),  # or it would draw from the global stream
            )
            prepared = start_workers(loader)
        for pixels, (rows, draws) in zip(prepared, served, strict=True):
            if isinstance(pixels, InputError):
                raise pixels
            yield RawBatch(
                pixels.to(self.device, non_blocking=True),
                self._device_labels[rows.to(self.device, non_blocking=True)],
                None if draws is None or transform else draws.to(self.device, non_blocking=True),
            )

    def requests_on(self, transform: Transform | None = None) -> torch.device:
        """Say where `fetch` wants its requests."""
        at_hand = isinstance(self.images, Tensor) and not (transform and transform.augmentations)
        return self.device if at_hand else torch.device("cpu")

    def _worker_count(self, transform: Transform | None) -> int:
        added = (AUGMENTATIONS[name] for name in (transform.augmentations if transform else ()))
        if not forks() and not all(map(is_built_in, added)):
            return 0  # A worker that starts afresh has not loaded the user's plugins.
        if self._workers is not None:
            return min(self._workers, usable_cores())
        return spare_cores(self.device, decodes=not isinstance(self.images, Tensor))


@dataclass(frozen=True, eq=False)
class Samples:
    """Some rows of a source. Join with +, and select with []."""

    source: Source
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def __add__(self, other: "Samples") -> "Samples":
        if other.source is not self.source:
            raise ValueError("Training and test samples cannot be joined.")
        return Samples(self.source, torch.cat([self.rows, other.rows]))

    def __getitem__(self, chosen: Tensor | slice) -> "Samples":
        positions = chosen.cpu() if isinstance(chosen, Tensor) else chosen
        return Samples(self.source, self.rows[positions])

    @property
    def labels(self) -> Tensor:
        return self.source.labels[self.rows]

    def positions_by_class(self) -> list[Tensor]:
        """Return, for each label present in rising order, its positions in this set."""
        labels, order = self.labels.sort(stable=True)
        return list(order.split(labels.unique_consecutive(return_counts=True)[1].tolist()))

    def subset(self, count: int | None, *seed: int | str) -> "Samples":
        """Return `count` samples, or all if there are no more, in a random order."""
        return self[torch.randperm(len(self), generator=generator(*seed))[:count]]

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """Go through the set in order, without augmentation."""
        rows = self.rows.to(self.source.requests_on()).split(size or self.source.evaluation_batch)
        for raw in self.source.fetch((part, None) for part in rows):
            yield Batch(self.source.transform(raw.pixels), raw.labels)

    def training_batches(self, size: int) -> Iterator[Batch]:
        """Go through the set once, shuffled and augmented by torch's global random stream."""
        seed = int(torch.randint(2**62, ()))
        transform, count = self.source.transform, math.ceil(len(self) / size)
        requests = self.requests(size, (seed,), stop=count, transform=transform)
        for raw in self.source.fetch(requests, transform):
            yield Batch(transform(raw.pixels, raw.draws), raw.labels)

    def requests(
        self,
        size: int,
        seed: tuple[int | str, ...],
        start: int = 0,
        stop: int | None = None,
        full_batches: bool = False,
        balanced: bool = False,
        transform: Transform | None = None,
    ) -> Iterator[Request]:
        """Yield the rows and draws of batches `start` to `stop` of endless shuffled passes.

        A batch depends on the seed and its position alone, so a run can rejoin anywhere.
        A `balanced` pass draws as many rows with replacement, every class being equally likely.
        """
        per_pass = max(1, len(self) // size) if full_batches else math.ceil(len(self) / size)
        device = self.source.requests_on(transform)

        def endless() -> Iterator[Request]:
            first_pass, skipped = divmod(start, per_pass)
            for number in itertools.count(first_pass):
                random = generator(*seed, number)
                rows = self.rows[self._order(random, balanced)]
                draws = torch.rand(len(self), DRAWS, generator=random)
                parts = (part.to(device).split(size) for part in (rows, draws))
                yield from list(zip(*parts, strict=True))[skipped:per_pass]
                skipped = 0

        return itertools.islice(endless(), None if stop is None else stop - start)

    def _order(self, random: torch.Generator, balanced: bool) -> Tensor:
        if not balanced:
            return torch.randperm(len(self), generator=random)
        chances = 1 / self.labels.bincount()[self.labels].double()
        return torch.multinomial(chances, len(self), replacement=True, generator=random)
