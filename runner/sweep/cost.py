"""What a sweep will cost, and how much of it is shared."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import compress, cycle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

from ...analysis.sizes import prediction_flops
from ...convs.kernels import NATIVE
from ...models import Fit, Learner, Phase, Schedule
from ...optimizers import Rule
from ...optimizers.rule import Plain
from ...utils.data import Batch, TaskOptions
from ...utils.data.image_files import InputFormat
from ...utils.data.samples import RawBatch
from ...utils.data.transform import DRAWS, Transform
from ...utils.errors import InputError
from ...utils.files import digest
from ...utils.logs import log
from ..config import Config, without
from ..training.device.compilation import phase_pixel_passes, quickly_built_kernels
from ..training.device.cuda_graph import GraphedStep
from ..training.device.setup import choose_device, configured
from ..training.plan import (
    CPU,
    PlannedPhase,
    declared_phases,
    dry_run_phases,
    plan_tasks,
    plan_warnings,
    schedule_phases,
)
from ..training.sharing import phase_keys
from ..training.step import Step
from .cell import Cell

#: On a CPU, steps are timed on a batch cut to about this many operations a gradient.
_TIMED_FLOPS = 3e10
#: Steps over which a rule's kinds of step are counted: whole cycles of any period up to 10.
_CYCLE = 2520
_MAX_VARIANTS = 16


def _structure(config: Config) -> str:
    return digest([without(config.identity(), "optimizer"), config.values().get("data_path")])


def planned(cells: list[Cell], data_dir: Path) -> list[list[PlannedPhase]]:
    """Plan every run, building each learner once for all its optimizers and seeds."""
    declared: dict[str, list[PlannedPhase]] = {}
    plans, warnings = [], set()
    for cell in tqdm(cells, "Planning", leave=False, disable=None):
        key = _structure(cell.config)
        try:
            if key not in declared:
                declared[key] = declared_phases(cell.config, plan_tasks(cell.config, data_dir))
            plans.append(schedule_phases(cell.config, declared[key]))
        except InputError as error:
            raise InputError(f"In the run {cell.title}: {error}") from None
        warnings |= set(plan_warnings(cell.config, plans[-1]))
    for warning in sorted(warnings):
        log.warning(warning)
    return plans


def first_users(
    cells: list[Cell], plans: list[list[PlannedPhase]]
) -> tuple[list[list[bool]], set[str]]:
    """Mark the phases that each run is the first to need, and name those needed more than once."""
    uses: Counter[str] = Counter()
    marks = []
    for cell, plan in zip(cells, plans, strict=True):
        keys = phase_keys(cell.config, plan)
        marks.append([not uses[key] for key in keys] or [True] * len(plan))
        uses.update(keys)
    return marks, {key for key, count in uses.items() if count > 1}


class CostModel:
    """Each phase's cost in operations or, if `timed`, in seconds.

    Operations are counted on the learner's own loss. Seconds come from timing each rule on the
    first phase of each network and scaling by operations.
    """

    def __init__(self, data_dir: Path, timed: bool) -> None:
        self._data_dir, self._timed = data_dir, timed
        self._operations: dict[str, list[tuple[float, float]]] = {}
        self._counts: dict[str, tuple[float, float]] = {}
        self._paces: dict[str, float] = {}

    def costs(self, cells: list[Cell], plans: list[list[PlannedPhase]]) -> list[list[float]]:
        shown = tqdm(cells, "Costing", leave=False, disable=None)
        return [self._run_cost(cell.config, plan) for cell, plan in zip(shown, plans, strict=True)]

    def _run_cost(self, config: Config, plan: list[PlannedPhase]) -> list[float]:
        key, rule, costs = _structure(config), config.optimizer.rule, []
        if key not in self._operations:
            task_plan = plan_tasks(config, self._data_dir)
            self._operations[key] = [
                self._counted(config, learner, phase, task_plan.input_format)
                for learner, phase, _ in dry_run_phases(config, task_plan)
            ]
        plain = self._pace(config, Plain(), plan)
        sharp = self._pace(config, rule, plan) if any(p.sharp_steps for p in plan) else 0
        for phase, (fixed, gradient) in zip(plan, self._operations[key], strict=True):
            schedule = phase.schedule
            if phase.fit:
                costs.append(phase.images * fixed * plain)
                continue
            images = (schedule.steps or 0) * schedule.batch_size or schedule.epochs * phase.images
            share = len(phase.sharp_steps) / phase.steps
            per_image = (fixed + (1 - share) * gradient) * plain
            per_image += share * gradient * rule.passes.cost * sharp
            costs.append(images * per_image)
        return costs

    def _counted(
        self, config: Config, learner: Learner, phase: Phase | Fit, input_format: InputFormat
    ) -> tuple[float, float]:
        """Count once for all phases that differ only in the size of their head."""
        method = without(config.identity(), "optimizer", "dataset", *TaskOptions.model_fields)
        key = digest([method, str(input_format), phase.name, len(list(learner.modules()))])
        if key not in self._counts:
            self._counts[key] = _count(learner, phase, input_format)
        return self._counts[key]

    def _pace(self, config: Config, rule: Rule, plan: list[PlannedPhase]) -> float:
        """Seconds per operation under `rule`, or 1."""
        if not self._timed:
            return 1.0
        settings, task_plan = config.settings, plan_tasks(config, self._data_dir)
        network = settings.convnet_type.removeprefix("cosine_").removeprefix("memo_")
        key = digest(
            [
                network,
                str(task_plan.input_format),
                config.options.batch_size,
                settings.precision,
                settings.compile,
                rule.passes,
                type(rule).__qualname__,
                [len(steps) for steps in _variants(rule)],
            ]
        )
        if key not in self._paces:
            learner, phase, _ = next(dry_run_phases(config, task_plan))
            longest = max(phase_pixel_passes(p, rule, task_plan.input_format) for p in plan)
            timed = _runnable(learner, phase)
            self._paces[key] = _time(config, rule, learner, timed, task_plan.input_format, longest)
        return self._paces[key]


def _runnable(learner: Learner, phase: Phase | Fit) -> Phase:
    """Return the phase, or if that needs data, cross-entropy on the network, frozen as in it."""
    if isinstance(phase, Fit):
        schedule = Schedule(1, 1e-4, 0.0, learner.options.batch_size)
        return Phase(phase.name, schedule, learner.network)
    if not (phase.features or phase.has_hooks) and phase.relative_cost is None:
        return phase
    frozen = phase.frozen if phase.model is learner.network else ()
    return Phase(phase.name, phase.schedule, learner.network, frozen=frozen)


def _count(learner: Learner, phase: Phase | Fit, input_format: InputFormat) -> tuple[float, float]:
    """Count the operations per image of a phase's constants, and of one gradient."""
    if isinstance(phase, Fit) or phase.features:  # Nearly all is one pass over the images.
        epochs = 1 if isinstance(phase, Fit) else phase.schedule.epochs
        return max(1, prediction_flops(learner, input_format)) / epochs, 1
    if (runnable := _runnable(learner, phase)) is not phase:
        return 0, _count(learner, runnable, input_format)[1] * (phase.relative_cost or 1)
    phase.enter(learner)
    images = torch.rand(2, input_format.channels, input_format.height, input_format.width)
    with FlopCounterMode(display=False) as counter:
        with torch.no_grad():
            batch = phase.prepare(Batch(images, torch.full((2,), learner.task.total - 1)))
        fixed = counter.get_total_flops()
        phase.evaluate(batch).backward()
    learner.zero_grad(set_to_none=True)
    return fixed / 2, max(1, counter.get_total_flops() - fixed) / 2


def _variants(rule: Rule) -> list[list[int]]:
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


def _time(
    config: Config,
    rule: Rule,
    learner: Learner,
    phase: Phase,
    input_format: InputFormat,
    pixel_passes: int,
) -> float:
    operations, device = (
        _count(learner, phase, input_format)[1],
        choose_device(config.machine.device),
    )
    size = phase.schedule.batch_size
    size = min(size, max(4, round(_TIMED_FLOPS / operations))) if device == CPU else size
    shape = (size, input_format.height, input_format.width, input_format.channels)
    parts = torch.randint(256, shape).byte(), torch.zeros(size).long(), torch.rand(size, DRAWS)
    raw = RawBatch(*(part.to(device) for part in parts))
    with configured(device, config.settings.precision, config.machine.threads):
        groups = phase.enter(learner.to(device))
        optimizer = replace(config.optimizer, rule=rule).build(
            phase.model, groups, replace(phase.schedule, lr=1e-4)
        )
        transform = Transform([0.5], [0.25], 4, True).to(device)
        kernels = quickly_built_kernels(config.settings.compile, phase.model, pixel_passes, device)
        bf16 = config.settings.precision == "bf16"
        step: Any = Step(phase, optimizer, transform, bf16, kernels is not NATIVE)
        step = GraphedStep(step) if device != CPU and config.machine.cuda_graph else step

        def take(number: int) -> None:
            optimizer.tally = optimizer.tally._replace(rule_steps=number)
            float(step(raw))

        variants, warm_up = _variants(rule), 1 if device == CPU else 2
        seconds = [_median_seconds(take, steps, warm_up) for steps in variants]
    mean = statistics.fmean(seconds, [len(steps) for steps in variants])
    return mean / (size * operations * rule.passes.cost)


class Estimate(NamedTuple):
    """Each run's place in the sweep and its cost, and the total with each shared phase once."""

    labels: list[dict[str, Any]]
    runs: list[float]
    shared: float


def estimate_cost(cells: list[Cell], data_dir: Path, timed: bool, share: bool) -> Estimate:
    plans = planned(cells, data_dir)
    costs = CostModel(data_dir, timed).costs(cells, plans)
    trained = map(compress, costs, first_users(cells, plans)[0]) if share else costs
    return Estimate([cell.labels for cell in cells], [*map(sum, costs)], sum(map(sum, trained)))
