"""Where each tensor is, and what the GPU is doing."""

import threading
import warnings
from contextlib import contextmanager

import torch
from torch import Tensor

CPU = -1  # A place is this, or the number of a GPU.
GPUS = 2
generators = tuple(torch.Generator().manual_seed(67280421310721) for _ in range(GPUS))
_storage = torch._C.TensorBase.untyped_storage


class _State(threading.local):
    current = 0  # torch.cuda.current_device()
    ambient = CPU  # where torch's own C++ and Python put the tensors that they make
    forced = None  # where the caller asked for the result to be
    graph = None  # the capture under way
    stream = "default"
    sync_mode = "default"


now = _State()


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def raw_place(tensor):
    """Call it with torch functions off."""
    try:
        return getattr(_storage(tensor), "_gpu", CPU)
    except (RuntimeError, NotImplementedError):  # sparse, or one of functorch's wrappers
        inner = torch._C._functorch
        wrapped = inner.is_functorch_wrapped_tensor(tensor)
        return raw_place(inner.get_unwrapped(tensor)) if wrapped else CPU


def place(tensor):
    with torch._C.DisableTorchFunction():
        return raw_place(tensor)


def mark(tensor, where):
    with torch._C.DisableTorchFunction():
        if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and not tensor.is_sparse:
            _storage(tensor)._gpu = where
    return tensor


def place_of(device):
    """Return the place of a device, or None for one such as meta."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return CPU if device.type == "cpu" else None
    if (device.index or 0) >= GPUS:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return now.current if device.index is None else device.index


def device_of(where):
    return torch.device("cpu") if where == CPU else torch.device("cuda", where)


def wait(why):
    """The host waits for the GPU."""
    if now.graph is not None:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({why})")
    if now.sync_mode != "default":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


@contextmanager
def setting(**values):
    old = {name: getattr(now, name) for name in values}
    vars(now).update(values)
    try:
        yield
    finally:
        vars(now).update(old)


def one_place(name, tensors, scalars, written=None):
    found = {
        raw_place(t)
        for t in tensors
        if t is written or not scalars or t.dim() or raw_place(t) != CPU
    }
    if len(found) > 1:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{' and '.join(str(device_of(p)) for p in sorted(found, reverse=True))}! ({name})"
        )


@contextmanager
def drawing_on(where):
    kept = torch.default_generator.get_state()
    torch.default_generator.set_state(generators[where].get_state())
    try:
        yield
    finally:
        generators[where].set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(kept)
