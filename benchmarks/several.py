"""Time FLAD's steps on ResNet-32, and count what the processes exchange in one.

python benchmarks/several.py
torchrun --nproc-per-node 2 benchmarks/several.py
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor, distributed

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from flad.runner.config import load_config
from flad.runner.run import Launch, run_seeds
from flad.runner.training.joining import joined
from flad.runner.training.observers import Observer, View

WARM_UP = 1


class Meter(Observer):
    """Notes the time and the traffic so far before each step."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.traffic: list[Counter[str]] = []
        self._total = Counter[str]()
        for name in ("all_reduce", "broadcast"):
            setattr(distributed, name, self._counting(name, getattr(distributed, name)))

    def _counting(self, name: str, exchange: Any) -> Any:
        def counted(tensor: Tensor, *arguments: Any, **options: Any) -> Any:
            self._total.update({f"{name} calls": 1, f"{name} bytes": tensor.nbytes})
            return exchange(tensor, *arguments, **options)

        return counted

    def wants_step(self, view: View) -> bool:
        self.times.append(time.perf_counter())
        self.traffic.append(self._total.copy())
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=10, help="timed steps")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    arguments, meter = parser.parse_args(), Meter()
    keys = {
        "model_name": "finetune",
        "dataset": "cifar100",
        "max_classes": 10,
        "test_per_class": 1,
        "optimizer": "flad",
        "init_epoch": 1,
        "steps": WARM_UP + arguments.steps + 1,
        "compile": True,
        "threads": 1,
        "device": arguments.device,
    }
    with joined() as team, tempfile.TemporaryDirectory() as output:
        launch = Launch(Path(output), arguments.data_dir, quiet=True, observers=[meter])
        (results,) = run_seeds(load_config(keys), launch)
    if team.first:
        steps = [1000 * (b - a) for a, b in itertools.pairwise(meter.times[WARM_UP:])]
        print(
            f"{team.size} process(es) on {results['hardware']['name']}: median "
            f"{statistics.median(steps):.0f} ms a step, from {min(steps):.0f} to {max(steps):.0f}"
        )
        for name, count in (meter.traffic[-1] - meter.traffic[-2]).items():
            print(f"  {name} a step: {count:,}")


if __name__ == "__main__":
    main()
