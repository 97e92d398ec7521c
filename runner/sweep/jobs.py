"""One run as a job, and several at a time on this machine."""

import multiprocessing
import os
import sys
import traceback
from collections import deque
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from ...utils.config_files import Values
from ...utils.errors import FladError
from ...utils.files import write_atomically
from ...utils.logs import log
from ..config import resolve
from ..run import Launch, run_seeds
from ..store.folder import RunFolder
from ..training.signals import Interrupted, deferred


def failure_path(run: Path) -> Path:
    return run.with_name(f"{run.name}.failed")


@dataclass(frozen=True)
class Job:
    title: str
    values: Values
    folder: Path
    launch: Launch

    @property
    def path(self) -> Path:
        return self.launch.output / self.folder

    def run(self) -> bool:
        """Run it, keeping any failure's reason beside its folder. `Interrupted` passes through."""
        try:
            run_seeds(resolve(self.values), self.launch)
        except Interrupted:
            raise
        except FladError as error:
            self.fail(str(error))
            return False
        except Exception as error:
            self.fail(f"{type(error).__name__}: {error}\n{traceback.format_exc()}")
            return False
        return True

    def fail(self, reason: str) -> None:
        write_atomically(failure_path(self.path), reason + "\n")

    def conclude(self, ending: str) -> str:
        """Return how the job ended, blaming `ending` if it left neither a result nor a reason."""
        if not failure_path(self.path).exists() and not RunFolder(self.path).finished:
            self.fail(ending)
        return "FAILED" if failure_path(self.path).exists() else "finished"


def _work(job: Job) -> None:
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # The sweep passes Ctrl-C on once; twice would skip the save.
    with open(os.devnull, "w") as nowhere:
        sys.stderr = nowhere  # Warnings are in the run's log, and the sweep has shown its own.
        try:
            job.run()
        except Interrupted as stop:
            sys.exit(stop.exit_code)


def _placed(job: Job, slot: int, slots: int) -> Job:
    """Give a job its share of the cores, and one of the GPUs in turn."""
    values = dict(job.values)
    if slots > 1:
        values["threads"] = values["threads"] or max(1, torch.get_num_threads() // slots)
    devices = values["device"]
    if devices == "auto" and torch.cuda.device_count():
        devices = list(range(torch.cuda.device_count()))
    if isinstance(devices, list):
        values["device"] = devices[slot % len(devices)]
    return replace(job, values=values)


def run_locally(jobs: list[Job], slots: int) -> None:
    """Run each job in a process of its own, so that no failure reaches another."""
    forks = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    context.set_forkserver_preload([__name__, "torch._dynamo", "matplotlib.figure"])
    waiting, done = deque(jobs), 0
    running: dict[int, tuple[Any, Job]] = {}
    with deferred() as stop:
        try:
            while (waiting or running) and not stop.number:
                for slot in (slot for slot in range(slots) if slot not in running and waiting):
                    job = waiting.popleft()
                    failure_path(job.path).unlink(missing_ok=True)
                    process = context.Process(target=_work, args=(_placed(job, slot, slots),))
                    process.start()
                    running[slot] = process, job
                wait([process.sentinel for process, _ in running.values()], timeout=0.5)
                for slot, (process, job) in list(running.items()):
                    if process.exitcode is not None and not stop.number:
                        del running[slot]
                        done += 1
                        outcome = job.conclude(
                            f"Its process ended with exit code {process.exitcode}."
                        )
                        log.info("[%d/%d] %s %s", done, len(jobs), outcome, job.title)
        finally:
            for process, _ in running.values():
                process.terminate()
            for process, _ in running.values():
                process.join()
        stop.check()
