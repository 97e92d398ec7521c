"""Random streams named by their place in a run.

A stream's seed is a hash of the training seed and of what it is for, so no stream depends on how
much of another was used. That makes resuming, sharing phases and observing a run exact.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .files import digest


def derive_seed(*name: int | str) -> int:
    return int(digest(name), 16) >> 1


def generator(*name: int | str) -> torch.Generator:
    """Return a private CPU stream."""
    return torch.Generator().manual_seed(derive_seed(*name))


def seed_globally(device: torch.device, *name: int | str) -> None:
    """Restart torch's global streams, which initialisation and dropout draw from."""
    seed = derive_seed(*name)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def private_randomness(device: torch.device) -> Iterator[None]:
    """Undo, on leaving, whatever the block drew from the global streams."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
