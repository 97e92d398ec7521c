"""Time a step of each rule on the noisy-MNIST network, beside the passes that it is counted as."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from flad import BackboneSpec, LinearHead, Network, Phase, Schedule
from flad.convs import create_backbone
from flad.optimizers import BASES, RULES
from flad.runner.commands.printing import print_table
from flad.runner.config.optimizer_choice import OptimizerChoice
from flad.runner.training.device.setup import configured
from flad.runner.training.step import Step
from flad.utils.data.samples import RawBatch
from flad.utils.data.transform import DRAWS, Transform

BATCH, STEPS, ROUNDS = 128, 40, 3
SECTIONS: dict[str, Any] = {name: name for name in RULES if name == "sgd" or name not in BASES} | {
    "flad, zeroth order": {"name": "flad", "gamma": 0},
    "flad, period 8": {"name": "flad", "period": 8},
}


def timer(section: Any) -> Callable[[], tuple[float, float]]:
    """Return a function that takes some steps, and gives the seconds and passes of one."""
    backbone = create_backbone("mlp", BackboneSpec(channels=1, height=28, width=28))
    network = Network(backbone, LinearHead(backbone.feature_size, 10))
    phase = Phase("main", Schedule(1, 1e-3, 2e-4, BATCH), network)
    choice = OptimizerChoice.parse({"name": section} if isinstance(section, str) else section)
    optimizer = choice.build(network, phase.enter(network), phase.schedule)
    pixels = torch.randint(256, (BATCH, 28, 28, 1), dtype=torch.uint8)
    raw = RawBatch(pixels, torch.randint(10, (BATCH,)), torch.rand(BATCH, DRAWS))
    step = Step(phase, optimizer, Transform([0.5], [0.25]), fresh=lambda: raw)

    def take() -> tuple[float, float]:
        before, started = optimizer.tally, time.process_time()
        for _ in range(STEPS):
            step(raw)
        seconds, after = time.process_time() - started, optimizer.tally
        products = after.hessian_products - before.hessian_products
        return seconds / STEPS, (after.gradients - before.gradients + 2 * products) / STEPS

    return take


def main() -> None:
    with configured(torch.device("cpu"), "fp32", 1):
        timers = {title: timer(section) for title, section in SECTIONS.items()}
        rounds = [{title: take() for title, take in timers.items()} for _ in range(ROUNDS)]
    rows: list[list[Any]] = [["rule", "ms", "SGD steps", "passes", "over its passes"]]
    for title in SECTIONS:
        seconds = statistics.median(found[title][0] for found in rounds)
        steps = statistics.median(found[title][0] / found["sgd"][0] for found in rounds)
        passes = statistics.median(found[title][1] for found in rounds)
        rows.append([title, 1000 * seconds, steps, passes, steps / passes])
    print_table(rows)


if __name__ == "__main__":
    main()
