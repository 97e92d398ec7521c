"""A pretend GPU: real values computed on the CPU, under CUDA's rules.

A tensor is "on the GPU" if its storage carries a mark. It then says that its device is cuda:N, so
the toolbox's own CUDA branches run. Load it with `pytest -p pretend_gpu`, or call `install`. It
stays for the rest of the process. docs/performance.md says what it cannot show.
"""

from functools import cache

import torch._dynamo  # It must load before CUDA seems to be there.

from .autocast import patch_autocast
from .cuda import patch_cuda, patch_nccl
from .functions import Functions, patch_torch
from .operations import Operations


@cache
def install():
    patch_cuda(), patch_torch(), patch_nccl()
    return patch_autocast(), Operations().__enter__(), Functions().__enter__()


def pytest_configure():
    install()
