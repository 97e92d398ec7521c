"""What Python sees of a tensor, and how it moves and saves one."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .state import (
    CPU,
    device_of,
    mark,
    now,
    one_place,
    place,
    place_of,
    raw_place,
    setting,
    tensors_in,
    wait,
)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, where, non_blocking):
        ctx.origin = place(tensor)
        if CPU in (where, ctx.origin) and tensor.numel() and (now.graph or not non_blocking):
            wait("a copy between the CPU and the GPU")
        with setting(forced=where):
            return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return _Move.apply(grad, ctx.origin, False), None, None


def _moved(tensor, where, non_blocking=False):
    return tensor if place(tensor) == where else _Move.apply(tensor, where, non_blocking)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    other = next(tensors_in([*args, *kwargs.values()]), None)
    where = place(tensor) if device is None else place_of(device)
    if where is None or tensor.is_meta:
        return tensor.to(*args, copy=copy, **kwargs)
    more = {"memory_format": layout} if layout else {}
    result = tensor.to(dtype or tensor.dtype, copy=copy, **more)
    return _moved(result, where if other is None else place(other), non_blocking)


def _from_data(func, args, kwargs):
    """torch.tensor and its like, which fill a tensor on the CPU and then copy it."""
    method, device = func is Tensor.new_tensor, kwargs.get("device")
    data = args[method] if len(args) > method else kwargs["data"]
    like = args[0] if method else data
    where = place(like) if isinstance(like, Tensor) else CPU
    where = where if device is None else place_of(device)
    if where is None:
        return func(*args, **kwargs)
    grad = kwargs.get("requires_grad")
    kwargs = {k: v for k, v in kwargs.items() if k != "requires_grad"}
    with setting(ambient=CPU):
        result = func(*args, **kwargs | ({} if device is None else {"device": "cpu"}))
    result = result if result.is_meta else _moved(result, where)
    return result.requires_grad_() if grad else result


def _same_stream(inputs):
    """A leaf's autograd node stays on the stream of its first use while any graph holds it."""
    for leaf in (t for t in tensors_in([inputs]) if t.is_leaf and t.requires_grad):
        with torch.enable_grad():
            seen = leaf.view_as(leaf).grad_fn.next_functions[0][0].metadata
        if seen.setdefault("stream", now.stream) != now.stream and now.graph is not None:
            raise RuntimeError(
                "CUDA error: operation would make the legacy stream depend on a capturing blocking "
                "stream (an autograd graph from before the capture is still alive)"
            )


_PROPERTIES = {
    Tensor.device.__get__: device_of,
    Tensor.is_cuda.__get__: lambda where: True,
    Tensor.is_cpu.__get__: lambda where: False,
    Tensor.get_device: lambda where: where,
}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_BACKWARD = (torch.autograd.grad, torch.autograd.backward)


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            where = max(map(raw_place, tensors_in((*args, *kwargs.values()))), default=CPU)
        if where != CPU:
            if func in _PROPERTIES:
                return _PROPERTIES[func](where)
            if func in (Tensor.numpy, Tensor.__array__):
                raise TypeError(
                    f"can't convert cuda:{where} device type tensor to numpy. Use Tensor.cpu() to "
                    "copy the tensor to host memory first."
                )
            if func is Tensor.tolist:
                wait("tolist")
            elif func is Tensor.cpu:
                return _moved(args[0], CPU)
            elif func is torch.nn.functional.one_hot and len(args) + len(kwargs) > 1:
                # CUDA leaves the range of the classes to a device-side assertion.
                classes = torch.arange([*args, *kwargs.values()][1])
                return (args[0].unsqueeze(-1) == mark(classes, where)).long()
            elif func is Tensor.__deepcopy__:
                with setting(forced=where):
                    return mark(func(*args, **kwargs), where)
            elif func == Tensor.grad.__set__ and args[1] is not None:
                one_place("assigned grad", args, False)
            elif func in _BACKWARD:
                _same_stream(args[1] if func is torch.autograd.grad else kwargs.get("inputs"))
        if func is Tensor.to:
            return _to(*args, **kwargs)
        if func is Tensor.type_as:
            return _to(*args)
        if func is Tensor.cuda:
            return _to(args[0], (args[1:] or [kwargs.get("device")])[0] or "cuda")
        if func in _FROM_DATA:
            return _from_data(func, args, kwargs)
        forced = None
        if kwargs.get("device") is not None and func is not torch._C._nn._parse_to:
            forced = place_of(kwargs["device"])
            kwargs = kwargs | ({} if forced is None else {"device": "cpu"})
        old = now.ambient, now.forced
        now.ambient, now.forced = where, old[1] if forced is None else forced
        try:
            return func(*args, **kwargs)
        finally:
            now.ambient, now.forced = old


def patch_torch():
    group, apply = torch._C._group_tensors_by_device_and_dtype, {}

    def grouped(lists, with_indices=False):
        found = group(lists, with_indices).items()
        return {(rows[0][0][0].device, dtype): rows for (_, dtype), rows in found}

    torch._C._group_tensors_by_device_and_dtype = grouped

    # The backward pass of a Python `Function` runs with the mode set aside. Bring it back.
    def watched(name, *args):
        with Functions():
            return apply[name](*args)

    backward = torch.autograd.function.BackwardCFunction
    for name in {"apply", "apply_boxed"} & {*vars(backward)}:
        apply[name] = getattr(backward, name)
        setattr(backward, name, lambda *args, name=name: watched(name, *args))

    def tag(storage):
        where = getattr(storage, "_gpu", CPU)
        return None if where == CPU else f"cuda:{where}"

    def restore(storage, location):
        if location.startswith("cuda"):
            storage._gpu = place_of(location)
            return storage

    torch.serialization.register_package(1, tag, restore)
