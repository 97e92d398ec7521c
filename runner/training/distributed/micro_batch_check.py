"""Trying whether a phase's loss is the weighted mean of the losses of a batch's micro-batches."""

import torch
from torch import Tensor

from ....models.core.base import Learner
from ....models.core.phase import Phase
from ....models.core.state import put_back
from ....models.core.step import Notes, taking_notes
from ....utils.data.samples import Batch, Samples
from ....utils.distributed import SINGLE_PROCESS, process_group, using_group
from ....utils.logs import log
from ....utils.seeding import private_randomness, seed_globally
from ..context import RunContext
from ..device.float32 import float32_products
from ..loader import PhaseLoader, begin
from ..plan import PlannedPhase
from .batch_split import BatchSplit
from .micro_batches import joined_outputs, micro_batch

_CLASSES, _PER_CLASS = 5, 2
#: The allowed gap, in units of the loss's rounding.
_TOLERANCE = 500


def choose_split(run: RunContext, loader: PhaseLoader, plan: PlannedPhase) -> BatchSplit | None:
    """Say how the phase's batches are cut. In one piece, they are the first process's."""
    current, processes, settings = run.progress.current, process_group(), run.config.settings
    if (count := settings.accumulate * max(settings.processes, processes.world_size)) == 1:
        return None
    if current.additive is None:
        tried = (
            processes.is_main and not plan.whole_batch and micro_batches_add_up(run.learner, loader)
        )
        current.additive = processes.broadcast(tried)
    if current.additive:
        # BatchNorm cannot normalise a single vector.
        return BatchSplit(count, processes, smallest=2 if plan.batch_statistics else 1)
    if processes.world_size > 1 or not plan.whole_batch:
        log.warning(
            "The loss of phase %s is not a mean over single images, so one process takes each "
            "batch in one piece. The result is right, but saves neither time nor memory.",
            plan.name,
        )
    return BatchSplit(1, processes) if processes.world_size > 1 else None


def micro_batches_add_up(learner: Learner, loader: PhaseLoader) -> bool:
    """Try a few images whole and in two micro-batches, at the phase's first and last step.

    This runs in eval mode, which leaves BatchNorm and dropout out of it, and changes nothing.
    """
    phase, device = loader.phase, learner.device
    with put_back(learner), using_group(SINGLE_PROCESS), float32_products(device, tf32=False):
        seed_globally(device, "shares")
        phase.enter(learner)
        learner.eval()
        # A student that still equals its teacher would hide how it is compared with it.
        for weights in (parameter.detach() for parameter in phase.parameters()):
            weights += torch.randn_like(weights) * (0.1 * weights.abs().mean() + 1e-3)
        few = _few_of_many_classes(loader.samples)
        try:
            for step in {0, loader.starts[-1] - 1}:
                with torch.no_grad():
                    batch = begin(phase, loader.transform, loader.trial(few, step))
                if not _adds_up(phase, batch):
                    return False
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
            return False  # It may work on whole batches. If not, the first step will show why.
    return True


def _few_of_many_classes(samples: Samples) -> Samples:
    """Go from old classes to new ones, so that the micro-batches are as unlike as they can be."""
    classes = samples.positions_by_class()
    chosen = torch.linspace(0, len(classes) - 1, _CLASSES).round().long().unique().tolist()
    each = _CLASSES * _PER_CLASS // len(chosen)
    return samples[torch.cat([classes[number][:each] for number in chosen])]


def _adds_up(phase: Phase, batch: Batch) -> bool:
    if (size := len(batch.labels)) == 1:
        return True
    cut = max(1, size // 3)
    whole, noted = _evaluate(phase, batch)
    first, first_notes = _evaluate(phase, micro_batch(batch, slice(cut)))
    rest, rest_notes = _evaluate(phase, micro_batch(batch, slice(cut, None)))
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
