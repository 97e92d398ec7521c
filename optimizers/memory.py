"""What a rule keeps from one step to the next."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .vectors import ParameterSpace

Value = Tensor | float
#: For each name, a vector as one tensor for each parameter's number in the optimizer.
Parts = dict[str, dict[int, Tensor]]


def checked(name: str, value: object) -> None:
    """Refuse now what a checkpoint would refuse later."""
    if not isinstance(value, Tensor) and type(value) not in (bool, int, float):
        raise TypeError(
            f"probe.store({name!r}, ...) takes a tensor or a Python number, "
            f"not a {type(value).__name__}."
        )


def shares_memory(vector: Tensor, value: Value) -> bool:
    return isinstance(value, Tensor) and vector.untyped_storage() is value.untyped_storage()


def keep(memory: dict[str, Any], updates: Mapping[str, Value]) -> None:
    """Store a step's values. Tensors change in place, where a replayed step will find them."""
    # One value may be another's old tensor, as in store("b", recall("a")).
    held = {id(value) for value in memory.values()}
    sources = {
        name: value.clone() if isinstance(value, Tensor) and id(value) in held else value
        for name, value in updates.items()
    }
    for name, value in sources.items():
        old = memory.get(name)
        if not isinstance(value, Tensor):
            memory[name] = value
        elif isinstance(old, Tensor) and old.shape == value.shape:
            _overwrite(old, value.detach())
        else:
            memory[name] = value.detach().clone()


def _overwrite(old: Tensor, new: Tensor) -> None:
    if old.dtype == new.dtype == torch.float32:
        # An average of zeros decays into subnormal numbers, on which many CPUs are very slow.
        torch.ops.aten.hardshrink.out(new, torch.finfo(new.dtype).tiny, out=old)
    else:
        old.copy_(new)


def pack(
    memory: Mapping[str, Value], space: ParameterSpace, numbers: list[int]
) -> tuple[Parts, dict[str, Value]]:
    """Return copies of the vectors, by parameter, and of the other values."""
    vectors: Parts = {}
    others: dict[str, Value] = {}
    for name, value in memory.items():
        if isinstance(value, Tensor) and value.shape == (space.size,):
            vectors[name] = dict(zip(numbers, space.split(value.clone()), strict=True))
        else:
            others[name] = value.clone() if isinstance(value, Tensor) else value
    return vectors, others


def unpack(
    vectors: Parts, others: Mapping[str, Value], space: ParameterSpace, numbers: list[int]
) -> dict[str, Value]:
    """Undo `pack`. A parameter that a vector lacks starts at zero."""
    memory: dict[str, Value] = {
        name: space.flatten([parts.get(number) for number in numbers])
        for name, parts in vectors.items()
    }
    for name, value in others.items():
        memory[name] = value.to(space.device, copy=True) if isinstance(value, Tensor) else value
    return memory
