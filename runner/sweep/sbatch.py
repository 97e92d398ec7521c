"""What a sweep asks Slurm for."""

import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...utils.extras import import_extra
from .file import SlurmOptions


def sbatch_settings(options: SlurmOptions, after: Iterable[str] = ()) -> dict[str, Any]:
    """Return submitit's settings for an array that waits for the jobs `after`."""
    given = {key.replace("-", "_"): value for key, value in options.sbatch.items()}
    # submitit would write false as --flag=False.
    flags = {k: v for k, v in ({"requeue": True} | given).items() if v is not False}
    if given.get("requeue") is False:
        flags["no_requeue"] = True
    if arrays := sorted({name.partition("_")[0] for name in after}):
        conditions = [flags.get("dependency"), f"afterany:{':'.join(arrays)}"]
        flags["dependency"] = ",".join(map(str, filter(None, conditions)))
    settings = {
        "job_name": "flad",
        "partition": options.partition,
        "time": options.minutes,
        "nodes": options.nodes if options.nodes > 1 else None,
        "ntasks_per_node": max(1, options.gpus) if options.processes > 1 else None,
        "gpus_per_node": options.gpus or None,
        "cpus_per_task": options.cpus,
        # In Slurm 22.05 and 23.02, srun does not inherit that.
        "srun_args": [f"--cpus-per-task={given.get('cpus_per_task', options.cpus)}"],
        "mem": options.memory_gb and f"{options.memory_gb}G",
        "array_parallelism": options.parallel,
        "signal_delay_s": 60,
        "additional_parameters": flags,
    }
    return {key: value for key, value in settings.items() if value is not None}


def job_script(options: SlurmOptions, folder: Path, jobs: int) -> str:
    """Return the script that submitit would give to sbatch for an array of so many jobs."""
    import_extra("submitit", "slurm")
    from submitit.slurm.slurm import _make_sbatch_string

    command = shlex.join([sys.executable, "-u", "-m", "submitit.core._submit", str(folder)])
    return _make_sbatch_string(command, folder, map_count=jobs, **sbatch_settings(options))
