"""Trying whether a phase's loss is the weighted mean of the losses of a batch's shares."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...models import Learner, Phase
from ...models.core.state import learner_state
from ...models.core.step import Notes, taking_notes
from ...utils.data import Batch, Samples
from ...utils.modes import undisturbed
from ...utils.seeding import private_randomness, seed_globally
from ...utils.team import ALONE, working_in
from .feed import Feed
from .float32 import float32_products
from .split_step import joined_outputs, share_of
from .step import begin

_CLASSES, _PER_CLASS = 5, 2
#: The allowed gap, in units of the loss's rounding.
_TOLERANCE = 500


def shares_add_up(learner: Learner, feed: Feed) -> bool:
    """Try a few images whole and in two shares, at the phase's first and last step.

    This runs in eval mode, which leaves BatchNorm and dropout out of it, and changes nothing.
    """
    phase, device = feed.phase, learner.device
    with _put_back(learner), working_in(ALONE), float32_products(device, tf32=False):
        seed_globally(device, "shares")
        groups = phase.enter(learner)
        learner.eval()
        # A student that still equals its teacher would hide how it is compared with it.
        for weights in (p.detach() for group in groups for p in group["params"]):
            weights += torch.randn_like(weights) * (0.1 * weights.abs().mean() + 1e-3)
        few = _few_of_many_classes(feed.samples)
        try:
            for step in {0, feed.starts[-1] - 1}:
                with torch.no_grad():
                    batch = begin(phase, feed.transform, feed.trial(few, step))
                if not _adds_up(phase, batch):
                    return False
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
            return False  # It may work on whole batches. If not, the first step will show why.
    return True


def _few_of_many_classes(samples: Samples) -> Samples:
    """Go from old classes to new ones, so that the shares are as unlike as they can be."""
    classes = samples.positions_by_class()
    chosen = torch.linspace(0, len(classes) - 1, _CLASSES).round().long().unique().tolist()
    each = _CLASSES * _PER_CLASS // len(chosen)
    return samples[torch.cat([classes[number][:each] for number in chosen])]


def _adds_up(phase: Phase, batch: Batch) -> bool:
    if (size := len(batch.labels)) == 1:
        return True
    cut = max(1, size // 3)
    whole, noted = _evaluate(phase, batch)
    first, first_notes = _evaluate(phase, share_of(batch, slice(cut)))
    rest, rest_notes = _evaluate(phase, share_of(batch, slice(cut, None)))
    outputs = joined_outputs([first_notes, rest_notes])
    if any(outputs[name].shape != output.shape for name, output in noted.outputs.items()):
        return False
    gap = (first * cut + rest * (size - cut)) / size - whole
    scale = torch.stack([whole, first, rest]).abs().max().clamp(min=1)
    return bool(abs(gap) <= _TOLERANCE * torch.finfo(whole.dtype).eps * scale)


def _evaluate(phase: Phase, batch: Batch) -> tuple[Tensor, Notes]:
    with private_randomness(batch.images.device), taking_notes(notes := Notes()):
        with torch.no_grad():
            batch = phase.prepare(batch)
        with torch.enable_grad():
            return phase.evaluate(batch).detach(), notes


@contextmanager
def _put_back(learner: Learner) -> Iterator[None]:
    """Undo all that the block does to the learner and to the random streams."""
    state, attributes = learner_state(learner), dict(vars(learner))
    modules = copy.copy(state["modules"])
    modules.update({name: tensor.to("cpu", copy=True) for name, tensor in modules.items()})
    vars(learner).update(copy.deepcopy(state["attributes"]))
    try:
        with undisturbed(learner):
            yield
    finally:
        vars(learner).clear()
        vars(learner).update(attributes)
        learner.load_state_dict(modules)
