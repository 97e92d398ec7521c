"""A sweep on a real one-node Slurm. It needs FLAD_TEST_SLURM=1, root, slurm-wlm and munge."""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from helpers import MINI, assert_same_run, train, write_config, write_images
from processes import marked_copy, small, wait_until

import flad
from flad.runner.store.runs import find_runs

pytestmark = pytest.mark.skipif(not os.getenv("FLAD_TEST_SLURM"), reason="set FLAD_TEST_SLURM=1")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    host = socket.gethostname().split(".")[0]
    Path("munge.key").write_bytes(os.urandom(128)), Path("munge.key").chmod(0o600)
    Path("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    Path("gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    Path("slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={tmp_path}/munge.socket,cred_expire=10
SlurmUser=root
StateSaveLocation={tmp_path}/state
SlurmdSpoolDir={tmp_path}/spool
SlurmctldPidFile={tmp_path}/slurmctld.pid
SlurmdPidFile={tmp_path}/slurmd.pid
SlurmctldLogFile={tmp_path}/slurmctld.log
SlurmdLogFile={tmp_path}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1
SlurmdParameters=config_overrides
MaxArraySize=2
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:2 State=UNKNOWN
PartitionName=cpu Nodes=ALL Default=YES State=UP
""")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    files = [
        f"--{name}={tmp_path}/munge.{end}"
        for name, end in (
            ("socket", "socket"),
            ("key-file", "key"),
            ("pid-file", "pid"),
            ("seed-file", "seed"),
        )
    ]
    daemons = [subprocess.Popen(["munged", "--foreground", "--force", *files])]
    try:
        wait_until(Path("munge.socket").exists, 20)
        daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
        wait_until(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle", 40)
        yield
    finally:
        slurm("scancel", "--me")
        for daemon in reversed(daemons):
            daemon.terminate(), daemon.wait()


def queue(*options, columns="%i"):
    return slurm("squeue", "--array", "--noheader", f"--format={columns}", *options).split()


#: Keeps a run inside its first phase for as long as the file "slowly" exists.
BRAKE = """
import os, time
from torch.optim.optimizer import register_optimizer_step_post_hook

register_optimizer_step_post_hook(lambda *_: time.sleep(os.path.exists("slowly") / 2))
"""


def test_a_sweep_outlives_its_launcher_its_twin_and_the_scheduler(cluster):
    images = {"dataset": "folder", "data_path": write_images("own", "abcd", 12), "image_size": 8}
    base = small(**images, max_classes=4, stream=True, num_workers=1, init_epoch=30_000)
    Path("brake.py").write_text(BRAKE), Path("slowly").touch()
    grid = {
        "base": base | {"plugins": ["brake.py"], "threads": 1},
        "axes": {"model_name": ["replay", "wa"], "seed": [1, 2]},
        "slurm": {"partition": "cpu", "gpus": 0, "cpus": 1, "minutes": 30},
    }
    command = [sys.executable, marked_copy(), "sweep", "--config", write_config(grid, "grid.json")]
    command += ["--executor", "slurm"]

    def logged(text):
        return sum(text in log.read_text() for log in Path("runs").rglob("train.log"))

    first = subprocess.Popen(command)
    wait_until(lambda: logged("initial, epoch 2/") == 2 or first.poll() is not None)
    first.kill(), first.wait()
    assert queue("--states=PD", columns="%r") == ["Dependency"] * 2
    warned, evicted = queue("--states=R")
    second = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    slurm("scancel", "--signal=USR2", warned), slurm("scontrol", "requeue", evicted)
    wait_until(lambda: logged("Resuming at task 0") == 2)
    assert queue("--states=PD", columns="%r") == ["Dependency"] * 2
    Path("slowly").unlink()
    out = second.communicate(timeout=600)[0]
    assert second.returncode == 0 and "4 of 4 runs finished" in out and "Submitted" not in out
    assert queue("--states=all", columns="%T") == ["COMPLETED"] * 4 and Path("edited").exists()
    assert logged("Stopped by SIGTERM, and saved") == logged("Stopped by SIGUSR2, and saved") == 1
    assert not any("Traceback" in log.read_text() for log in Path("runs").rglob("*.err"))
    for run in find_runs(Path("runs")):
        assert run.results["phases"][0]["shared"] == (run.labels["model_name"] == "wa")
        assert_same_run(run.path, train(base | run.labels | {"num_workers": 0}, "alone"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_jobs_with_a_gpu_and_no_cuda_fail_for_slurm_too(cluster, monkeypatch):
    """Three runs are also more than this cluster takes in one array."""
    monkeypatch.setattr("flad.runner.sweep.slurm._POLL_SECONDS", 1)
    options = {"cpus": 1, "minutes": 10, "sbatch": {"contiguous": False, "requeue": False}}
    grid = {"base": small(device="auto"), "axes": {"seed": [1, 2, 3]}, "slurm": options}
    failures = flad.sweep(write_config(grid), executor="slurm").failures
    assert len(failures) == 3 and all("CUDA does not start" in why for why in failures.values())
    assert queue("--states=all", columns="%T") == ["FAILED"] * 3


def test_a_run_on_two_gpus_has_two_processes_and_survives_a_requeue(cluster, monkeypatch):
    """The GPUs are make-believe, so both processes use the CPU."""
    monkeypatch.setattr("flad.runner.sweep.slurm._POLL_SECONDS", 1)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("brake.py").write_text(BRAKE), Path("slowly").touch()
    base = small(**MINI, max_classes=4, init_epoch=10_000, threads=1)
    grid = {
        "base": base | {"plugins": [*MINI["plugins"], "brake.py"]},
        "axes": {"optimizer": ["sam"]},
        "slurm": {"gpus": 2, "cpus": 1, "minutes": 30},
    }

    def logged(text):
        return any(text in log.read_text() for log in Path("runs").rglob("train.log"))

    def warn_of_the_time_limit():
        wait_until(lambda: logged("initial, epoch 2/"))
        slurm("scancel", "--signal=USR2", *queue("--states=R"))
        wait_until(lambda: logged("Stopped by SIGUSR2, and saved"))
        Path("slowly").unlink()

    threading.Thread(target=warn_of_the_time_limit, daemon=True).start()
    outcome = flad.sweep(write_config(grid), executor="slurm")
    assert not outcome.failures and logged("Resuming at task 0")
    (run,) = outcome.runs
    assert run.identity["processes"] == run.results["hardware"]["processes"] == 2
    assert_same_run(run.path, train(base | run.labels | {"processes": 2}, "alone"))
    assert not any("Traceback" in log.read_text() for log in Path("runs").rglob("*.err"))
