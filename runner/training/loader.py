"""The batches of a phase: images or feature vectors, each with its place in the phase."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...models.core.phase import Phase, SinglePass
from ...models.core.step import StepContext
from ...models.core.task_data import TaskData
from ...utils.data.samples import Batch, RawBatch, Request, Samples, Source
from ...utils.data.transform import DRAWS, Transform
from ...utils.distributed import process_group
from ...utils.errors import InputError
from ...utils.modes import kept_modes
from ...utils.seeding import generator
from .context import RunContext


class HookedBatch(RawBatch):
    """A batch of a phase that has step hooks."""

    context: StepContext


class BatchPart(RawBatch):
    """The images of a batch that one of several processes needs."""

    whole: int


def whole_size(raw: RawBatch) -> int:
    return raw.whole if isinstance(raw, BatchPart) else len(raw.labels)


class _Unchanged(Transform):
    def forward(self, pixels: Tensor, draws: Tensor | None = None) -> Tensor:
        return pixels


class _Vectors(Source):
    """Feature vectors in the place of images."""

    def __init__(self, vectors: Tensor, labels: Tensor) -> None:
        self._vectors, self._targets = vectors, labels.to(vectors.device)
        self.labels, self.transform = labels.cpu(), _Unchanged([0.0], [1.0])
        self.images, self.device = vectors, vectors.device

    def fetch(
        self, requests: Iterable[Request], transform: Transform | None = None
    ) -> Iterator[RawBatch]:
        return (RawBatch(self._vectors[rows], self._targets[rows], None) for rows, _ in requests)


def vector_samples(vectors: Tensor, labels: Tensor) -> Samples:
    if len(vectors) != len(labels):
        raise InputError(f"A phase's features are {len(vectors)} vectors with {len(labels)} labels")
    return _Vectors(vectors, labels).select(torch.arange(len(labels)))


@dataclass
class PhaseLoader:
    """Serves one phase. A batch depends on `name` and on its position alone."""

    phase: Phase
    samples: Samples
    data: TaskData
    name: tuple[int | str, ...]
    balanced: bool = False
    #: Gives a later epoch's samples, if the phase draws its features anew for each.
    redraw: Callable[[int], Samples] | None = None
    #: Says which images to load of a batch of some size. A phase with hooks still gets all.
    part: Callable[[int], slice] | None = None

    def __post_init__(self) -> None:
        schedule, added = self.phase.schedule, self.phase.augmentations
        transform = self.data.new.source.transform
        self._image_transform = transform.with_augmentations(added) if added else transform
        on_features = self.phase.features
        self.transform = self.samples.source.transform if on_features else self._image_transform
        #: The number of each epoch's first step, and then of all steps.
        count = len(self.samples)
        self.starts = [schedule.first_step(epoch, count) for epoch in range(schedule.epochs + 1)]
        self._parameters = self.phase.parameters()
        self._fixed: dict[bytes, Batch] = {}

    def epoch_at(self, step: int) -> float:
        """Return the epoch of a step, with a fraction if the schedule moves by step."""
        epoch = bisect_right(self.starts, step) - 1
        first, end = self.starts[epoch : epoch + 2]
        return epoch + (step - first) / (end - first) if self.phase.schedule.by_step else epoch

    def steps(self, start: int) -> Iterator[RawBatch]:
        """Yield the batch of each step, from number `start` on."""
        schedule = self.phase.schedule
        full = bool(schedule.steps) or schedule.drop_last
        if not self.redraw:
            stop = self.starts[-1]
            yield from self._batches(self.samples, "batches", start, stop, full, range(start, stop))
            return
        for epoch, (first, stop) in enumerate(itertools.pairwise(self.starts)):
            if (first := max(first, start)) < stop:
                samples = self.redraw(epoch) if epoch else self.samples
                yield from self._batches(samples, "batches", first, stop, full, range(first, stop))

    def spare(
        self, purpose: str, step: Callable[[], int], start: int = 0, stop: int | None = None
    ) -> Iterator[RawBatch]:
        """Yield full batches from another stream. Hooks take each for a batch of step `step()`."""
        return self._batches(self.samples, purpose, start, stop, True, iter(step, None))

    def trial(self, samples: Samples, step: int) -> RawBatch:
        """Return all of `samples` as one batch, which hooks take for that of `step`."""
        request = next(samples.requests(len(samples), (*self.name, "trial")))
        request = samples.rows.to(request[0].device), request[1]
        (raw,) = samples.source.fetch([request])
        return self._hooked(raw, request, step) if self.phase.has_hooks else raw

    def _batches(
        self,
        samples: Samples,
        purpose: str,
        start: int,
        stop: int | None,
        full: bool,
        steps: Iterable[int],
    ) -> Iterator[RawBatch]:
        size, seed = self.phase.schedule.batch_size, (*self.name, purpose)
        requests = samples.requests(size, seed, start, stop, full, self.balanced, self.transform)
        fetch = partial(samples.source.fetch, transform=self.transform)
        if not (self.phase.has_hooks or self.part):
            return fetch(requests)
        wanted, fetched = itertools.tee(requests)
        if self.phase.has_hooks:
            return map(self._hooked, fetch(fetched), wanted, steps)
        return map(_as_part, fetch(map(self._own_part, fetched)), wanted)

    def _own_part(self, request: Request) -> Request:
        assert self.part
        (rows, draws), own = request, self.part(len(request[0]))
        return rows[own], None if draws is None else draws[own]

    def _hooked(self, raw: RawBatch, request: Request, step: int) -> HookedBatch:
        batch, rows, place = HookedBatch(*raw), request[0].cpu(), self._place(step)
        batch.context = StepContext(self.data, rows, *place, self._parameters, self._augmented)
        return batch

    def _place(self, step: int) -> tuple[int, int, int]:
        """Return a step's epoch, the number of epochs, and its own number within the epoch."""
        schedule, steps = self.phase.schedule, self.starts[-1]
        if not isinstance(schedule, SinglePass):
            epoch = int(self.epoch_at(step))
            return epoch, schedule.epochs, step - self.starts[epoch]
        # The usual schedule's epochs go by within the pass.
        epochs = schedule.usual.epochs
        epoch = step * epochs // steps
        return epoch, epochs, step - math.ceil(epoch * steps / epochs)

    def _augmented(self, rows: Tensor, fixed: bool) -> Batch:
        if not fixed:
            return self._load(rows, None)
        if (key := rows.numpy().tobytes()) not in self._fixed:
            self._fixed[key] = self._load(rows, generator(*self.name, "fixed", *rows.tolist()))
        return self._fixed[key]

    def _load(self, rows: Tensor, random: torch.Generator | None) -> Batch:
        source = self.data.select(rows).source
        draws, place = torch.rand(len(rows), DRAWS, generator=random), source.requests_on()
        (raw,) = source.fetch([(rows.to(place), draws.to(place))])
        return Batch(self._image_transform(raw.pixels, raw.draws), raw.labels)


def phase_loader(run: RunContext, phase: Phase, data: TaskData) -> PhaseLoader:
    """Choose the phase's images or vectors. Images that were chosen before a stop are kept."""
    current, features = run.progress.current, phase.features

    def vectors(epoch: int) -> Samples:
        assert features
        with kept_modes(run.learner):
            purpose = f"samples {epoch}" if epoch else "samples"
            return vector_samples(*run.call(purpose, features, data))

    if not features and current.rows is None:
        chosen = run.call("samples", phase.samples or run.learner.training_samples, data)
        current.rows = process_group().broadcast(chosen.rows)
    samples = vectors(0) if features else data.select(torch.as_tensor(current.rows))
    balanced = run.config.settings.sampler == "balanced"
    return PhaseLoader(
        phase, samples, data, run.name(), balanced, vectors if phase.redraw else None
    )


def _as_part(raw: RawBatch, request: Request) -> BatchPart:
    batch = BatchPart(*raw)
    batch.whole = len(request[0])
    return batch


def begin(
    phase: Phase, transform: Transform, raw: RawBatch, modes: kept_modes | None = None
) -> Batch:
    """Augment the batch, and run the phase's `before_step` on it."""
    batch = Batch(transform(raw.pixels, raw.draws), raw.labels)
    if isinstance(raw, HookedBatch):
        raw.context.batch = batch
        if phase.before_step:
            with modes or kept_modes(phase.model):
                batch = batch._replace(constants=phase.before_step(raw.context))
            raw.context.batch = batch
    return batch
