"""torch.cuda's graphs, streams and random states, and NCCL."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from .state import (
    CPU,
    GPUS,
    drawing_on,
    generators,
    now,
    place,
    place_of,
    raw_place,
    setting,
    tensors_in,
    wait,
)


class CUDAGraph:
    def __init__(self):
        self.calls, self.overwritten = [], []

    def replay(self):
        with (
            torch._C.DisableTorchFunction(),
            _disable_current_modes(),
            torch.no_grad(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C._DisableAutocast(),
        ):
            for func, args, kwargs, result, random in self.calls:
                with nullcontext() if random is None else drawing_on(random):
                    found = func(*args, **kwargs)
                for old, new in zip(tensors_in([result]), tensors_in([found]), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def _capture(graph, pool=None, stream=None, capture_error_mode="global"):
    states = [generator.get_state() for generator in generators]
    try:
        with setting(graph=graph, stream=stream or "capture"):
            yield
    finally:  # Capturing computes nothing.
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
            for tensor, old in reversed(graph.overwritten):
                if raw_place(tensor) != CPU and not torch.equal(tensor, old):
                    tensor.data.copy_(old)
        graph.overwritten = []
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


class Stream:
    def wait_stream(self, other):
        pass


def _generator(device="cuda"):
    if now.graph is not None:
        raise RuntimeError("Cannot call CUDAGeneratorImpl::current_seed during CUDA graph capture.")
    return generators[place_of(device)]


class _Current:
    def __init__(self, device):
        self.where = place_of(device)

    def __enter__(self):
        self.old, now.current = now.current, self.where

    def __exit__(self, *error):
        now.current = self.old


def _synchronize(device=None):
    if now.graph is not None:
        wait("synchronize")


def patch_cuda():
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: GPUS,
        current_device=lambda: now.current,
        set_device=lambda device: setattr(now, "current", place_of(device)),
        device=_Current,
        get_device_name=lambda device=None: "Pretend GPU",
        is_bf16_supported=lambda *_, **__: True,
        synchronize=_synchronize,
        default_generators=generators,
        get_rng_state=lambda device="cuda": _generator(device).get_state(),
        set_rng_state=lambda state, device="cuda": _generator(device).set_state(state),
        manual_seed_all=lambda seed: [each.manual_seed(seed) for each in generators],
        Stream=Stream,
        stream=lambda stream: setting(stream=stream),
        current_stream=lambda device=None: now.stream,
        set_stream=lambda stream: setattr(now, "stream", stream),
        set_sync_debug_mode=lambda mode: setattr(now, "sync_mode", mode),
        is_current_stream_capturing=lambda: now.graph is not None,
        memory_allocated=lambda: 0,
        max_memory_allocated=lambda device=None: 0,
        reset_peak_memory_stats=lambda device=None: None,
        empty_cache=lambda: None,
        graph_pool_handle=lambda: None,
        CUDAGraph=CUDAGraph,
        graph=_capture,
    )
    real = torch.accelerator.current_accelerator
    torch.accelerator.is_available = lambda: False  # So nothing is pinned.
    torch.accelerator.current_accelerator = lambda check_available=False: (
        None if check_available else real()
    )
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")
    torch.compile = lambda function, **_: function


def patch_nccl():
    new_group, nccl = dist.new_group, []

    def new(*args, backend=None, **kwargs):
        group = new_group(*args, backend="gloo" if backend == "nccl" else backend, **kwargs)
        nccl.extend([group] * (backend == "nccl"))
        return group

    def collective(real, tensor, *args, **kwargs):
        if any(given is group for given in (*args, *kwargs.values()) for group in nccl):
            if place(tensor) != now.current:
                raise RuntimeError(f"NCCL on cuda:{now.current} was given {tensor.device}.")
            if now.graph is not None:
                raise RuntimeError("The pretend GPU cannot record a collective.")
        return real(tensor, *args, **kwargs)

    dist.new_group = new
    for name in ("all_reduce", "broadcast"):
        setattr(dist, name, partial(collective, getattr(dist, name)))
