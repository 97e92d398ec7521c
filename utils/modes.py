"""Looking at a model without changing how it goes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn

from .seeding import private_randomness


class kept_modes:
    """Restores, on each leaving, the submodules' modes and gradient flags from when it was made."""

    def __init__(self, model: nn.Module) -> None:
        self._modes = [(module, module.training) for module in model.modules()]
        self._flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        for module, training in self._modes:
            if module.training != training:
                module.training = training
        for parameter, flag in self._flags:
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Restore, on leaving, each submodule's mode, the gradient flags and the random streams."""
    first = next(chain(model.parameters(), model.buffers()), torch.zeros(0))
    with kept_modes(model), private_randomness(first.device):
        yield
