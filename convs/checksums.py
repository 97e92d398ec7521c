"""Noticing a change to weights that must stay as they are."""

from itertools import chain
from typing import Any

import torch
from torch import nn


def weight_checksums(model: nn.Module) -> dict[str, int]:
    """Sum each tensor's bits as whole numbers, which gives one answer on any device."""
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    sums = [
        tensor.detach().to(torch.float32).view(torch.int32).sum() for tensor in tensors.values()
    ]
    hooked = (n for n, m in model.named_modules() if m._forward_hooks or m._forward_pre_hooks)
    found = dict(zip(tensors, torch.stack(sums).tolist() if sums else (), strict=True))
    return found | {f"a hook on {name}": 0 for name in hooked}


def record_checksums(model: nn.Module, *_: Any) -> None:
    """Note the weights as they are now, and again whenever a state is loaded into them."""
    if "checksums" not in vars(model):
        model.register_load_state_dict_post_hook(record_checksums)
    vars(model)["checksums"] = weight_checksums(model)


def changed_weights(model: nn.Module) -> list[str]:
    """Name the tensors and hooks that differ from the recorded ones, or are new."""
    if (recorded := vars(model).get("checksums")) is None:
        return []
    return [
        name for name, checksum in weight_checksums(model).items() if recorded.get(name) != checksum
    ]
