"""What a sweep hands to Slurm, shown on stand-ins for its commands. See also test_slurm.py."""

import os
import re
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import submitit
import torch
from helpers import write_config
from processes import small

import flad
from flad.runner.report.sources import read_sources
from flad.runner.store.runs import find_runs
from flad.runner.sweep import slurm
from flad.runner.sweep.definition import load_sweep
from flad.runner.sweep.file import SlurmOptions
from flad.runner.sweep.jobs import Job
from flad.runner.training.signals import Interrupted
from flad.runner.training.trainer import Launch

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the stand-ins are shell scripts")

SBATCH = r"""#!/bin/sh
last=$(sed -n 's/^#SBATCH --array=0-\([0-9]*\).*/\1/p' "$1")
if [ "${last:-0}" -ge "${MAX_ARRAY:-1001}" ]; then
  echo "sbatch: error: Batch job submission failed: Invalid job array specification" >&2; exit 1
fi
if [ $(($(wc -l < queue) + ${last:-0})) -ge "${MAX_JOBS:-9999}" ]; then
  echo "sbatch: error: AssocMaxSubmitJobLimit" >&2; exit 1
fi
id=$(($(ls scripts | wc -l) + 1))
cp "$1" scripts/$id
if [ -z "$last" ]; then echo $id; else seq -f "${id}_%g" 0 "$last"; fi >> queue
echo "Submitted batch job $id"
"""


class Cluster:
    """Each time that the sweep waits, it runs the queue, or else the user stops waiting."""

    def __init__(self):
        self.patient, self.exits = True, []

    @property
    def queue(self):
        return Path("queue").read_text().split()

    def submission(self, name):
        return submitit.SlurmJob(Path("runs/grid/slurm").resolve(), name).submission()

    def titles(self, array=None):
        names = (name for name in self.queue if array in (None, int(name.partition("_")[0])))
        return [self.submission(name).args[0].title for name in names]

    def flags(self, array):
        lines = re.findall("#SBATCH --(.*)", Path(f"scripts/{array}").read_text())
        return dict(line.partition("=")[::2] for line in lines)

    def sleep(self, seconds):
        if not self.patient:
            raise KeyboardInterrupt
        for name in self.queue:
            try:
                self.exits.append(self.submission(name).result())
            except SystemExit as ending:
                self.exits.append(ending.code)
        Path("queue").write_text("")

    def sweep(self, axes, base=None, options=None, **arguments):
        file = {"base": base or small(max_classes=2), "axes": axes, "slurm": options or {}}
        return flad.sweep(write_config(file, "grid.json"), executor="slurm", **arguments)

    def submit(self, *arguments, **options):
        self.patient = False
        with pytest.raises(KeyboardInterrupt):
            self.sweep(*arguments, **options)
        self.patient = True


@pytest.fixture
def cluster(monkeypatch):
    Path("bin").mkdir(), Path("scripts").mkdir(), Path("queue").touch()
    for name, script in {"sbatch": SBATCH, "squeue": "#!/bin/sh\ncat queue", "srun": ""}.items():
        Path("bin", name).write_text(script), Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "time", cluster := Cluster())
    monkeypatch.setattr(submitit.SlurmExecutor, "_throttle", Mock())
    return cluster


def test_a_second_launch_joins_the_queue_and_submits_only_what_is_new(cluster):
    cluster.submit({"seed": [1, 2]})
    with pytest.raises(flad.FladError, match=r"already running or queued, as Slurm job 1_0"):
        cluster.sweep({"seed": [1, 2]}, fresh=True)
    cluster.submit({"seed": [1, 2, 3]})
    assert cluster.titles() == ["seed=1", "seed=2", "seed=3"]
    for _ in ("waits for the jobs", "finds them finished"):
        assert not cluster.sweep({"seed": [1, 2, 3]}).failures
        assert len(os.listdir("scripts")) == 2 and cluster.exits == [None] * 3


def test_several_gpus_and_nodes_make_other_runs_only_with_batchnorm(cluster):
    axes = {"convnet_type": ["mlp", "resnet8"]}
    cluster.submit(axes, options={"nodes": 2, "gpus": 4})
    flags = cluster.flags(1)
    assert [flags[key] for key in ("nodes", "ntasks-per-node", "gpus-per-node")] == ["2", "4", "4"]
    jobs = [cluster.submission(name).args[0] for name in cluster.queue]
    assert [job.values["processes"] for job in jobs] == [1, 8]
    plain = [cell.folder for cell in load_sweep("grid.json").cells]
    assert jobs[0].folder == plain[0] and jobs[1].folder != plain[1]
    for job in jobs:
        assert job.run()  # One process takes the eight shares in turn.
    assert [run.state for run in read_sources(["grid.json"], Path("data"))[0]] == ["finished"] * 2


def test_every_run_is_submitted_before_the_wait_begins(cluster, monkeypatch):
    monkeypatch.setenv("MAX_ARRAY", "3")
    cluster.submit({"seed": list(range(8))})
    assert cluster.titles() == [f"seed={seed}" for seed in range(8)]
    assert [cluster.flags(array).get("dependency") for array in (1, 2, 3, 4)] == [
        None,
        "afterany:1",
        "afterany:2",
        "afterany:3",
    ]


def test_a_limit_on_queued_jobs_holds_the_rest_back_until_there_is_room(
    cluster, monkeypatch, capsys
):
    monkeypatch.setenv("MAX_JOBS", "2")
    outcome = cluster.sweep({"seed": [1, 2, 3]})
    assert not outcome.failures and cluster.exits == [None] * 3
    assert "2 runs are not submitted yet" in capsys.readouterr().err
    monkeypatch.setenv("MAX_JOBS", "0")
    with pytest.raises(flad.FladError, match="AssocMaxSubmitJobLimit"):
        cluster.sweep({"seed": [4]})


def test_runs_that_take_a_phase_wait_in_the_queue_for_the_run_that_trains_it(cluster):
    options = {"sbatch": {"dependency": "afterok:77"}}
    cluster.submit({"model_name": ["replay", "wa", "icarl"], "seed": [1, 2]}, options=options)
    assert cluster.titles(1) == ["model_name=replay seed=1", "model_name=replay seed=2"]
    assert len(cluster.titles(2)) == 4 and cluster.flags(2)["dependency"] == "afterok:77,afterany:1"


def test_waves_follow_chains_of_shared_phases():
    phases = {"a": "x", "b": "xy", "c": "xy", "d": "", "e": "z", "f": "z"}
    jobs = [Job(name, {}, Path(name), None, shared=tuple(keys)) for name, keys in phases.items()]
    assert ["".join(job.title for job in wave) for wave in slurm.waves(jobs)] == ["ae", "b", "cdf"]


def test_false_turns_an_sbatch_flag_off(cluster):
    given = {"exclusive": False, "requeue": False, "hold": True, "job-name": "mine", "nice": 0}
    cluster.submit({"seed": [1]}, options={"sbatch": given})
    flags = cluster.flags(1)
    assert not {"exclusive", "requeue"} & flags.keys()
    assert [flags[key] for key in ("no-requeue", "hold", "job-name", "nice")] == [
        "",
        "",
        "mine",
        "0",
    ]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_job_with_a_gpu_and_no_cuda_fails_for_slurm_too(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    outcome = cluster.sweep({"device": ["auto"]})
    assert "CUDA does not start" in outcome.failures["device=auto"]
    assert "CUDA does not start" in cluster.exits[0]  # A text makes Python exit with 1.
    assert [run.state for run in outcome.runs] == ["failed"]


def test_a_damaged_run_is_repaired_by_a_job_and_not_on_the_login_node(cluster):
    (run,) = cluster.sweep({"seed": [1]}).runs
    (run.path / "checkpoints/task-0.pt").write_text("cut")
    cluster.submit({"seed": [1]})
    assert cluster.titles() == ["seed=1"]
    assert [run.state for run in find_runs(Path("runs"))] == ["interrupted"]


def test_a_job_saves_on_the_warning_signal_that_submitit_was_given(monkeypatch):
    def run(job):
        assert signal.SIGUSR1 in job.launch.stop_signals
        raise Interrupted(signal.SIGUSR1)

    monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", "USR1")
    monkeypatch.setattr(Job, "run", run)
    monkeypatch.setattr(slurm, "set_up_process", Mock())
    monkeypatch.setattr(signal, "signal", Mock())
    monkeypatch.setattr(signal, "raise_signal", requeue := Mock())
    with pytest.raises(SystemExit):
        slurm._Requeueable(SlurmOptions())(Job("", {}, Path("run"), Launch(Path())))
    requeue.assert_called_once_with(signal.SIGUSR1)
