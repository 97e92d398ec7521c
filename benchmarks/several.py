"""Time FLAD's steps on ResNet-32 in one process and in several, and count what those exchange.

The two runs take turns step by step, so that both meet the same noise.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor, distributed

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from flad.runner.config.resolution import load_config
from flad.runner.run import run_seeds
from flad.runner.training.device.setup import choose_device, device_name
from flad.runner.training.observers import Observer, View
from flad.runner.training.trainer import Launch
from flad.utils.distributed import process_group
from flad.utils.logs import log

WARM_UP = 2


class Meter(Observer):
    """Prints each step's time and traffic, and holds the next step back until a line is read."""

    def __init__(self) -> None:
        self._traffic, self._started = Counter[str](), time.perf_counter()
        for name in ("all_reduce", "broadcast"):
            setattr(distributed, name, self._counting(name, getattr(distributed, name)))

    def _counting(self, name: str, exchange: Any) -> Any:
        def counted(tensor: Tensor, *arguments: Any, **options: Any) -> Any:
            self._traffic.update({f"{name} calls": 1, f"{name} bytes": tensor.nbytes})
            return exchange(tensor, *arguments, **options)

        return counted

    def wants_step(self, view: View) -> bool:
        return True

    def before_step(self, view: View) -> None:
        if process_group().is_main:
            milliseconds = 1000 * (time.perf_counter() - self._started)
            print(json.dumps([milliseconds, self._traffic]), flush=True)
            sys.stdin.readline()
        process_group().broadcast()
        self._traffic, self._started = Counter(), time.perf_counter()


def train(arguments: argparse.Namespace) -> None:
    keys = {
        "model_name": "finetune",
        "dataset": "cifar100",
        "max_classes": 10,
        "optimizer": "flad",
        "init_epoch": 1,
        "steps": WARM_UP + arguments.steps + 1,
        "compile": True,
        "threads": 1,
        "device": arguments.device,
    }
    # A few steps are not meant to learn anything.
    log.addFilter(lambda record: not record.getMessage().startswith("Training is dead"))
    with tempfile.TemporaryDirectory() as output:
        launch = Launch(Path(output), arguments.data_dir, quiet=True, observers=[Meter()])
        run_seeds(load_config(keys), launch)


def start(processes: int) -> "subprocess.Popen[str]":
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={processes}"] if processes > 1 else [sys.executable]
    command = [*launcher, __file__, *sys.argv[1:], "--train"]
    run = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    last_step(run)
    return run


def last_step(run: "subprocess.Popen[str]") -> Any:
    """Wait until the run pauses, and return the time and the traffic since it last did."""
    if not (line := run.stdout and run.stdout.readline()):
        sys.exit("A run has ended early.")
    return json.loads(line)


def compare(arguments: argparse.Namespace) -> None:
    times: dict[int, list[float]] = {1: [], arguments.processes: []}
    with ExitStack() as stack:
        runs = {count: stack.enter_context(start(count)) for count in times}
        for _ in range(WARM_UP + arguments.steps):
            for count, run in runs.items():
                print(file=run.stdin, flush=True)
                milliseconds, traffic = last_step(run)
                times[count].append(milliseconds)
    one, several = (found[WARM_UP:] for found in times.values())
    print(f"{device_name(choose_device(arguments.device))}, one thread a process")
    show("A step in one process, ms", one, 0)
    show(f"A step in {arguments.processes} processes, ms", several, 0)
    show("Speed-up, turn by turn", [a / b for a, b in zip(one, several, strict=True)], 2)
    for name, count in traffic.items():
        print(f"{name} a step: {count:,}")


def show(title: str, values: list[float], digits: int) -> None:
    middle, low, high = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    print(f"{title}: median {middle}, from {low} to {high}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20, help="timed steps of each run")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.processes < 2 or arguments.steps < 1:
        parser.error("--processes must be at least 2, and --steps at least 1")
    (train if arguments.train else compare)(arguments)


if __name__ == "__main__":
    main()
