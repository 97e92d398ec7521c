"""Stopping a run after every step and resuming it in a fresh process, where no global survives."""

import atexit
import gc
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from ...utils.extras import import_extra
from ...utils.files import write_atomically
from ...utils.imports import same_imports
from ...utils.logs import log
from ...utils.plotting import figure_bytes, new_figure
from ..config import Config
from ..config.plugins import load_learners
from ..config.resolution import resolve
from ..run import run_seeds
from ..store.code.running import running_code
from ..store.code.version import is_live
from ..store.files import load_file
from ..training.observers import Observer, View
from ..training.run_data import load_data
from ..training.signals import Interrupted
from ..training.trainer import Launch
from .trials import CheckFailed, describe, differences, flat_state, tiny_config

_STOPPED = 143


class _StopAtOnce(Observer):
    def wants_step(self, view: View) -> bool:
        signal.raise_signal(signal.SIGTERM)
        return False


def changed_by_resuming(config: Config) -> list[str]:
    """Name the learner's state that differs between an unbroken run and an often resumed one."""
    config = config.for_seed(config.seeds[0])
    # Code from a notebook exists in this process alone.
    here = any(map(is_live, running_code(config).code))
    states = []
    for stopping in (False, True):
        with tempfile.TemporaryDirectory() as output:
            request = config.values(), output, stopping, os.getcwd()
            attempts = 0
            while (code := _attempt(*request) if here else _ask_server(request)) == _STOPPED:
                attempts += 1
            if code:
                problem = Path(output, "problem")
                reason = problem.read_text("utf-8") if problem.exists() else f"exit code {code}"
                raise CheckFailed(f"After resuming: {reason}" if attempts else reason)
            last = max(Path(output).rglob("task-*.pt"), key=lambda p: int(p.stem.split("-")[1]))
            state = load_file(last, "checkpoint")["learner"]
            states.append(dict(flat_state(state["attributes"] | state["modules"])))
    return differences(*states)


def _attempt(values: dict[str, Any], output: str, stopping: bool, folder: str) -> int:
    """Start or resume the run, and return an exit code."""
    os.chdir(folder)
    observers = [_StopAtOnce()] if stopping else []
    try:
        launch = Launch(Path(output), allow_stale=True, quiet=True, observers=observers)
        run_seeds(resolve(values), launch)
    except Interrupted as stop:
        if stop.number != signal.SIGTERM:
            raise KeyboardInterrupt from None
        return _STOPPED
    except Exception as error:
        write_atomically(Path(output, "problem"), describe(error))
        return 1
    return 0


def _ask_server(request: tuple[Any, ...]) -> int:
    server: Any = _server()
    try:
        print(json.dumps([sys.path, request]), file=server.stdin, flush=True)
        return int(server.stdout.readline())
    except BaseException as error:
        _server.cache_clear()
        server.kill()
        if isinstance(error, ValueError):
            raise CheckFailed("A fresh Python process could not import flad.") from None
        raise


@cache
def _server() -> "subprocess.Popen[str]":
    """Start a process that has imported torch and trained nothing. It ends with this one."""
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    with same_imports():
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.__exit__, None, None, None)
    return server


def _child(*request: Any) -> None:
    log.disabled = True
    sys.exit(_attempt(*request))


def serve() -> None:
    """Answer each line of the input with the exit code of one attempt, in a process of its own."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A learner may print.
    # What every attempt would spend seconds on is done once.
    importlib.import_module("torch._dynamo")
    figure_bytes(new_figure()[0])
    load_learners()
    example = tiny_config("replay", "sam", [])
    running_code(example), load_data(example, Path("data"))
    gc.freeze()  # A collection in each attempt would copy all these pages.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    for line in sys.stdin:
        sys.path[:], request = json.loads(line)
        if request[0]["convnet_type"].startswith(("timm:", "micro_vit")):
            import_extra("timm", "timm")
        process = context.Process(target=_child, args=request)
        process.start()
        process.join()
        print(process.exitcode, file=answers, flush=True)
