"""CUDA's rules for single operations, and their recording in a graph."""

from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .state import (
    CPU,
    device_of,
    drawing_on,
    mark,
    now,
    one_place,
    raw_place,
    tensors_in,
    wait,
)


def _names(text):
    return frozenset(text.split())


_WAITS = _names("""_local_scalar_dense nonzero masked_select equal allclose _unique2 unique_dim
    unique_consecutive bincount _linalg_check_errors _linalg_eigh _linalg_svd linalg_eig histc""")
_TAKES_CPU_SCALARS = _names("""fill_ fill masked_fill masked_fill_ index_put_ index_put index_fill_
    _index_put_impl_ where floor_divide rsub threshold_backward isin""")
_INDEXES = _names("index index_put index_put_ _index_put_impl_ _unsafe_index")
_PRODUCTS = _names("mm addmm addmm_ bmm baddbmm mv addmv dot convolution")


@cache
def _facts(func):
    name, has = func._schema.name.partition("::")[2], torch._C._dispatch_has_kernel_for_dispatch_key
    keys = "CUDA CompositeExplicitAutograd CompositeExplicitAutogradNonFunctional"
    keys += " CompositeImplicitAutograd"
    return SimpleNamespace(
        name=name,
        scalars=torch.Tag.pointwise in func.tags or name in _TAKES_CPU_SCALARS,
        random=torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name,
        exists=func.namespace != "aten"
        or "for_cpu" in name
        or any(has(func.name(), key) for key in keys.split()),
        recorded=not func.is_view and torch.Tag.inplace_view not in func.tags,
        writes=func._schema.is_mutable or "batch_norm" in name,
    )


def _check(facts, args, kwargs, tensors):
    name = facts.name
    if not facts.exists:
        raise NotImplementedError(f"Could not run 'aten::{name}' with arguments from 'CUDA'.")
    if name == "copy_" or name == "_foreach_copy_":
        for target, source in zip(tensors_in(args[:1]), tensors_in(args[1:2]), strict=False):
            if (raw_place(target) == CPU) != (raw_place(source) == CPU) and target.numel():
                wait("a copy between the CPU and the GPU")
    elif name in _INDEXES:
        own, indices = raw_place(args[0]), [index for index in args[1] if index is not None]
        if any(raw_place(index) not in (CPU, own) for index in indices):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor "
                f"({device_of(own)})"
            )
        values = list(tensors_in(args[2:3]))
        one_place(name, [args[0], *values], True, args[0])
        masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
        filled = len(masks) == len(indices) == 1 and values and raw_place(values[0]) == CPU
        if any(raw_place(t) == CPU for t in indices + ([] if filled else values)):
            wait("an index or a value from the CPU")
        elif masks and not filled:
            wait("a mask as an index")
    elif name.startswith("_foreach_"):
        lists = [a for a in args if isinstance(a, list | tuple) and a and isinstance(a[0], Tensor)]
        for row in zip(*lists, strict=True):
            one_place(name, [*row, *(a for a in args if isinstance(a, Tensor))], True, row[0])
    elif name.startswith("_fused_"):
        one_place(name, [t for t in tensors if t is not kwargs.get("lr")], False)
        for row in zip(*(part for part in args[: 3 if "sgd" in name else 4] if part), strict=True):
            steps = {
                tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n != 1) for t in row
            }
            if len(steps) > 1 or len({(t.dtype, t.shape) for t in row}) > 1:
                raise RuntimeError(f"{name}: its lists must have same dtype, device, and layout")
    else:
        written = kwargs.get("out", args[0] if name.endswith("_") and args else None)
        one_place(name, tensors, facts.scalars, written)
    if name in _WAITS or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        wait(name)
    if name in _PRODUCTS and not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        raise RuntimeError(f'"{name}_cuda" not implemented for {tensors[0].dtype}')


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if func.is_view or func.namespace != "aten":
                return func(*args, **kwargs)
            facts, tensors = _facts(func), list(tensors_in((*args, *kwargs.values())))
            where = max(map(raw_place, tensors), default=now.ambient)
            if where != CPU and tensors and now.forced is None and facts.name != "set_":
                _check(facts, args, kwargs, tensors)
            where = where if now.forced is None else now.forced
            if where == CPU:
                return func(*args, **kwargs)
            if facts.random and kwargs.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            if now.graph is not None and facts.writes:
                now.graph.overwritten += [(t.detach(), t.clone()) for t in tensors]
            with drawing_on(where) if facts.random else nullcontext():
                result = func(*args, **kwargs)
            for tensor in tensors_in([result]):
                if not any(tensor is given for given in tensors):
                    mark(tensor, where)
            if now.graph is not None and facts.recorded:
                call = func, _fixed(args), {k: _fixed(v) for k, v in kwargs.items()}, _fixed(result)
                now.graph.calls.append((*call, where if facts.random else None))
            return result


def _fixed(value):
    """A graph keeps the address of a GPU's tensor, and the value of a CPU's."""
    if isinstance(value, Tensor):
        return value.clone() if raw_place(value) == CPU else value.detach()
    return [_fixed(item) for item in value] if isinstance(value, list | tuple) else value
