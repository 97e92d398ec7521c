"""Watching the tensor operations of a trial step, for their arithmetic and their memory."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry


def _convolution(images: Tensor, *others: Any) -> Tensor:
    none = torch.ops.aten.convolution(images[:0], *others)
    return none.new_ones(len(images), *none.shape[1:])


def _convolution_backward(
    gradient: Tensor, images: Tensor, weight: Tensor, *others: Any
) -> tuple[Tensor | None, ...]:
    *_, wanted = others
    bias = gradient.new_empty(gradient.shape[1])
    inputs = zip((images, weight, bias), wanted, strict=True)
    return tuple(torch.zeros_like(each) if needed else None for each, needed in inputs)


_STAND_INS: dict[Any, Any] = {
    torch.ops.aten.convolution.default: _convolution,
    torch.ops.aten.convolution_backward.default: _convolution_backward,
}


class OperationCounter(TorchDispatchMode):
    """Counts as `FlopCounterMode` does, but computes no convolution. So no value means anything."""

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes as long as torch itself.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = _STAND_INS.get(func, func)(*args, **kwargs)
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **kwargs, out_val=result)
        return result


class AllocationCounter(TorchDispatchMode):
    """Finds the most bytes that the tensors made in its block hold at once, as `peak`."""

    _held = peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for address, storage in _storages(result).items():
            if address not in given:
                self._hold(storage.nbytes())
                weakref.finalize(storage, self._hold, -storage.nbytes())
        return result

    def _hold(self, count: int) -> None:
        self._held += count
        self.peak = max(self.peak, self._held)


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    storages = (each.untyped_storage() for each in tensors if each.layout == torch.strided)
    return {id(storage): storage for storage in storages}
