"""What a sweep will cost, and how much of it is shared."""

from collections import Counter
from pathlib import Path

from tqdm import tqdm

from ...analysis.sizes import checkpoint_bytes
from ...models import Fit, Learner, Phase
from ...optimizers import Rule
from ...optimizers.rule import Plain
from ...utils.data import TaskOptions
from ...utils.data.image_files import InputFormat
from ...utils.errors import InputError
from ...utils.files import digest
from ...utils.logs import log
from ..config import Config, without
from ..training.device.compilation import phase_pixel_passes
from ..training.device.setup import keep_freed_memory
from ..training.plan import (
    Inspector,
    PlannedPhase,
    declared_phases,
    dry_run_phases,
    plan_tasks,
    plan_warnings,
    schedule_phases,
)
from ..training.sharing import phase_keys
from .cell import Cell
from .trial_steps import count_operations, runnable_phase, seconds_per_operation, step_variants


def structure(config: Config) -> str:
    """Return what is the same for runs that differ only in optimizer and seed."""
    return digest([without(config.identity(), "optimizer"), config.values().get("data_path")])


def planned(
    cells: list[Cell], data_dir: Path, inspect: Inspector | None = None
) -> list[list[PlannedPhase]]:
    """Plan every run, building each learner once for all its optimizers and seeds."""
    declared: dict[str, list[PlannedPhase]] = {}
    plans, warnings = [], set()
    keep_freed_memory()
    for cell in tqdm(cells, "Planning", leave=False, disable=None):
        key = structure(cell.config)
        try:
            if key not in declared:
                task_plan = plan_tasks(cell.config, data_dir)
                declared[key] = declared_phases(cell.config, task_plan, inspect)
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

    def __init__(self, data_dir: Path, timed: bool, threads: int | None = None) -> None:
        self._data_dir, self._timed, self._threads = data_dir, timed, threads
        #: For each `structure`, the bytes of the learner's state in each phase.
        self.state_bytes: dict[str, list[int]] = {}
        self._operations: dict[str, list[tuple[float, float]]] = {}
        self._counts: dict[str, tuple[float, float]] = {}
        self._paces: dict[str, float] = {}

    def costs(self, cells: list[Cell], plans: list[list[PlannedPhase]]) -> list[list[float]]:
        shown = tqdm(cells, "Costing", leave=False, disable=None)
        return [self._run_cost(cell.config, plan) for cell, plan in zip(shown, plans, strict=True)]

    def _run_cost(self, config: Config, plan: list[PlannedPhase]) -> list[float]:
        key, rule, costs = structure(config), config.optimizer.rule, []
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

    def gradient_operations(self, config: Config) -> list[float]:
        """Return those for one image in each phase of a run that has been costed."""
        return [gradient for _, gradient in self._operations[structure(config)]]

    def inspect(
        self, config: Config, learner: Learner, phase: Phase | Fit, input_format: InputFormat
    ) -> None:
        """Measure a phase as it is planned. Those that differ only in their head count once."""
        method = without(config.identity(), "optimizer", "dataset", *TaskOptions.model_fields)
        kind = digest([method, str(input_format), phase.name, len(list(learner.modules()))])
        if kind not in self._counts:
            self._counts[kind] = count_operations(learner, phase, input_format)
        key = structure(config)
        self._operations.setdefault(key, []).append(self._counts[kind])
        self.state_bytes.setdefault(key, []).append(checkpoint_bytes(learner))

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
                [len(steps) for steps in step_variants(rule)],
            ]
        )
        if key not in self._paces:
            learner, phase, _ = next(dry_run_phases(config, task_plan))
            longest = max(phase_pixel_passes(p, rule, task_plan.input_format) for p in plan)
            timed = runnable_phase(learner, phase)
            self._paces[key] = seconds_per_operation(
                config, rule, learner, timed, task_plan.input_format, longest, self._threads
            )
        return self._paces[key]
