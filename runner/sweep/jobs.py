"""One run as a job, and several at a time on this machine."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from ...utils.config_files import Values
from ...utils.data.workers import usable_cores
from ...utils.errors import FladError, explained
from ...utils.files import PROJECT_ROOT, write_atomically
from ...utils.imports import same_imports
from ...utils.logs import log
from ..config import Config
from ..config.resolution import resolve
from ..config.settings import parsed_device
from ..run import opened, run_seeds, set_aside
from ..store.folder import BusyError, RunFolder
from ..training.signals import Interrupted, deferred
from ..training.trainer import Launch
from .progress import SweepProgress
from .warning_printer import WarningPrinter

#: Imported once, by the process that workers are forked from.
PRELOADED = [__name__, "torch._dynamo", "matplotlib.figure"]
#: Starts the only kind of reason that counts against a run with results.
_NOT_ACCEPTED = "Not accepted: "


@dataclass(frozen=True)
class Job:
    title: str
    values: Values
    folder: Path
    launch: Launch
    #: The names of its phases that other jobs need too.
    shared: tuple[str, ...] = ()
    #: The images that pass through its backbone, by which its time is estimated.
    work: float = 1
    #: Where the process that launched the sweep has the toolbox from.
    root: Path = PROJECT_ROOT

    @property
    def path(self) -> Path:
        return self.launch.output / self.folder

    def run(self) -> bool:
        """Run it, keeping any failure's reason beside its folder.

        `Interrupted` and `BusyError` are no failures, and pass through.
        """
        return self._attempt(lambda config: run_seeds(config, self.launch))

    def check(self) -> bool:
        """Do all that `run` does before it trains."""

        def open_folder(config: Config) -> None:
            with opened(config, self.launch):
                pass

        return self._attempt(open_folder)

    def _attempt(self, action: Callable[[Config], object]) -> bool:
        try:
            if self.root != PROJECT_ROOT:
                raise FladError(
                    f"The sweep was started from {self.root}, but this job found the toolbox in "
                    f"{PROJECT_ROOT}. The job needs the sweep's PYTHONPATH."
                )
            action(resolve(self.values))
        except (Interrupted, BusyError):
            raise
        except Exception as error:
            reason = str(error)
            if not isinstance(error, FladError):
                reason = str(explained(error) or f"{type(error).__name__}: {error}")
                reason += f"\n{traceback.format_exc()}"
            self.fail((_NOT_ACCEPTED if RunFolder(self.path).finished else "") + reason)
            return False
        self.forget_failure()
        return True

    def fail(self, reason: str) -> None:
        text = f"{reason}\n".encode(errors="backslashreplace")
        write_atomically(RunFolder(self.path).failure_path, text)

    def forget_failure(self) -> None:
        RunFolder(self.path).failure_path.unlink(missing_ok=True)

    def problem(self) -> str | None:
        """Say why the run has no results that can be used."""
        reason = RunFolder(self.path).failure()
        if RunFolder(self.path).finished:
            return reason if reason and reason.startswith(_NOT_ACCEPTED) else None
        return reason or "It was stopped. The same command resumes it."

    def conclude(self, ending: str) -> str:
        """Return how the job ended, blaming `ending` if it left neither a result nor a reason."""
        if not RunFolder(self.path).failure_path.exists() and not RunFolder(self.path).finished:
            self.fail(ending)
        return "FAILED" if self.problem() else "finished"


def carry_out_fresh(jobs: list[Job]) -> list[Job]:
    """Set folders aside now, and return jobs that resume whatever they then find."""
    set_aside([RunFolder(job.path) for job in jobs if job.launch.fresh])
    return [replace(job, launch=replace(job.launch, fresh=False)) for job in jobs]


def _work(job: Job, sweep: Any) -> None:
    """Run a job in a worker, and tell the sweep if it has to be left for later."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # The sweep passes Ctrl-C on once; twice would skip the save.
    threading.Thread(target=_stop_with, args=(sweep,), daemon=True).start()
    set_up_process()
    use_default_start_method()
    with open(os.devnull, "w", encoding="utf-8") as nowhere, suppress(OSError):
        sys.stderr = nowhere  # The sweep shows the warnings that the run's folder keeps.
        try:
            job.run()
        except BusyError:
            sweep.send("busy")
        except (Interrupted, KeyboardInterrupt):
            sweep.send("stopped")


def _stop_with(sweep: Any) -> None:
    """Stop when the sweep says so, or has died. A signal from outside cannot do that on Windows."""
    parent = multiprocessing.parent_process()
    wait([sweep, *([parent.sentinel] if parent else [])])
    signal.raise_signal(signal.SIGTERM)


def set_up_process() -> None:
    """Prepare a process that exists for one job."""
    os.environ.pop("PYTHONSAFEPATH", None)  # It has done its work, and a plugin may run scripts.
    # Python's own warnings, such as a plugin's, go the way of the toolbox's.
    warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)


def use_default_start_method() -> None:
    """A worker inherits the fork server, under which each data loader would import torch anew."""
    multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)


def _placed(job: Job, slot: int, slots: int) -> Job:
    """Give a job its share of the cores, and one of the GPUs in turn."""
    values = dict(job.values)
    if slots > 1:
        values["threads"] = values["threads"] or max(1, torch.get_num_threads() // slots)
        if values["num_workers"] is None:
            values["num_workers"] = max(0, usable_cores() // slots - 1)
    (kind, listed), present = parsed_device(values["device"]), range(torch.cuda.device_count())
    # A file of PyCIL's may list more GPUs than this machine has.
    if kind != "cpu" and (gpus := [n for n in listed if n in present] if listed else present):
        values["device"] = gpus[slot % len(gpus)]
    return replace(job, values=values)


def worker_context() -> Any:
    forks = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    context.set_forkserver_preload(PRELOADED)
    return context


@cache
def _start_fork_server() -> None:
    """Start it deaf to Ctrl-C, which would end its imports in a traceback."""
    if threading.current_thread() is threading.main_thread():
        from multiprocessing import forkserver

        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            forkserver.ensure_running()
        finally:
            signal.signal(signal.SIGINT, handler)


class _Worker:
    """A job's process. Its end shows on a pipe, since the fork server may be killed before it."""

    def __init__(self, job: Job) -> None:
        context = worker_context()
        self.job, (self.pipe, theirs) = job, context.Pipe()
        self._process = context.Process(target=_work, args=(job, theirs))
        job.forget_failure()
        with same_imports(), theirs:
            if context.get_start_method() == "forkserver":
                _start_fork_server()
            self._process.start()

    def ask_to_stop(self) -> None:
        with suppress(OSError):
            self.pipe.send("stop")

    def join(self) -> str:
        """Wait, and return "busy", "stopped" or the way in which the process ended."""
        message = None
        with suppress(EOFError, OSError):
            message = self.pipe.recv()
        self._process.join()
        self.pipe.close()
        if self._process.exitcode == -signal.SIGTERM:  # before it had anything to save
            return "stopped"
        return message or f"Its process ended with exit code {self._process.exitcode}."


class JobQueue:
    """Hands out jobs, passing over those whose folder another process holds."""

    def __init__(self, jobs: list[Job]) -> None:
        self.waiting = list(jobs)
        self._announced: set[Path] = set()

    def take(self) -> Job | None:
        for index, job in enumerate(self.waiting):
            if not (folder := RunFolder(job.path)).busy:
                return self.waiting.pop(index)
            if job.path not in self._announced:
                self._announced.add(job.path)
                log.info("%s is already running, in %s.", job.title, folder.holder())
        return None


def run_locally(jobs: list[Job], slots: int, printer: WarningPrinter | None = None) -> None:
    """Run each job in a process of its own, so that no failure reaches another."""
    queue, printer = JobQueue(carry_out_fresh(jobs)), printer or WarningPrinter()
    progress = SweepProgress({job.path: job.work for job in jobs})
    running: dict[int, tuple[Job, _Worker]] = {}
    with deferred() as stop:
        try:
            while (queue.waiting or running) and not stop.number:
                for slot in (slot for slot in range(slots) if slot not in running):
                    if stop.number or not (job := queue.take()):
                        break
                    running[slot] = job, _Worker(_placed(job, slot, slots))
                pipes = [worker.pipe for _, worker in running.values()]
                ended = wait(pipes, timeout=0.5)
                for slot, (job, worker) in list(running.items()):
                    printer.show(job.title, job.path)
                    if worker.pipe in ended and not stop.number:
                        del running[slot]
                        if (ending := worker.join()) == "busy":
                            queue.waiting.append(job)
                            continue
                        cut_short = ending == "stopped" and job.problem()
                        outcome = "STOPPED" if cut_short else job.conclude(ending)
                        others = [other.path for other, _ in running.values()]
                        progress.report(job.path, f"{outcome} {job.title}", others)
        except (EOFError, OSError):
            if not stop.number:  # Otherwise the signal has ended the fork server as it started.
                raise
        finally:
            for _, worker in running.values():
                worker.ask_to_stop()
            for _, worker in running.values():
                worker.join()
    stop.check()
