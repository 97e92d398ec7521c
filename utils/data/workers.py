"""How many processes a data loader gets, and keeping them alive until the run has saved.

Ctrl-C reaches a whole process group, and Slurm signals every process of a job.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import cache
from multiprocessing.util import Finalize
from typing import TypeVar

import psutil
import torch

from ..distributed import process_group

Item = TypeVar("Item")
#: More workers than this only take memory, and on a CPU four decode faster than any network steps.
_MOST_WORKERS, _DECODERS = 16, 4
_IDLE_SECONDS = 3600


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spare_cores(device: torch.device, decodes: bool) -> int:
    """Count the cores that workers can have without slowing the training process."""
    cores = max(1, usable_cores() // process_group().local_world_size)
    spare = cores - (torch.get_num_threads() if device.type == "cpu" else 1)
    return min(max(spare, min(cores, _DECODERS) * decodes), _MOST_WORKERS)


def forks() -> bool:
    return multiprocessing.get_start_method() == "fork"


def in_lasting_workers(tasks: Iterable[Callable[[], Item]], workers: int) -> Iterator[Item]:
    """Yield the tasks' results in order, from processes that serve every loader of a run.

    A process that is not forked imports torch anew. These do not also import the user's script.
    """
    from joblib.externals.loky import get_reusable_executor

    pool = get_reusable_executor(workers, timeout=_IDLE_SECONDS, initializer=_start_lasting_worker)
    _stop_at_exit(pool)
    pending: deque[Future[Item]] = deque()
    for task in tasks:
        pending.append(pool.submit(task))
        if len(pending) > 2 * workers:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


@cache
def _stop_at_exit(pool: Executor) -> None:
    """A sweep's job waits for its children as it ends, before the pool's own exit handler runs."""
    # The pool's queues are closed at priority 10.
    Finalize(None, pool.shutdown, exitpriority=20)


def _start_lasting_worker() -> None:
    torch.set_num_threads(1)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(psutil.Process(os.getppid()),), daemon=True).start()


def _end_with(parent: psutil.Process) -> None:
    parent.wait()
    os._exit(0)


def _block_signals() -> set[int | signal.Signals]:
    numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
    return signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def start_workers(loader: Iterable[Item]) -> Iterator[Item]:
    """Start the loader. Forked workers inherit the mask, and are safe from their first moment."""
    if not hasattr(signal, "sigwaitinfo") or not forks():
        return iter(loader)
    mask = _block_signals()
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def obey_only_the_run(worker: int) -> None:
    """Set a worker up so that no signal but its parent's ends it."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    if hasattr(signal, "sigwaitinfo") and (parent := multiprocessing.parent_process()):
        _block_signals()
        threading.Thread(target=_end_when_told, args=(parent.pid,), daemon=True).start()


def _end_when_told(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)
