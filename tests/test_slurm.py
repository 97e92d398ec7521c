"""A sweep on a real one-node Slurm. It needs FLAD_TEST_SLURM=1, root, slurm-wlm and munge."""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest
from helpers import assert_same_run, start_process, tiny, train, write_config

from flad.runner.sweep.runs import find_runs

pytestmark = pytest.mark.skipif(not os.getenv("FLAD_TEST_SLURM"), reason="set FLAD_TEST_SLURM=1")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    host = socket.gethostname().split(".")[0]
    Path("munge.key").write_bytes(os.urandom(128)), Path("munge.key").chmod(0o600)
    Path("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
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
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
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


def test_jobs_requeue_and_resume_after_a_time_warning_and_after_pre_emption(cluster):
    base = tiny(optimizer="flad", epoch_scale=0.2)
    settings = {"partition": "cpu", "gpus": 0, "cpus": 1, "minutes": 10}
    file = write_config({"base": base, "axes": {"seed": [1, 2]}, "slurm": settings})
    sweep = start_process("sweep", "--config", file, "--executor", "slurm")
    wait_until(lambda: len(list(Path("runs").rglob("task-0.pt"))) == 2 or sweep.poll() is not None)
    warned, evicted = slurm("squeue", "--array", "--noheader", "--format=%i").split()
    slurm("scancel", "--signal=USR2", warned), slurm("scontrol", "requeue", evicted)
    assert sweep.wait(400) == 0, sweep.stdout.read()
    for run in find_runs(Path("runs")):
        assert "Resuming at task" in (run.path / "train.log").read_text()
        assert_same_run(run.path, train(base | {"seed": run.seeds[0]}, "alone"))
