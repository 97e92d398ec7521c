"""Noticing a change to weights that must stay as they are."""

from itertools import chain
from typing import Any

import torch
from torch import nn


def marks(model: nn.Module) -> dict[str, int]:
    """Sum each tensor's bits as whole numbers, which gives one answer on any device."""
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    sums = [
        tensor.detach().to(torch.float32).view(torch.int32).sum() for tensor in tensors.values()
    ]
    hooked = (n for n, m in model.named_modules() if m._forward_hooks or m._forward_pre_hooks)
    found = dict(zip(tensors, torch.stack(sums).tolist() if sums else (), strict=True))
    return found | {f"a hook on {name}": 0 for name in hooked}


def seal(model: nn.Module, *_: Any) -> None:
    """Note the weights as they are now, and again whenever a state is loaded into them."""
    if "seal" not in vars(model):
        model.register_load_state_dict_post_hook(seal)
    vars(model)["seal"] = marks(model)


def changes(model: nn.Module) -> list[str]:
    """Name the tensors and hooks that a sealed model has gained, or that differ."""
    if (sealed := vars(model).get("seal")) is None:
        return []
    return [name for name, mark in marks(model).items() if sealed.get(name) != mark]
