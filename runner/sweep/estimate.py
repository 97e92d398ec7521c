"""What a sweep will take: time, memory and disk."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path
from typing import Any

import psutil
import torch

from ...analysis.sizes import checkpoint_bytes, image_bytes
from ...optimizers.rule import Plain
from ...utils.data.sets.folder import MAX_BYTES_IN_MEMORY
from ...utils.data.workers import usable_cores
from ..config import Config
from ..config.labels import memory_budget
from ..training.device.compilation import phase_pixel_passes
from ..training.device.setup import choose_device, device_name
from ..training.plan import CPU, PlannedPhase, dry_run_phases, plan_tasks
from ..training.sharing import phase_keys
from .cell import Cell
from .cost import CostModel, first_users, planned, structure
from .trial_steps import runnable_phase, step_bytes


@dataclass(frozen=True)
class Estimate:
    """Costs are in seconds if the steps were timed, and otherwise in operations."""

    #: Each run's place in the sweep, and its cost.
    labels: list[dict[str, Any]]
    runs: list[float]
    #: The total with each shared phase once.
    shared: float
    #: The time on the clock, with so many runs at a time.
    wall: float = 0
    at_a_time: int = 1
    disk_bytes: int = 0
    #: Of the run that needs the most, if the steps were timed.
    peak_memory_bytes: int | None = None
    hardware: str = ""
    #: What Slurm would be given.
    script: str = ""

    def subtotals(self) -> dict[str, dict[str, float]]:
        """Return the cost of each value of each axis that has several."""
        totals: dict[str, dict[str, float]] = {}
        for labels, cost in zip(self.labels, self.runs, strict=True):
            for axis, value in labels.items():
                own = totals.setdefault(axis, {})
                own[str(value)] = own.get(str(value), 0) + cost
        return {axis: own for axis, own in totals.items() if len(own) > 1}


def estimate_cost(
    cells: list[Cell], data_dir: Path, timed: bool, share: bool, jobs: int = 1, local: bool = True
) -> Estimate:
    """`jobs` run at a time. If they are `local`, they share this machine's cores or GPUs."""
    if not cells:
        return Estimate([], [], 0)
    own_bytes = psutil.Process().memory_info().rss
    device, threads = choose_device(cells[0].config.machine.device) if timed else CPU, None
    if local:
        threads = max(1, torch.get_num_threads() // jobs)
        jobs = min(jobs, usable_cores() if device == CPU else torch.cuda.device_count())
    model = CostModel(data_dir, timed, threads)
    plans = planned(cells, data_dir, model.inspect)
    costs = model.costs(cells, plans)
    firsts, wanted = first_users(cells, plans)
    trained = [
        sum(compress(own, first) if share else own)
        for own, first in zip(costs, firsts, strict=True)
    ]
    memory = (
        _peak_memory(cells, plans, model, data_dir) + (own_bytes if device == CPU else 0)
        if timed
        else None
    )
    return Estimate(
        [cell.labels for cell in cells],
        [*map(sum, costs)],
        sum(trained),
        _wall_time(trained, jobs),
        min(jobs, len(cells)),
        _disk_bytes(cells, plans, model, wanted if share else set(), data_dir),
        memory,
        device_name(device),
    )


def _wall_time(costs: Sequence[float], slots: int) -> float:
    """Give each run in turn to the slot that is free first."""
    ends = [0.0] * min(slots, len(costs))
    for cost in costs:
        heapq.heapreplace(ends, ends[0] + cost)
    return max(ends)


def _disk_bytes(
    cells: list[Cell],
    plans: list[list[PlannedPhase]],
    model: CostModel,
    shared: set[str],
    data_dir: Path,
) -> int:
    """Add up the checkpoints, the exemplars and the shared phases."""
    total, shared_bytes = 0, dict[str, int]()
    for cell, plan in zip(cells, plans, strict=True):
        config, states = cell.config, model.state_bytes[structure(cell.config)]
        by_task = list(
            {phase.task: size for phase, size in zip(plan, states, strict=True)}.values()
        )
        copies = 1 if config.optimizer.options.average_decay is None else 2
        total += copies * sum(by_task if config.machine.keep_checkpoints == "all" else by_task[-1:])
        total += _exemplar_bytes(config, data_dir)
        shared_bytes |= dict(zip(phase_keys(config, plan), states, strict=False))
    return total + sum(shared_bytes[key] for key in shared)


def _exemplar_bytes(config: Config, data_dir: Path) -> int:
    if config.settings.memory_bytes:
        return config.settings.memory_bytes
    tasks, (count, per_class, _) = (
        plan_tasks(config, data_dir),
        memory_budget(config.values()).partition("/"),
    )
    images = int(count) * (tasks.tasks[-1].total if per_class else 1)
    return min(images, sum(tasks.task_images)) * image_bytes(tasks.input_format)


def _peak_memory(
    cells: list[Cell], plans: list[list[PlannedPhase]], model: CostModel, data_dir: Path
) -> int:
    """Weigh the phase that does the most in one pass, and add its learner and its images."""

    def weight(config: Config, phase: PlannedPhase, operations: float) -> float:
        # A Hessian product keeps the graph of the backward pass too.
        second_order = phase.sharp_steps and config.optimizer.rule.passes.hessian_products
        return (
            operations
            * phase.schedule.batch_size
            / config.settings.accumulate
            * (3 if second_order else 1)
        )

    candidates = [
        (weight(cell.config, phase, operations), phase.task, position, cell.config, phase)
        for cell, plan in zip(cells, plans, strict=True)
        for position, (phase, operations) in enumerate(
            zip(plan, model.gradient_operations(cell.config), strict=True)
        )
    ]
    *_, position, config, plan = max(candidates, key=lambda candidate: candidate[:2])
    tasks = plan_tasks(config, data_dir)
    learner, phase, _ = next(islice(dry_run_phases(config, tasks), position, None))
    rule = config.optimizer.rule if plan.sharp_steps else Plain()
    pixels = phase_pixel_passes(plan, rule, tasks.input_format)
    step = step_bytes(
        config, rule, learner, runnable_phase(learner, phase), tasks.input_format, pixels
    )
    images = sum(tasks.task_images) * image_bytes(tasks.input_format)
    if images > MAX_BYTES_IN_MEMORY or getattr(config.dataset, "stream", False) is True:
        images = 0  # They are read as they are needed.
    return step + checkpoint_bytes(learner) + images
