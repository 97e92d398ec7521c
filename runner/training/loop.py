"""The training loop: tasks and their phases. It names no learner and no rule."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...analysis.sizes import sizes
from ...models.core.phase import Fit, Phase
from ...models.core.state import structure
from ...models.core.task_data import TaskData
from ...utils.data.task_samples import union
from ...utils.errors import InputError
from ...utils.logs import log
from ..store.progress import PhaseProgress
from .context import RunContext
from .evaluation import task_record
from .hessian_check import require_hessian_products
from .loader import phase_loader
from .phase_trainer import PhaseTrainer
from .plan import PlannedPhase
from .rule_state import forgetting_replaced
from .untrained import require_unchanged_flags, warning_of_untrained

Record = dict[str, Any]


@dataclass(frozen=True)
class ReadyPhase:
    """A phase whose images are chosen. `train` takes it to its end, and returns its record.

    For a phase with steps, that is `PhaseTrainer.train`.
    """

    train: Callable[[], Record]
    rows: Tensor
    model: nn.Module | None = None


def train_phase(phase: ReadyPhase) -> Record:
    return phase.train()


def train(run: RunContext, complete: Callable[[ReadyPhase], Record] = train_phase) -> None:
    """Take a learner from wherever the run's progress stands to the end of the last task.

    A sweep passes its own `complete`, which may load a phase that another run has trained.
    """
    learners, progress, scenario = run.learners, run.progress, run.scenario
    require_hessian_products(run.config, run.plan, scenario.layout.input_format, run.device)
    for task in scenario.layout.tasks[progress.task :]:
        if not progress.within_task:
            run.seed("grow")
            with forgetting_replaced(run.learner, progress.rule_states):
                learners.begin(task)
            run.notify(lambda observer: observer.task_started(run.view))
        data = TaskData(scenario.train[task.index], union(scenario.train[: task.index + 1]))
        modules = structure(run.learner)
        for phase in (phases := learners.phases())[progress.phase :]:
            run.memory.restart()
            if isinstance(phase, Fit):
                record = complete(ReadyPhase(partial(_fit, run, phase, data), data.new.rows))
            else:
                watched = warning_of_untrained(phase, run.learner, phases)
                record = complete(_prepare(run, watched, data))
                if phase.after:
                    run.call("after phase", phase.after)
            progress.phases.append(record)
            progress.phase, progress.current = progress.phase + 1, PhaseProgress()
        run.call("after", learners.after_task, data)
        run.call("remember", learners.remember, data)
        if structure(run.learner) != modules:
            raise InputError(
                f"{type(run.learner).__name__} changed its modules outside before_task, "
                "so its checkpoints could not be opened."
            )
        require_unchanged_flags(run.learner, phases)
        record = task_record(learners.evaluated, scenario, run.features)
        size = sizes(run.learner, phases, record["kept_images"], scenario.layout.input_format)
        progress.tasks.append(record | {"sizes": size})
        run.notify(lambda observer: observer.task_finished(run.view, progress.tasks[-1]))
        progress.task, progress.phase, progress.task_steps = task.index + 1, 0, 0
        run.save()


def _fit(run: RunContext, phase: Fit, data: TaskData) -> Record:
    plan, started = _planned(run, phase.name, len(data.new)), run.clocks()
    log.info("Task %d %s: %d images", plan.task, plan.name, plan.images)
    run.call("fit", phase.compute, data)
    run.charge(started)
    return plan.record(run.progress.current)


def _prepare(run: RunContext, phase: Phase, data: TaskData) -> ReadyPhase:
    phase = replace(phase, schedule=_planned(run, phase.name, 1).schedule)
    loader = phase_loader(run, phase, data)
    plan, evaluated = _planned(run, phase.name, len(loader.samples)), run.learners.copies(phase)[-1]
    run.notify(lambda observer: observer.phase_started(run.view, evaluated, plan))
    phase.enter(run.learner)  # A phase that is loaded leaves the same gradient flags.
    return ReadyPhase(
        lambda: PhaseTrainer(run, loader, plan).train(), loader.samples.rows, phase.model
    )


def _planned(run: RunContext, name: str, images: int) -> PlannedPhase:
    plan = replace(run.plan[run.position], images=images)
    if not images or plan.name != name:
        raise InputError(f"Phase {name} of task {plan.task} has no images, or was not planned.")
    return plan
