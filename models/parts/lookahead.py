"""Reading a network as it will be once it has met a batch."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ...optimizers import BufferCopy
from ...utils.modes import kept_modes


@contextmanager
def having_seen(model: nn.Module, images: Tensor) -> Iterator[None]:
    """Freeze `model` in eval mode, with BatchNorm's statistics as a pass over `images` leaves them.

    It serves `before_step`, for work that a method does between its forward and backward passes.
    """
    buffers = BufferCopy(model).save()
    with kept_modes(model):
        try:
            model(images)
            model.eval().requires_grad_(False)
            yield
        finally:
            buffers.restore()
