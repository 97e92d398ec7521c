"""Running a sweep as Slurm job arrays, through submitit."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from ...utils.errors import FladError, InputError
from ...utils.extras import import_extra
from ...utils.imports import same_imports
from ...utils.logs import log
from ..store.folder import BusyError, RunFolder
from ..training.signals import STOP_SIGNALS, Interrupted, deferred
from .definition import Sweep
from .file import SlurmOptions
from .jobs import Job, carry_out_fresh, set_up_process
from .progress import SweepProgress
from .sbatch import sbatch_settings
from .warning_printer import WarningPrinter

#: Slurm's default limit on an array's size is 1001.
_ARRAY_SIZE = 1000
_POLL_SECONDS = 15
#: How sbatch words its refusal of an array's size, and of a user's number of jobs.
_TOO_LARGE, _TOO_MANY = "Invalid job array specification", "SubmitJob"


class _Requeueable:
    """A job that saves on Slurm's warning, and then lets submitit requeue it."""

    def __init__(self, options: SlurmOptions) -> None:
        self._several = options.processes > 1

    def __call__(self, job: Job) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit would ignore it until training.
        set_up_process()
        rank = _stand_in_for_torchrun() if self._several else 0
        # --fresh has been carried out on submission; a requeued job must resume.
        warning = signal.Signals["SIG" + os.getenv("SUBMITIT_PREEMPT_SIGNAL", "USR2")]
        signals = *STOP_SIGNALS, warning
        launch = replace(job.launch, fresh=False, quiet=False, stop_signals=signals)
        try:
            if not replace(job, launch=launch).run():
                sys.exit(f"Error: {job.problem()}")
        except BusyError as error:
            sys.exit(f"Error: {error}")
        except Interrupted as stop:
            # Slurm may end a whole job when one process fails, before the first has requeued it.
            if rank or RunFolder(job.path).finished:
                return
            if stop.number == warning:
                signal.raise_signal(warning)  # to submitit's handler, now restored
            sys.exit(stop.exit_code)  # Cancelled, or pre-empted and requeued by Slurm itself.

    def checkpoint(self, job: Job) -> Any:
        return import_extra("submitit", "slurm").helpers.DelayedSubmission(self, job)


def _stand_in_for_torchrun() -> int:
    """Give one of a job's processes the variables that torchrun would, and return its rank."""
    submitit = import_extra("submitit", "slurm")
    place = submitit.helpers.TorchDistributedEnvironment()
    if place.local_world_size == place.world_size:
        place.master_addr = "127.0.0.1"
    place.export(set_cuda_visible_devices=False, overwrite=True)
    os.environ["TORCHELASTIC_RUN_ID"] = submitit.JobEnvironment().job_id
    return place.rank


def waves(jobs: list[Job]) -> list[list[Job]]:
    """Group jobs so that each shared phase is trained in an earlier group than it is taken in."""
    trainers: dict[str, int] = {}
    levels: list[int] = []
    leading: set[int] = set()
    for index, job in enumerate(jobs):
        leaders = {trainers.setdefault(key, index) for key in job.shared} - {index}
        levels.append(max((levels[leader] + 1 for leader in leaders), default=0))
        leading |= leaders
    last = max(levels, default=0)
    # A job that no other waits for goes last, where it holds none up.
    levels = [level if index in leading else last for index, level in enumerate(levels)]
    return [
        [job for job, level in zip(jobs, levels, strict=True) if level == wave]
        for wave in sorted(set(levels))
    ]


class _Local:
    """submitit's stand-in for Slurm. It has no queue, so jobs start as others end."""

    seconds = 1

    def __init__(self, options: SlurmOptions, folder: Path) -> None:
        self._options, self._handles = options, dict[str, Any]()
        submitit = import_extra("submitit", "slurm")
        self._executor = submitit.LocalExecutor(folder, max_num_timeout=options.max_requeues)
        self._executor.update_parameters(
            timeout_min=options.minutes, tasks_per_node=options.processes
        )
        if torch.cuda.is_available():
            log.warning("submitit-local hides the GPUs from its jobs: they run on the CPU.")

    def alive(self) -> set[str] | None:
        return {name for name, handle in self._handles.items() if not handle.done()}

    def job_in(self, name: str) -> Job | None:
        return None

    def submit(self, jobs: list[Job], active: dict[str, Job]) -> dict[str, Job]:
        part = jobs[: max(0, self._options.parallel - len(active))]
        handles = self._executor.map_array(_Requeueable(self._options), part) if part else []
        self._handles |= {handle.job_id: handle for handle in handles}
        return {handle.job_id: job for handle, job in zip(handles, part, strict=True)}


class _Cluster:
    """Slurm. Each array waits for those before it, which also keeps to `slurm.parallel`."""

    def __init__(self, options: SlurmOptions, folder: Path) -> None:
        if not shutil.which("sbatch"):
            raise InputError("--executor slurm: sbatch was not found. Run this on a login node.")
        self._options, self._folder, self.seconds = options, folder, _POLL_SECONDS
        self._submitit, self._held_back = import_extra("submitit", "slurm"), False

    def alive(self) -> set[str] | None:
        """Return the user's pending and running jobs, or None if Slurm does not answer.

        submitit asks sacct, which a cluster without accounting does not have.
        """
        command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
        answer = subprocess.run(command, capture_output=True, text=True, check=False)
        return set(answer.stdout.split()) if answer.returncode == 0 else None

    def job_in(self, name: str) -> Job | None:
        """Return what a job of the user's will run, if it was submitted from this folder."""
        handle = self._submitit.SlurmJob(self._folder, name)
        with suppress(Exception):  # What cannot be unpickled here cannot run there either.
            return handle.submission().args[0]
        return None

    def submit(self, jobs: list[Job], active: dict[str, Job]) -> dict[str, Job]:
        """Submit as many as Slurm takes."""
        if self._held_back and active:
            return {}  # They would only wait for those, in ever smaller arrays.
        submitted: dict[str, Job] = {}
        earlier, size, full = list(active), _ARRAY_SIZE, False
        groups = waves(jobs)
        while groups:
            part = groups[0][:size]
            try:
                earlier = self._submit_array(part, earlier)
            except self._submitit.core.utils.FailedJobError as error:
                for leftover in self._folder.glob(f"{'[0-9a-f]' * 32}.pkl"):
                    leftover.unlink()
                full, size = full or _TOO_MANY in str(error), len(part) // 2
                if size and re.search(f"{_TOO_MANY}|{_TOO_LARGE}", str(error)):
                    continue
                if _TOO_MANY not in str(error) or not self.alive():
                    raise FladError(f"Slurm refused the jobs: {error}") from None
                break
            submitted |= zip(earlier, part, strict=True)
            groups = list(filter(None, [groups[0][size:], *groups[1:]]))
            if full:
                break
        if (left := len(jobs) - len(submitted)) and (submitted or not self._held_back):
            log.warning(
                "Slurm limits how many jobs you may queue, so %d runs are not submitted yet. "
                "Keep waiting, or run the same command again later.",
                left,
            )
        self._held_back = bool(left)
        return submitted

    def _submit_array(self, jobs: list[Job], after: Iterable[str]) -> list[str]:
        executor = self._submitit.SlurmExecutor(
            self._folder, max_num_timeout=self._options.max_requeues
        )
        executor.update_parameters(**sbatch_settings(self._options, after))
        return [handle.job_id for handle in executor.map_array(_Requeueable(self._options), jobs)]


class _Tracker:
    """Takes each job from waiting, through the queue, to its end."""

    def __init__(self, queue: _Local | _Cluster, jobs: list[Job], printer: WarningPrinter) -> None:
        self._queue, self._printer = queue, printer
        self._folder = jobs[0].launch.output / "slurm"
        self.waiting, self.active = list(jobs), dict[str, Job]()
        self._checked: set[Path] = set()

    def _submitted(self, alive: set[str]) -> dict[Path, str]:
        found = {name: self._queue.job_in(name) for name in sorted(alive - self.active.keys())}
        return {job.path: name for name, job in found.items() if job}

    def start(self, alive: set[str]) -> None:
        submitted = self._submitted(alive)
        for job in (job for job in self.waiting if job.launch.fresh and job.path in submitted):
            raise FladError(
                f"--fresh: {job.title} is already running or queued, as Slurm job "
                f"{submitted[job.path]}. Cancel the sweep's jobs first."
            )
        self.waiting = carry_out_fresh(self.waiting)
        self._progress = SweepProgress({job.path: job.work for job in self.waiting})

    def follow(self, alive: set[str]) -> None:
        for name, job in list(self.active.items()):
            self._printer.show(job.title, job.path)
            if name not in alive:
                del self.active[name]
                if RunFolder(job.path).busy:
                    self.waiting.append(job)
                else:
                    self._end(job, f"Job {name} ended early: see {self._folder / name}_0_log.err")

    def submit(self, alive: set[str]) -> None:
        """Follow the waiting jobs that an earlier launch has submitted, and submit the rest."""
        submitted, jobs, ready = self._submitted(alive), self.waiting, []
        joined = {submitted[job.path]: job for job in jobs if job.path in submitted}
        self.active, self.waiting = self.active | joined, []
        if joined:
            log.info("%d runs are in the queue already.", len(joined))
        for job in (job for job in jobs if job.path not in submitted):
            try:
                if self._needs_a_node(job):
                    ready.append(job)
                else:
                    self._end(job, "It has no results.")
            except BusyError:
                self.waiting.append(job)
        # A stop between sbatch and submitit's own record would leave jobs without their work.
        with deferred() as stop, same_imports():
            new = self._queue.submit(ready, self.active) if ready else {}
        if new:
            self.active |= new
            log.info(f"Submitted {len(new)} jobs, from {min(new)}. They go on if you stop waiting.")
        taken = {job.path for job in new.values()}
        self.waiting += [job for job in ready if job.path not in taken]
        stop.check()

    def _needs_a_node(self, job: Job) -> bool:
        """A finished run needs only the check that it is whole and current."""
        (folder := RunFolder(job.path)).require_idle()
        job.forget_failure()
        unsure = folder.started and job.launch.redo_stale and job.path not in self._checked
        if folder.finished or unsure:
            job.check()
            self._checked.add(job.path)
        return not folder.finished and not folder.failure_path.exists()

    def _end(self, job: Job, ending: str) -> None:
        self._printer.show(job.title, job.path)
        running = [other.path for other in self.active.values()]
        self._progress.report(job.path, f"{job.conclude(ending)} {job.title}", running)


def run_on_slurm(
    jobs: list[Job], sweep: Sweep, local: bool = False, printer: WarningPrinter | None = None
) -> None:
    """Submit the jobs and wait for them. With `local`, submitit runs them on this machine."""
    folder = jobs[0].launch.output / "slurm"
    queue = (_Local if local else _Cluster)(sweep.file.slurm, folder)
    tracker, first = _Tracker(queue, jobs, printer or WarningPrinter()), True
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        # Held from the look at the queue to the submission, or twin sweeps would both submit.
        with FileLock(folder / ".lock"):
            if (alive := queue.alive()) is None and first:
                raise FladError("Slurm does not answer: squeue fails. Nothing was submitted.")
            if alive is not None:
                if first:
                    tracker.start(alive)
                tracker.follow(alive)
                if tracker.waiting:
                    tracker.submit(alive)
        if not (tracker.waiting or tracker.active):
            return
        first = False
        time.sleep(queue.seconds)
