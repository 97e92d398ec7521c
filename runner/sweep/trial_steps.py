"""Counting, timing and weighing a few steps on random images."""

import statistics
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import cycle
from typing import Any

import torch

from ...analysis.sizes import prediction_flops
from ...convs.kernels import NATIVE
from ...models import Fit, Learner, Phase, Schedule
from ...optimizers import Rule
from ...utils.data.image_files import InputFormat
from ...utils.data.samples import Batch, RawBatch
from ...utils.data.transform import DRAWS, Transform
from ..config import Config
from ..training.device.compilation import quickly_built_kernels
from ..training.device.cuda_graph import GraphedStep
from ..training.device.setup import choose_device, configured
from ..training.plan import CPU
from ..training.step import Step
from .operations import AllocationCounter, OperationCounter

#: On a CPU, steps are timed on a batch cut to about this many operations a gradient.
_TIMED_FLOPS = 3e10
#: Steps over which a rule's kinds of step are counted: whole cycles of any period up to 10.
_CYCLE = 2520
_MAX_VARIANTS = 16
_WEIGHED_BATCHES = (4, 12)


def runnable_phase(learner: Learner, phase: Phase | Fit) -> Phase:
    """Return the phase, or if that needs data, cross-entropy on the network, frozen as in it."""
    if isinstance(phase, Fit):
        schedule = Schedule(1, 1e-4, 0.0, learner.options.batch_size)
        return Phase(phase.name, schedule, learner.network)
    if not (phase.features or phase.has_hooks) and phase.relative_cost is None:
        return phase
    frozen = phase.frozen if phase.model is learner.network else ()
    return Phase(phase.name, phase.schedule, learner.network, frozen=frozen)


def count_operations(
    learner: Learner, phase: Phase | Fit, input_format: InputFormat
) -> tuple[float, float]:
    """Count the operations per image of a phase's constants, and of one gradient."""
    if isinstance(phase, Fit) or phase.features:  # Nearly all is one pass over the images.
        epochs = 1 if isinstance(phase, Fit) else phase.schedule.epochs
        return max(1, prediction_flops(learner, input_format)) / epochs, 1
    if (runnable := runnable_phase(learner, phase)) is not phase:
        return 0, count_operations(learner, runnable, input_format)[1] * (phase.relative_cost or 1)
    phase.enter(learner)
    images = torch.rand(2, input_format.channels, input_format.height, input_format.width)
    with OperationCounter() as counter:
        with torch.no_grad():
            batch = phase.prepare(Batch(images, torch.full((2,), learner.task.total - 1)))
        fixed = counter.total
        phase.evaluate(batch).backward()
    learner.zero_grad(set_to_none=True)
    return fixed / 2, max(1, counter.total - fixed) / 2


def random_batch(size: int, input_format: InputFormat, device: torch.device) -> RawBatch:
    shape = (size, input_format.height, input_format.width, input_format.channels)
    parts = torch.randint(256, shape).byte(), torch.zeros(size).long(), torch.rand(size, DRAWS)
    return RawBatch(*(part.to(device) for part in parts))


def trial_step(
    config: Config,
    rule: Rule,
    learner: Learner,
    phase: Phase,
    device: torch.device,
    pixel_passes: int,
) -> Step:
    groups = phase.enter(learner.to(device))
    choice = replace(config.optimizer, rule=rule)
    optimizer = choice.build(phase.model, groups, replace(phase.schedule, lr=1e-4))
    transform = Transform([0.5], [0.25], 4, True).to(device)
    kernels = quickly_built_kernels(config.settings.compile, phase.model, pixel_passes, device)
    bf16 = config.settings.precision == "bf16"
    return Step(phase, optimizer, transform, bf16, kernels is not NATIVE)


def step_variants(rule: Rule) -> list[list[int]]:
    """Group step numbers by the kind of work that the rule does in them."""
    groups: dict[Hashable, list[int]] = {}
    for step in range(_CYCLE):
        groups.setdefault(rule.variant(step), []).append(step)
    return list(groups.values())[:_MAX_VARIANTS]


def _median_seconds(take: Callable[[int], object], steps: list[int], warm_up: int) -> float:
    times: list[float] = []
    numbers = cycle(steps)
    while len(times) < warm_up + 2 or (sum(times[warm_up:]) < 1 and len(times) < 30):
        started = time.perf_counter()
        take(next(numbers))
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_up:])


def seconds_per_operation(
    config: Config,
    rule: Rule,
    learner: Learner,
    phase: Phase,
    input_format: InputFormat,
    pixel_passes: int,
    threads: int | None,
) -> float:
    operations = count_operations(learner, phase, input_format)[1]
    device, size = choose_device(config.machine.device), phase.schedule.batch_size
    if device == CPU:
        size = min(size, max(4, round(_TIMED_FLOPS / operations)))
    raw = random_batch(size, input_format, device)
    with configured(device, config.settings.precision, config.machine.threads or threads):
        step: Any = trial_step(config, rule, learner, phase, device, pixel_passes)
        optimizer = step.optimizer
        graphed = device != CPU and config.machine.cuda_graph and config.optimizer.is_fused
        step = GraphedStep(step) if graphed else step

        def take(number: int) -> None:
            optimizer.tally = optimizer.tally._replace(rule_steps=number)
            float(step(raw))

        variants, warm_up = step_variants(rule), 1 if device == CPU else 2
        seconds = [_median_seconds(take, steps, warm_up) for steps in variants]
    mean = statistics.fmean(seconds, [len(steps) for steps in variants])
    return mean / (size * operations * rule.passes.cost)


def step_bytes(
    config: Config,
    rule: Rule,
    learner: Learner,
    phase: Phase,
    input_format: InputFormat,
    pixel_passes: int,
) -> int:
    """Return the most that a step's tensors take at once, extrapolated from two small batches."""
    peaks = []
    for size in _WEIGHED_BATCHES:
        learner.zero_grad(set_to_none=True)
        with AllocationCounter() as counter:
            step = trial_step(config, rule, learner, phase, CPU, pixel_passes)
            for _ in range(2):  # The second has the optimizer's state beside it.
                step(random_batch(size, input_format, CPU))
        peaks.append(counter.peak)
    small, large = _WEIGHED_BATCHES
    at_once = phase.schedule.batch_size / config.settings.accumulate
    return round(peaks[0] + max(0, peaks[1] - peaks[0]) * (at_once - small) / (large - small))
