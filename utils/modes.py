"""Looking at a model without changing how it goes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn

from .seeding import private_randomness


@contextmanager
def kept_modes(model: nn.Module) -> Iterator[None]:
    """Restore, on leaving, each submodule's mode and the gradient flags."""
    modes = [(module, module.training) for module in model.modules()]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.training = training
        for parameter, flag in flags:
            parameter.requires_grad_(flag)


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Restore, on leaving, each submodule's mode, the gradient flags and the random streams."""
    first = next(chain(model.parameters(), model.buffers()), torch.zeros(0))
    with kept_modes(model), private_randomness(first.device):
        yield
