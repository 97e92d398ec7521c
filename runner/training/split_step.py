"""A step on a batch that is cut into shares: for gradient accumulation, and several processes."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...convs.kernels import use_kernels
from ...models.core.step import Notes, taking_notes
from ...optimizers import BufferCopy, Share
from ...optimizers.probe import RandomState, drawing_from
from ...utils.data import Batch
from ...utils.data.samples import RawBatch
from ...utils.seeding import private_randomness, seed_globally
from ...utils.team import ALONE, working_in
from .feed import BatchPart, HookedBatch, whole_size
from .split import Split
from .step import Step, begin


@dataclass
class _Prepared:
    """A share as the loss gets it, and the random streams that each pass over it starts from."""

    batch: Batch
    weight: float
    draws: RandomState
    notes: Notes | None = None


@dataclass
class _Passes:
    """The shares of each pass that a rule takes."""

    next_shares: Callable[[], list[Share]]

    def __iter__(self) -> Iterator[Share]:
        return iter(self.next_shares())


class SplitStep(Step):
    """`before_step` sees the whole batch, and `constants` and the loss one share at a time."""

    def __init__(self, split: Split, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._split = split

    @property
    def obstacle(self) -> str:
        return "takes its batch in shares"

    def __call__(self, raw: RawBatch) -> Tensor:
        # The processes have different shares, so nothing in here may count on the others.
        with use_kernels(self._kernels(raw)), working_in(ALONE):
            batch, first = self._cut(raw, 0)
            if self.phase.direction:
                with torch.no_grad(), self._autocast(raw), private_randomness(raw.pixels.device):
                    self._batch = self._prepare_aside(batch)
            passes = itertools.count()

            def next_shares() -> list[Share]:
                shares, number = first, next(passes)
                if number and self._fresh and self.optimizer.rule.fresh_batches:
                    shares = self._cut(self._fresh(), number)[1]
                return [Share(partial(self._loss, raw, each), each.weight) for each in shares]

            loss = self.optimizer.step(_Passes(next_shares))
        self._join_notes(raw, first)
        return loss

    def forward(self, raw: RawBatch) -> None:
        """Only the first share moves BatchNorm's statistics, here as in a step."""
        with use_kernels(self._kernels(raw)), working_in(ALONE):
            for share in self._cut(raw, 0)[1][:1]:
                with drawing_from(share.draws), self._autocast(raw):
                    self.phase.evaluate(share.batch)

    def _cut(self, raw: RawBatch, pass_number: int) -> tuple[Batch, list[_Prepared]]:
        """Return what `before_step` has made of the images at hand, and this process's shares."""
        size, device, shares = whole_size(raw), raw.pixels.device, []
        start = self._split.own_images(size).start if isinstance(raw, BatchPart) else 0
        with torch.no_grad(), self._autocast(raw):
            batch = begin(self.phase, self._transform, raw)
            # Backwards, so that each share's constants start from the same buffers.
            for number, positions in reversed(self._split.own_shares(size).items()):
                part = slice(positions.start - start, positions.stop - start)
                # The step's own stream stays the same in all processes, for the rule to draw from.
                with private_randomness(device):
                    if number or pass_number:
                        seed_globally(device, torch.initial_seed(), pass_number, number)
                    prepare = self._prepare_aside if number else self.phase.prepare
                    share = prepare(share_of(batch, part))
                    shares.append(_Prepared(share, len(positions) / size, RandomState(device)))
        return batch, shares[::-1]

    def _prepare_aside(self, batch: Batch) -> Batch:
        """Add the constants without moving BatchNorm's statistics, which follow the first share."""
        if not self.phase.constants:
            return batch
        buffers = BufferCopy(self.phase.model).save()
        prepared = self.phase.prepare(batch)
        buffers.restore()
        return prepared

    def _loss(self, raw: RawBatch, share: _Prepared) -> Tensor:
        notes = None if share.notes else Notes()
        share.notes = share.notes or notes
        with drawing_from(share.draws), self._autocast(raw), taking_notes(notes):
            return self._evaluate(share.batch)

    def _join_notes(self, raw: RawBatch, shares: list[_Prepared]) -> None:
        """Weigh the shares' named terms, and put their outputs in the order of the batch."""
        device, team = raw.pixels.device, self._split.team
        noted = [(share.weight, share.notes or Notes()) for share in shares]
        if team.size > 1 and self.phase.loss:
            sent = [(weight, _moved(notes, torch.device("cpu"))) for weight, notes in noted]
            noted = [(w, _moved(notes, device)) for own in team.gather(sent) for w, notes in own]
        self.terms = {}
        for weight, notes in noted:
            for name, term in notes.terms.items():
                self.terms[name] = term.reshape(()) * weight + self.terms.get(name, 0)
        if isinstance(raw, HookedBatch):
            raw.context.outputs = joined_outputs([notes for _, notes in noted])


def share_of(batch: Batch, part: slice) -> Batch:
    """Return some of a batch's images. What `before_step` returned reaches each share whole."""
    return batch._replace(images=batch.images[part], labels=batch.labels[part])


def joined_outputs(notes: list[Notes]) -> dict[str, Tensor]:
    if len(notes) <= 1:
        return notes[0].outputs if notes else {}
    return {name: torch.cat([each.outputs[name] for each in notes]) for name in notes[0].outputs}


def _moved(notes: Notes, device: torch.device) -> Notes:
    groups = notes.terms, notes.outputs
    return Notes(*({name: t.to(device, copy=True) for name, t in g.items()} for g in groups))
