"""Sets of labelled images, and the batches drawn from them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from ..seeding import generator
from .image_files import ImageFiles
from .transform import DRAWS, Transform
from .workers import obey_only_the_run, start_workers, usable_cores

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


class _Decoder(data.Dataset[Any]):
    def __init__(self, images: ImageFiles) -> None:
        self.images = images

    def __getitem__(self, request: tuple[np.ndarray, np.ndarray | None]) -> Any:
        rows, draws = request
        regions = None if draws is None else draws[:, 0].tolist()
        return self.images.decode(rows.tolist(), regions), rows, draws


class Source:
    """One split's images and labels: on the device if they fit in memory, else streamed."""

    def __init__(
        self,
        images: np.ndarray | ImageFiles,
        labels: np.ndarray,
        transform: Transform,
        device: torch.device,
        workers: int = 0,
    ) -> None:
        self.images = (
            images if isinstance(images, ImageFiles) else torch.tensor(images, device=device)
        )
        self.labels = torch.tensor(labels, dtype=torch.int64)
        self.transform, self.device = transform.to(device), device
        self._workers = min(workers, usable_cores())
        self._device_labels = self.labels.to(device)
        streamed = isinstance(self.images, ImageFiles)
        #: Where `fetch` wants its requests.
        self.request_device = torch.device("cpu") if streamed else device
        self.evaluation_batch = 512 if device.type == "cuda" and not streamed else 128
        side = images.framing.height if isinstance(images, ImageFiles) else images.shape[1]
        if device.type == "cpu" and side > 128:  # A ViT would take a minute for a batch.
            self.evaluation_batch = 32

    def select(self, rows: Tensor | np.ndarray) -> "Samples":
        return Samples(self, torch.as_tensor(rows, dtype=torch.int64).cpu())

    def fetch(self, requests: Iterable[Request]) -> Iterator[RawBatch]:
        if isinstance(self.images, Tensor):
            for rows, draws in requests:
                yield RawBatch(self.images.index_select(0, rows), self._device_labels[rows], draws)
            return
        alone = isinstance(requests, Sized) and len(requests) == 1  # Not worth starting workers.
        loader = data.DataLoader(
            _Decoder(self.images),
            batch_size=None,
            sampler=((r.numpy(), d if d is None else d.numpy()) for r, d in requests),
            num_workers=0 if alone else self._workers,
            worker_init_fn=obey_only_the_run,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the global stream
        )
        for pixels, rows, draws in start_workers(loader):
            yield RawBatch(
                pixels.to(self.device, non_blocking=True),
                self._device_labels[rows.to(self.device, non_blocking=True)],
                None if draws is None else draws.to(self.device, non_blocking=True),
            )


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
        rows = self.rows.to(self.source.request_device).split(size or self.source.evaluation_batch)
        for raw in self.source.fetch((part, None) for part in rows):
            yield Batch(self.source.transform(raw.pixels), raw.labels)

    def training_batches(self, size: int) -> Iterator[Batch]:
        """Go through the set once, shuffled and augmented by torch's global random stream."""
        seed = int(torch.randint(2**62, ()))
        requests = self.requests(size, (seed,), stop=math.ceil(len(self) / size))
        for raw in self.source.fetch(requests):
            yield Batch(self.source.transform(raw.pixels, raw.draws), raw.labels)

    def requests(
        self,
        size: int,
        seed: tuple[int | str, ...],
        start: int = 0,
        stop: int | None = None,
        full_batches: bool = False,
        balanced: bool = False,
    ) -> Iterator[Request]:
        """Yield the rows and draws of batches `start` to `stop` of endless shuffled passes.

        A batch depends on the seed and its position alone, so a run can rejoin anywhere.
        A `balanced` pass draws as many rows with replacement, every class being equally likely.
        """
        per_pass = max(1, len(self) // size) if full_batches else math.ceil(len(self) / size)

        def endless() -> Iterator[Request]:
            first_pass, skipped = divmod(start, per_pass)
            for number in itertools.count(first_pass):
                random = generator(*seed, number)
                rows = self.rows[self._order(random, balanced)]
                draws = torch.rand(len(self), DRAWS, generator=random)
                parts = (part.to(self.source.request_device).split(size) for part in (rows, draws))
                yield from list(zip(*parts, strict=True))[skipped:per_pass]
                skipped = 0

        return itertools.islice(endless(), None if stop is None else stop - start)

    def _order(self, random: torch.Generator, balanced: bool) -> Tensor:
        if not balanced:
            return torch.randperm(len(self), generator=random)
        chances = 1 / self.labels.bincount()[self.labels].double()
        return torch.multinomial(chances, len(self), replacement=True, generator=random)
