"""What a learner can reach within a training step, and what its loss can tell the loop."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from ...optimizers import Derivatives, ParameterSpace
from ...utils.data.samples import Batch
from ...utils.errors import InputError
from .task_data import TaskData


@dataclass
class StepContext:
    """The step at hand, as a phase's `before_step` and `after_step` see it."""

    data: TaskData
    #: The batch's training rows, on the CPU. Keep them to get its images back later.
    rows: Tensor
    #: Counts from 0, and stays below `epochs`. In a single pass, an epoch is a share of the steps.
    epoch: int
    epochs: int
    #: How many steps of this epoch came before.
    number: int
    #: What the phase trains, in the order of a flat direction.
    parameters: Sequence[Tensor]
    _load: Callable[[Tensor, bool], Batch]
    #: The augmented batch. In `after_step` it has the constants from `before_step`.
    batch: Batch = field(init=False)
    #: In `after_step`, what the loss gave to `note` in the step's first pass.
    outputs: dict[str, Tensor] = field(default_factory=dict)

    def augmented(self, rows: Tensor, fixed: bool = False) -> Batch:
        """Return these training rows, augmented anew, or if `fixed` alike in the whole phase."""
        return self._load(rows.cpu(), fixed)

    def second_view(self) -> Tensor:
        """Return the batch's images under another, independent augmentation."""
        return self.augmented(self.rows).images

    def gradient(self, loss: Callable[[], Tensor]) -> Tensor:
        """Return the gradient of another loss at the current weights, flat like a direction."""
        with torch.enable_grad():
            space = ParameterSpace(self.parameters)
            return joined(space.split(Derivatives(loss(), space).gradient))


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Return the flat vector of one tensor for each parameter: each one's `flatten()`, in turn."""
    return torch.cat([part.reshape(-1) for part in parts])


_trained: ContextVar[Sequence[Tensor]] = ContextVar("trained", default=())


@contextmanager
def training(parameters: Sequence[Tensor]) -> Iterator[None]:
    token = _trained.set(parameters)
    try:
        yield
    finally:
        _trained.reset(token)


def by_parameter(vector: Tensor) -> dict[Tensor, Tensor]:
    """Within a step's hook, return a flat vector's part for each trained parameter, in its shape.

    The parts are views, so changing one in place changes the vector.
    """
    if not (parameters := _trained.get()):
        raise InputError("by_parameter works only in the hooks of a training step.")
    parts = vector.split([parameter.numel() for parameter in parameters])
    return {p: part.view(p.shape) for p, part in zip(parameters, parts, strict=True)}


@dataclass
class Notes:
    """What one call of a loss told the loop."""

    terms: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)


_listener: ContextVar[Notes | None] = ContextVar("notes", default=None)


@contextmanager
def taking_notes(notes: Notes | None) -> Iterator[None]:
    token = _listener.set(notes)
    try:
        yield
    finally:
        _listener.reset(token)


def named_sum(**terms: Tensor) -> Tensor:
    """Return the sum of a loss's terms. The log and the loggers also show each under its name."""
    if notes := _listener.get():
        notes.terms |= {name: term.detach() for name, term in terms.items()}
    return reduce(operator.add, terms.values())


def note(**outputs: Tensor) -> None:
    """Hand tensors with one row per image from the loss to the step's later hooks."""
    if notes := _listener.get():
        notes.outputs |= {name: output.detach() for name, output in outputs.items()}


def noted() -> dict[str, Tensor]:
    """Within `direction` or `update`, return what the step's first loss gave to `note`."""
    if not (notes := _listener.get()):
        raise InputError("noted works only in a phase's direction and update.")
    return notes.outputs
