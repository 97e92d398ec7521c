"""Building the C++ kernels and calling them."""

import ctypes
import os
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from ..tensors import dense

#: The kernels take channel counts that are multiples of this.
PANEL = 16
_C_TYPES = {torch.float32: "float", torch.float64: "double"}
_FLAGS = shlex.split("-std=c++17 -O2 -march=native -ffp-contract=fast -fopenmp -shared -fPIC")
# Read on import, as the code's fingerprint is: a file edited later must not be the one that runs.
_SOURCES = {
    path.name: path.read_bytes()
    for pattern in ("[!.]*.cpp", "[!.]*.h")
    for path in sorted(Path(__file__).parent.glob(pattern))
}


@cache
def build(dtype: torch.dtype) -> ctypes.CDLL:
    """Compile the kernels for this processor with $CXX or g++.

    Nothing is cached on disk, where a cluster's other processors could find it.
    """
    if sys.platform != "linux":
        raise OSError("the CPU kernels are built on Linux only")
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    units = [name for name in _SOURCES if name.endswith(".cpp")]
    # NFS refuses to remove a folder while a file in it is mapped.
    with TemporaryDirectory(prefix="flad-", ignore_cleanup_errors=True) as folder:
        for name, source in _SOURCES.items():
            Path(folder, name).write_bytes(source)
        command = [*compiler, *_FLAGS, f"-Dreal={_C_TYPES[dtype]}", *units, "-o", "kernels.so"]
        # In a group of its own: Ctrl-C would pass for a broken compiler, and change the kernels.
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", process_group=0
        )
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise OSError(errors[0] if errors else f"{compiler[0]} exited with {done.returncode}")
        return ctypes.CDLL(str(Path(folder, "kernels.so")))


def accepts(*tensors: Tensor | None) -> bool:
    """Say whether these are ordinary CPU tensors, all of one type that the kernels take."""
    given = [tensor for tensor in tensors if tensor is not None]
    dtype = given[0].dtype
    return dtype in _C_TYPES and all(
        type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype == dtype for t in given
    )


def call(name: str, threads: int, *arguments: Tensor | float | None) -> None:
    """Run a kernel. It checks no shapes, and the tensors it writes to must be `dense` already."""
    held = [dense(value) if isinstance(value, Tensor) else value for value in arguments]
    dtype = next(value.dtype for value in held if isinstance(value, Tensor))
    getattr(build(dtype), name)(*map(_to_c, (threads, *held)))


def _to_c(value: Tensor | float | None) -> object:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, float):
        return ctypes.c_double(value)
    return None if value is None else ctypes.c_int64(value)
