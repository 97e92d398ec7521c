"""Joining the processes that torchrun has started, and leaving them whatever happens."""

import itertools
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch import distributed as dist

from ....utils.distributed import ProcessGroup, using_group
from ....utils.errors import FladError, explained
from ....utils.logs import log
from .heartbeat import LOST, STARTING, Heartbeat, with_advice

#: The others wait while the first downloads data, or waits for another run's phase. A process
#: that has died is found by the `Heartbeat`, and not by this limit.
_TIMEOUT = timedelta(days=7)
_launches = itertools.count()


class LostProcess(FladError):
    """Another process of the run has failed."""


@contextmanager
def joined_process_group() -> Iterator[ProcessGroup]:
    """Join the run's process group for this block. A failure in any process ends it in all."""
    store, rank, size = _rendezvous()
    heartbeat, groups, muted = Heartbeat(store, rank, size), dict[str, Any](), log.disabled
    try:
        log.disabled = muted or rank > 0
        groups["values"] = _new_group(store, rank, size)
        local = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        with using_group(processes := ProcessGroup(rank, size, *local, groups["values"], groups)):
            yield processes
        processes.all_reduce_max(0)
        heartbeat.stop()
        # The store may be the first process's, so that one must stay till now.
        processes.all_reduce_max(0)
    except BaseException as error:
        try:
            _share_failure(error, heartbeat, rank)
        finally:
            heartbeat.linger()
            if "cuda" in groups:  # NCCL would wait for work that can no longer end.
                groups["cuda"].abort()
        raise
    finally:
        for group in reversed(groups.values()):
            with suppress(RuntimeError):
                dist.destroy_process_group(group)
        heartbeat.stop()
        log.disabled = muted


def _rendezvous() -> tuple[Any, int, int]:
    from torch.distributed import PrefixStore, rendezvous

    try:
        store, rank, size = next(rendezvous("env://", timeout=timedelta(seconds=STARTING)))
    except dist.DistError as error:
        place = f"{os.getenv('MASTER_ADDR')}, port {os.getenv('MASTER_PORT')}"
        reason = str(error).partition("\n")[0]
        raise FladError(f"The run's processes could not meet at {place}: {reason}") from None
    # The store outlasts one run, and torchrun's restarts.
    name = f"flad/{os.getenv('TORCHELASTIC_RESTART_COUNT')}/{next(_launches)}"
    return PrefixStore(name, store), rank, size


def _new_group(store: Any, rank: int, size: int) -> Any:
    if dist.is_initialized():  # by the user's script
        return dist.new_group(backend="gloo", timeout=_TIMEOUT)
    hook = sys.excepthook
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    sys.excepthook = hook  # torch would wrap it once more for every run.
    return dist.group.WORLD


def _share_failure(error: BaseException, heartbeat: Heartbeat, rank: int) -> None:
    """Tell the others of this error, or raise the failure that has led to it."""
    place = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    if isinstance(error, RuntimeError) and place.is_relative_to(Path(dist.__file__).parent):
        said = str(error).strip().partition("\n")[0]
        lost = f"{LOST} (torch.distributed: {said.partition('. ')[0]})"
        raise LostProcess(with_advice(heartbeat.report(lost))) from error
    known = error if isinstance(error, FladError | OSError) else explained(error)
    reason = str(known or f"{type(error).__name__}: {error}").strip(".: ")
    own = f"Process {rank} failed: {reason}."
    first = heartbeat.report(own)
    if first != own and first.endswith(f" failed: {reason}."):
        vars(error)["already_shown"] = True  # The command line shows once what all have run into.
