"""A batch that is cut into micro-batches: for gradient accumulation, and several processes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ....models.core.phase import Phase
from ....models.core.step import Notes
from ....optimizers import BufferCopy, MicroBatch
from ....optimizers.probe import RandomState, drawing_from
from ....utils.data.samples import Batch, RawBatch
from ....utils.seeding import private_randomness, seed_globally
from ..loader import BatchPart, whole_size
from .batch_split import BatchSplit


class Step(Protocol):
    """What the training step does with a batch, whole or in part."""

    phase: Phase

    def begin(self, raw: RawBatch) -> Batch: ...

    def prepare(self, batch: Batch) -> Batch: ...

    def loss(self, batch: Batch, notes: Notes | None) -> Tensor: ...


@dataclass
class _Prepared:
    """A micro-batch as the loss gets it, and the random streams that each pass starts from."""

    batch: Batch
    weight: float
    draws: RandomState
    notes: Notes | None = None


class MicroBatches:
    """Yields this process's micro-batches in each of a rule's passes.

    `before_step` sees the whole batch, and `constants` and the loss one micro-batch at a time.
    """

    def __init__(
        self, step: Step, raw: RawBatch, fresh: Callable[[], RawBatch] | None, split: BatchSplit
    ) -> None:
        self._step, self._fresh, self._split = step, fresh, split
        self._device, self._passes = raw.pixels.device, 0
        self._batch, self._first = self._cut(raw)

    def __iter__(self) -> Iterator[MicroBatch]:
        pieces = self._cut(self._fresh())[1] if self._passes and self._fresh else self._first
        self._passes += 1
        return iter([MicroBatch(partial(self._loss, piece), piece.weight) for piece in pieces])

    def whole(self) -> Batch:
        with private_randomness(self._device):
            return self._prepare_aside(self._batch)

    def forward(self) -> None:
        """Only the first micro-batch moves BatchNorm's statistics, here as in a step."""
        for piece in self._first[:1]:
            self._loss(piece)

    def notes(self) -> Notes:
        """Weigh the micro-batches' named terms, and put their outputs in the order of the batch."""
        noted = [(piece.weight, piece.notes or Notes()) for piece in self._first]
        if (process_group := self._split.process_group).world_size > 1 and self._step.phase.loss:
            sent = process_group.all_gather(
                [(w, _moved(notes, torch.device("cpu"))) for w, notes in noted]
            )
            noted = [(w, _moved(notes, self._device)) for own in sent for w, notes in own]
        terms: dict[str, Tensor] = {}
        for weight, notes in noted:
            for name, term in notes.terms.items():
                terms[name] = term.reshape(()) * weight + terms.get(name, 0)
        return Notes(terms, joined_outputs([notes for _, notes in noted]))

    def _cut(self, raw: RawBatch) -> tuple[Batch, list[_Prepared]]:
        """Return the batch as `before_step` has left it, and this process's micro-batches."""
        size, batch, pieces = whole_size(raw), self._step.begin(raw), []
        start = self._split.own_images(size).start if isinstance(raw, BatchPart) else 0
        # Backwards, so that each micro-batch's constants start from the same buffers.
        for number, positions in reversed(self._split.own_micro_batches(size).items()):
            part = slice(positions.start - start, positions.stop - start)
            # The step's own stream stays the same in all processes, for the rule to draw from.
            with private_randomness(self._device):
                if number or self._passes:
                    seed_globally(self._device, torch.initial_seed(), self._passes, number)
                prepare = self._prepare_aside if number else self._step.prepare
                piece = prepare(micro_batch(batch, part))
                pieces.append(_Prepared(piece, len(positions) / size, RandomState(self._device)))
        return batch, pieces[::-1]

    def _prepare_aside(self, batch: Batch) -> Batch:
        """Add the constants without moving BatchNorm's statistics, which follow the first part."""
        if not self._step.phase.constants:
            return batch
        buffers = BufferCopy(self._step.phase.model).save()
        prepared = self._step.prepare(batch)
        buffers.restore()
        return prepared

    def _loss(self, piece: _Prepared) -> Tensor:
        notes = None if piece.notes else Notes()
        piece.notes = piece.notes or notes
        with drawing_from(piece.draws):
            return self._step.loss(piece.batch, notes)


def micro_batch(batch: Batch, part: slice) -> Batch:
    """Return some of a batch's images. They keep all that `before_step` returned."""
    return batch._replace(images=batch.images[part], labels=batch.labels[part])


def joined_outputs(notes: list[Notes]) -> dict[str, Tensor]:
    if len(notes) <= 1:
        return notes[0].outputs if notes else {}
    return {name: torch.cat([each.outputs[name] for each in notes]) for name in notes[0].outputs}


def _moved(notes: Notes, device: torch.device) -> Notes:
    groups = notes.terms, notes.outputs
    return Notes(*({name: t.to(device, copy=True) for name, t in g.items()} for g in groups))
