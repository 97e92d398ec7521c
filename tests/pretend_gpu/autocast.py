"""CUDA's autocast, whose lists differ from the CPU's."""

import re
import warnings
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from .state import (
    CPU,
    raw_place,
    tensors_in,
)


def patch_autocast():
    """Give the CPU's autocast CUDA's lists, as torch's own header states them."""
    header = (
        (Path(torch.__file__).parent / "include/ATen/autocast_mode.h")
        .read_text()
        .replace("\\\n", "")
    )
    library, key = torch.library.Library("aten", "IMPL"), torch._C.DispatchKey.AutocastCPU

    def kernel(op, policy, *args, **kwargs):
        excluded = torch._C.DispatchKeySet(key)
        with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(excluded):
            low = torch.get_autocast_dtype("cpu")

            def eligible(t):
                return t.dtype in (low, torch.float32) and raw_place(t) != CPU

            def cast(value):
                if isinstance(value, Tensor):
                    return value.to(dtype) if eligible(value) else value
                return [cast(v) for v in value] if isinstance(value, list | tuple) else value

            found = {t.dtype for t in tensors_in(args) if eligible(t)}
            if policy == "BANNED":
                raise RuntimeError("binary_cross_entropy and BCELoss are unsafe to autocast.")
            narrow = policy == "LOWER_PRECISION_FP" or (policy == "PROMOTE" and found == {low})
            dtype = low if narrow else torch.float32
            return op(*cast(args), **{name: cast(v) for name, v in kwargs.items()})

    policies = {
        "binary_cross_entropy": "BANNED",
        "norm.Scalar": "FP32",
        "norm.ScalarOpt_dim": "FP32",
    }
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        line = re.search(rf"#define AT_FORALL_{policy}\(_\)(.*)", header)[1]
        policies |= {name.replace(", ", "."): policy for name in re.findall(r"_\((.*?)\)", line)}
    cpus = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    with warnings.catch_warnings(action="ignore"):
        for name in {n[6:] for n in cpus if n.startswith("aten::")} - policies.keys():
            library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
        for name, policy in policies.items():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, partial(kernel, op, policy), "AutocastCPU")

    def on_cpu(real):
        return lambda *args: real(*("cpu" if arg == "cuda" else arg for arg in args))

    for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.set_autocast_dtype = on_cpu(torch.set_autocast_dtype)
    return library
