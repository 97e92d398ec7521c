"""Naming tensors and plain data by their content."""

import hashlib
from typing import Any

import torch
from torch import Tensor


def checksum(values: list[Any]) -> str:
    total = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, Tensor):
            flat = value.detach().cpu().to_dense().contiguous().view(-1)
            total.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(value, list | tuple | dict):
            for item in value.items() if isinstance(value, dict) else value:
                add(item)
        else:
            total.update(repr(value).encode())

    add(values)
    return total.hexdigest()
