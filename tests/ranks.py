"""Several processes on loopback, set up as torchrun would, without the seconds of its imports."""

import os
import pickle
import socket
import sys
import uuid
from pathlib import Path

import pytest
from processes import without_plots
from torch import distributed as dist

from flad.runner.sweep import jobs
from flad.utils.imports import same_imports


def _member(work, arguments, environment, name):
    os.chdir(name.parent)
    os.environ.update(environment)
    with name.with_suffix(".txt").open("w") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    without_plots()
    jobs.use_default_start_method()
    name.write_bytes(pickle.dumps(work(*arguments)))
    sys.stdout.flush()


class Launched:
    """Calls `work(*arguments)` in each of `count` processes. No launcher ends any of them."""

    def __init__(self, work, *arguments, count=2):
        if sys.platform == "win32":
            pytest.skip("the store takes over an open socket, which needs libuv")
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1",
            port,
            None,
            True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        common = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "WORLD_SIZE": count,
            "LOCAL_WORLD_SIZE": count,
            "TORCHELASTIC_RUN_ID": "test",
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        self._names = [Path(f"member-{uuid.uuid4().hex}").resolve() for _ in range(count)]
        self.processes = []
        for rank, name in enumerate(self._names):
            own = {k: str(v) for k, v in (common | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            process = jobs.worker_context().Process(
                target=_member, args=(work, arguments, own, name)
            )
            with same_imports():
                process.start()
            self.processes.append(process)

    @property
    def outputs(self):
        return [name.with_suffix(".txt").read_text() for name in self._names]

    def wait(self, ranks=None):
        """Return the exit codes of these processes, and then kill any that are left."""
        chosen = self.processes if ranks is None else [self.processes[rank] for rank in ranks]
        try:
            for process in chosen:
                process.join(400)
                assert not process.is_alive(), self.outputs
        finally:
            for process in self.processes:
                process.kill(), process.join()
        return [process.exitcode for process in chosen]

    def results(self):
        assert not any(self.wait()), "\n".join(self.outputs)
        return [pickle.loads(name.read_bytes()) for name in self._names]


def rank():
    return int(os.environ["RANK"])
