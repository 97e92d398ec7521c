"""Commands in processes of their own, without the seconds that importing torch takes."""

import logging
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

from helpers import ROOT, tiny, without_plots

import flad
from flad.runner.commands import main
from flad.runner.sweep import jobs
from flad.utils.imports import same_imports

jobs.PRELOADED.append("warm")
POSIX = os.name == "posix"
#: Windows ends a process at once for any number, which becomes its exit code.
SIGKILL, KILLED = 9, -9 if POSIX else 9


def small(learner="replay", **changes):
    """Three tasks on a network of a few hundred weights, with two epochs of two steps in most."""
    return tiny(learner, convnet_type="mlp", hidden_sizes=[8]) | changes


def marked_copy():
    """Copy the toolbox, with a Replay that leaves a file named "edited", and return its main.py.

    The working folder gets a flad.py too, which nothing may import.
    """
    for folder in flad._FOLDERS:
        shutil.copytree(ROOT / folder, f"copy/{folder}")
    shutil.copy(ROOT / "flad.py", "copy"), shutil.copy(ROOT / "main.py", "copy")
    Path("flad.py").write_text("raise RuntimeError('another checkout')")
    with Path("copy/models/replay.py").open("a") as file:
        file.write("    def after_task(self, data):\n        open('edited', 'w').close()\n")
    return "copy/main.py"


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def members(session):
    """The living processes of a session, on Linux."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, _, own = (path / "stat").read_text().rpartition(")")[2].split()[:4]
            found += [int(path.name)] * (int(own) == session and state != "Z")
    return sorted(found)


def send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class _SignalAt(logging.Handler):
    def __init__(self, text, number):
        super().__init__()
        self.text, self.number = text, number

    def emit(self, record):
        if self.text in record.getMessage():
            self.text = "never again"
            if POSIX or self.number == SIGKILL:
                others = members(os.getsid(0))[::-1] if POSIX else []
                send(others or [os.getpid()], self.number)
            else:
                signal.raise_signal(self.number)


def _command(arguments, output, signal_at, real, environment):
    if POSIX:
        os.setsid()
    os.environ.update(environment)
    with open(output, "w") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    if real:
        os.environ.pop("PYTHONSAFEPATH", None)
        if not POSIX:  # There, exec starts another process and ends this one.
            sys.exit(
                subprocess.run([sys.executable, real, *arguments], stdout=1, stderr=2).returncode
            )
        os.execv(sys.executable, [sys.executable, real, *arguments])
    without_plots()
    jobs.use_default_start_method()
    if POSIX:
        jobs.worker_context = Mock(return_value=multiprocessing.get_context("fork"))
    if signal_at:
        logging.getLogger("flad").addHandler(_SignalAt(*signal_at))
    sys.exit(main(arguments))


class Command:
    """A command in a new session.

    `signal_at` is a text and a signal, which all its processes get when it logs that text. With
    the path of a main.py as `real`, it starts a new interpreter as a user would.
    """

    def __init__(self, *arguments, signal_at=None, real=None, environment=()):
        self._output = Path(f"output-{uuid.uuid4().hex}.txt").resolve()
        settings = list(map(str, arguments)), self._output, signal_at, real, dict(environment)
        self._process = jobs.worker_context().Process(target=_command, args=settings)
        with same_imports():
            self._process.start()
        self.pid = self._process.pid

    @property
    def running(self):
        return self._process.is_alive()

    @property
    def output(self):
        return self._output.read_text() if self._output.exists() else ""

    def wait(self):
        self._process.join(400)
        assert not self.running, self.output
        return self._process.exitcode
