"""Choosing and setting up the hardware."""

import ctypes
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .... import __version__
from ....utils.distributed import process_group
from ....utils.errors import FladError, InputError
from ....utils.logs import log
from ....utils.seeding import private_randomness
from ...config.settings import parsed_device
from .float32 import float32_products

_SLURM_GPUS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS")


def device_warning(setting: str | int | list[str | int]) -> str | None:
    """Say so if this machine will use its CPU where the user expects a GPU."""
    kind, _ = parsed_device(setting)
    if kind == "cpu" or torch.cuda.is_available():
        return None
    if kind != "auto":
        return f"No GPU is available, so device {setting!r} is not used: running on the CPU."
    hidden = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and any(Path("/dev").glob("nvidia[0-9]*")):
        return "This machine has a GPU, but CUDA does not start: running on the CPU."
    return None


def choose_device(setting: str | int | list[str | int]) -> torch.device:
    """Return this process's device. A machine's n-th process takes the n-th of the GPUs."""
    (kind, listed), processes = parsed_device(setting), process_group()
    if kind == "cpu":
        return torch.device("cpu")
    if len(listed) > 1 and processes.world_size == 1:
        log.info(
            f"This process takes only the first of the GPUs {listed}. To use them all, start the "
            f"run with: torchrun --nproc-per-node {len(listed)}"
        )
    if not torch.cuda.is_available():
        if any(os.getenv(key, "0") != "0" for key in _SLURM_GPUS) or os.getenv("SLURM_JOB_GPUS"):
            raise FladError(
                "Slurm gave this job a GPU, but CUDA does not start on this node. Check the driver "
                'and that torch was built for CUDA, or set "device": "cpu".'
            )
        if warning := device_warning(setting):
            log.warning(warning)
        return torch.device("cpu")
    taken = (listed or list(range(processes.local_world_size)))[: processes.local_world_size]
    if len(set(taken)) < processes.local_world_size:
        raise InputError(
            f"device: {processes.local_world_size} processes on this machine need a GPU each, and "
            f'{setting!r} names {len(set(taken))}. List more, or set it to "auto".'
        )
    if max(taken) >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise InputError(f"device: there is no GPU {max(taken)}, only {count} in all.")
    return torch.device("cuda", taken[processes.local_rank])


@contextmanager
def configured(
    device: torch.device, precision: str, threads: int | None, deterministic: bool = False
) -> Iterator[None]:
    """Set torch's global switches for a run, and give the caller back theirs."""
    keep_freed_memory()
    cudnn = torch.backends.cudnn
    switches = {"benchmark": not deterministic, "deterministic": deterministic}
    with ExitStack() as stack:
        stack.enter_context(float32_products(device, tf32=precision != "fp32"))
        for name, value in switches.items() if device.type == "cuda" else ():
            stack.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads or torch.get_num_threads())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            if deterministic:  # The fused kernels' backward passes add in no fixed order.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            # Adam has to be capturable in the eager steps before a graph, too.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        stack.enter_context(private_randomness(device))
        yield


@contextmanager
def tuned_for_shapes(recurring: bool) -> Iterator[None]:
    """Stop cuDNN timing its kernels for every new shape, if shapes do not recur."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = before and recurring
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@cache
def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Stop glibc returning activations to the kernel, only to fault them in again each pass."""
    if glibc := _glibc():
        trim_threshold, mmap_threshold = -1, -3
        glibc.mallopt(mmap_threshold, 32 << 20)
        glibc.mallopt(trim_threshold, 2**31 - 1)


def release_freed_memory() -> None:
    if glibc := _glibc():
        glibc.malloc_trim(0)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text("utf-8").splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()


def environment(device: torch.device) -> dict[str, Any]:
    """Describe the software and hardware in use."""
    return {
        "versions": {
            "flad": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "pillow": PIL.__version__,
        },
        "hardware": {
            "device": device.type,
            "name": device_name(device),
            "threads": torch.get_num_threads(),
            "system": f"{platform.system()} {platform.machine()}",
        }
        | ({"processes": process_group().world_size} if process_group().world_size > 1 else {}),
    }
