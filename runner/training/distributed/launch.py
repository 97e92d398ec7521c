"""Whether this process is one of several that torchrun has started."""

import os
from contextlib import AbstractContextManager, nullcontext

from torch import distributed as dist

from ....utils.distributed import ProcessGroup, process_group


def launched_world_size() -> int:
    under_torchrun = dist.is_available() and dist.is_torchelastic_launched()
    return int(os.getenv("WORLD_SIZE", "1")) if under_torchrun else 1


def init_process_group() -> AbstractContextManager[ProcessGroup]:
    """Join the run's other processes for a block, if it has any."""
    if process_group().world_size > 1 or launched_world_size() == 1:
        return nullcontext(process_group())
    from .torchrun import joined_process_group

    return joined_process_group()
