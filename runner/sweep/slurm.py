"""Running a sweep as a Slurm job array, through submitit."""

import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from typing import Any

from ...utils.errors import FladError, InputError
from ...utils.extras import import_extra
from ...utils.files import PROJECT_ROOT
from ...utils.logs import log
from ..config import resolve
from ..run import set_aside_if_stale
from ..store.folder import RunFolder
from ..training.signals import STOP_SIGNALS, Interrupted
from .definition import Sweep
from .jobs import Job, failure_path

#: Slurm's default limit on an array's size is 1001.
_ARRAY_SIZE = 1000


class _Requeueable:
    """A job that saves on Slurm's warning, and then lets submitit requeue it."""

    def __call__(self, job: Job) -> None:
        # --fresh has been carried out on submission; a requeued job must resume.
        launch = replace(
            job.launch, fresh=False, quiet=False, stop_signals=(*STOP_SIGNALS, signal.SIGUSR2)
        )
        try:
            replace(job, launch=launch).run()
        except Interrupted as stop:
            if stop.number == signal.SIGUSR2:
                signal.raise_signal(signal.SIGUSR2)  # to submitit's handler, now restored
            sys.exit(stop.exit_code)  # Cancelled, or pre-empted and requeued by Slurm itself.

    def checkpoint(self, job: Job) -> Any:
        return import_extra("submitit", "slurm").helpers.DelayedSubmission(self, job)


def _executor(sweep: Sweep, folder: str, local: bool) -> Any:
    submitit, options = import_extra("submitit", "slurm"), sweep.file.slurm
    if local:
        executor = submitit.LocalExecutor(folder, max_num_timeout=options.max_requeues)
        executor.update_parameters(timeout_min=options.minutes)
        return executor
    if not shutil.which("sbatch"):
        raise InputError(
            "--executor slurm: sbatch was not found. Run this on a cluster's login node."
        )
    executor = submitit.SlurmExecutor(folder, max_num_timeout=options.max_requeues)
    settings = {
        "job_name": "flad",
        "partition": options.partition,
        "time": options.minutes,
        "gpus_per_node": options.gpus or None,
        "cpus_per_task": options.cpus,
        "mem": options.memory_gb and f"{options.memory_gb}G",
        "array_parallelism": options.parallel,
        "signal_delay_s": 60,
        "additional_parameters": {"requeue": True} | options.sbatch,
    }
    executor.update_parameters(
        **{key: value for key, value in settings.items() if value is not None}
    )
    return executor


def run_on_slurm(jobs: list[Job], sweep: Sweep, local: bool = False) -> None:
    """Submit the jobs and wait for them. With `local`, submitit runs them on this machine."""
    submitit = import_extra("submitit", "slurm")
    executor = _executor(sweep, str(jobs[0].launch.output / "slurm"), local)
    if (PROJECT_ROOT / "flad.py").exists():
        # In a checkout that is not installed, the jobs need telling where `flad` is.
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(PROJECT_ROOT), os.getenv("PYTHONPATH")])
        )
    for job in jobs:
        failure_path(job.path).unlink(missing_ok=True)
        if job.launch.fresh:
            with RunFolder(job.path).locked():
                RunFolder(job.path).set_aside()
    # A finished run needs no allocation, only the check that it is still current.
    for job in (job for job in jobs if job.launch.redo_stale):
        set_aside_if_stale(resolve(job.values), job.launch)
    for job in (finished := [job for job in jobs if RunFolder(job.path).finished]):
        job.run()
    waiting = [job for job in jobs if job not in finished]
    size = sweep.file.slurm.parallel if local else _ARRAY_SIZE
    for start in range(0, len(waiting), size):
        part = waiting[start : start + size]
        try:
            submitted = executor.map_array(_Requeueable(), part)
        except submitit.core.utils.FailedJobError as error:
            raise FladError(f"Slurm refused the jobs: {error}") from None
        log.info(
            "Submitted %d jobs, from %s. They go on if you stop waiting.",
            len(part),
            submitted[0].job_id,
        )
        _wait(dict(zip(submitted, part, strict=True)), local)


def _wait(active: dict[Any, Job], local: bool) -> None:
    while active:
        time.sleep(1 if local else 15)
        queued = None if local else _queued()
        for handle, job in list(active.items()):
            if handle.done() if local else queued is not None and handle.job_id not in queued:
                del active[handle]
                log.info(
                    "%s %s",
                    job.conclude(f"Job {handle.job_id} ended early: see {handle.paths.stderr}"),
                    job.title,
                )


def _queued() -> set[str] | None:
    """Return the user's pending and running jobs, or None if Slurm does not answer.

    submitit asks sacct, which a cluster without accounting does not have.
    """
    command = ["squeue", "--me", "--array", "--noheader", "--format=%i"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return set(answer.stdout.split()) if answer.returncode == 0 else None
