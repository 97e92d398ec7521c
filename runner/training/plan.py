"""The phases of a run, worked out before any image is read."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from ...analysis.learners import matching_parameters, own_phase
from ...analysis.sizes import affordable_images, image_bytes
from ...convs import Backbone, LinearHead
from ...models.core.base import Learner
from ...models.core.freezing import is_frozen
from ...models.core.network import Network
from ...models.core.phase import Fit, Phase, Schedule, SinglePass
from ...models.core.state import begin_task
from ...optimizers import Passes
from ...utils.data import Task
from ...utils.data.image_files import InputFormat
from ...utils.data.scenario import Layout
from ...utils.errors import FladError, InputError, explained, located, suggestion
from ...utils.files import read_json
from ...utils.modes import undisturbed
from ...utils.options import changed_values, scale_half_up
from ...utils.registry import is_built_in
from ...utils.seeding import private_randomness
from ..config import Config
from ..config.backbones import backbone_source
from ..store.folder import RunFolder
from ..store.progress import PhaseProgress

CPU = torch.device("cpu")
Inspector = Callable[[Config, Learner, Phase | Fit, InputFormat], None]
_NO_STEPS = Schedule(0, 0.0, 0.0, 1)
_ESTIMATES = ("expected_images", "relative_cost")


@dataclass(frozen=True)
class PlannedPhase:
    """A phase as this config runs it. `images` is an estimate until the phase starts."""

    task: int
    name: str
    images: int
    #: That of a `Fit` has no epoch.
    schedule: Schedule = _NO_STEPS
    #: The shares of the phase between which the rule runs.
    window: tuple[float, float] = (0, 0)
    #: Plain cross-entropy on a new, ordinary network: the same for any learner.
    ordinary_start: bool = False
    #: Whether its loss needs each batch in one piece.
    whole_batch: bool = False
    #: Whether BatchNorm trains in it, so that cutting a batch changes the result.
    batch_statistics: bool = False
    #: Whether feature vectors stand in for its images.
    on_features: bool = False
    #: Whether those are drawn anew for each epoch, so that none comes twice.
    redraws: bool = False
    trains_backbone: bool = False
    #: Whether it trains a network that is not the one that predicts.
    aside: bool = False

    @property
    def fit(self) -> bool:
        return not self.schedule.epochs

    @property
    def steps(self) -> int:
        return self.schedule.first_step(self.schedule.epochs, self.images)

    @cached_property
    def sharp_steps(self) -> range:
        """The steps that follow the rule. They are whole epochs, unless those are too coarse."""
        schedule, steps, (first, last) = self.schedule, self.steps, self.window
        epochs = [scale_half_up(schedule.epochs, share) for share in self.window]
        if first == last or (
            epochs[0] < epochs[1] and schedule.epochs <= steps and not schedule.by_step
        ):
            return range(*(schedule.first_step(epoch, self.images) for epoch in epochs))
        start = min(scale_half_up(steps, first), steps - 1)
        return range(start, max(scale_half_up(steps, last), start + 1))

    @property
    def sharp_epochs(self) -> range:
        """The epochs in which those steps lie."""
        if not (sharp := self.sharp_steps) or len(sharp) == self.steps:
            return range(self.schedule.epochs if sharp else 0)
        starts = [self.schedule.first_step(e, self.images) for e in range(self.schedule.epochs)]
        return range(bisect_right(starts, sharp.start) - 1, bisect_left(starts, sharp.stop))

    def sharp_before(self, step: int) -> int:
        return max(0, min(step, self.sharp_steps.stop) - self.sharp_steps.start)

    def passes_before(self, step: int, rule: Passes) -> Passes:
        """Estimate the work up to this step."""
        sharp = self.sharp_before(step)
        return Passes(step - sharp + sharp * rule.gradients, sharp * rule.hessian_products)

    def work(self, rule: Passes, step: int | None = None) -> float:
        """Estimate the images that pass through the backbone, up to this step or in all."""
        if self.fit:
            return self.images / 3  # It needs no backward pass.
        passes = self.passes_before(self.steps if step is None else step, rule).cost
        # Without the backbone, a step is nearly free.
        return (
            passes * min(self.schedule.batch_size, self.images) * (0.002 if self.on_features else 1)
        )

    def record(self, current: PhaseProgress) -> dict[str, Any]:
        """Return the entry in the results. One that took steps adds its optimizer and passes."""
        return {
            "task": self.task,
            "name": self.name,
            "optimizer": None,
            "epochs": self.schedule.epochs,
            "sharp_epochs": len(self.sharp_epochs),
            "images": self.images,
            "steps": self.steps,
            **dict.fromkeys(
                ("rule_steps", "forward_passes", "backward_passes", "hessian_products"), 0
            ),
            "final_loss": current.last_loss if self.steps else None,
            "seconds": round(current.seconds, 3),
            "processor_seconds": current.processor_seconds and round(current.processor_seconds, 3),
            "peak_memory_bytes": current.peak_memory_bytes,
            **dict.fromkeys(("compiled", "cuda_graph", "shared"), False),
        } | ({"final_terms": current.last_terms} if current.last_terms else {})


@dataclass(frozen=True)
class TaskPlan:
    """What a learner does on a data set, whichever optimizer and seed it gets."""

    tasks: list[Task]
    input_format: InputFormat
    task_images: list[int]
    first_task: int


def new_learner(
    config: Config,
    input_format: InputFormat,
    layout: Layout | None = None,
    pretrained: bool = True,
    tasks: Sequence[Task] = (),
) -> Learner:
    """Create the learner. Without `pretrained`, it fetches no weights until it is restored."""
    mean, std = (layout.mean, layout.std) if layout else ([0.0], [1.0])
    source = partial(backbone_source, config.settings, input_format, mean, std)
    options, tasks = config.options, layout.tasks if layout else tasks
    if (budget := config.settings.memory_bytes) and tasks and options.memory_keys(0):
        most = options.model_copy(update=options.memory_keys(budget // image_bytes(input_format)))
        images = affordable_images(budget, config.learner(most, source(False)), tasks, input_format)
        options = options.model_copy(update=options.memory_keys(images))
    return config.learner(options, source(pretrained))


def earlier_layout(config: Config) -> Layout:
    """Return the layout of the run that an extension goes on from.

    An extension learns the user's photographs, so it turns images upright, as `predict` does.
    """
    layout = RunFolder(Path(str(config.machine.continues))).layout()
    return replace(layout, input_format=replace(layout.input_format, as_stored=False))


def added_classes(config: Config, earlier: Layout, data_dir: Path) -> tuple[list[str], list[str]]:
    """Return the new classes of an extension, and the known ones that it has more images of."""
    names, known = config.dataset.class_names(data_dir), set(earlier.class_names)
    chosen = [names[number] for number in config.split.order(names, config.seed)]
    return [n for n in chosen if n not in known], [n for n in chosen if n in known]


def extended_tasks(config: Config, earlier: Layout, data_dir: Path) -> list[Task]:
    """Return all tasks of an extension. The known classes' images come with its first own one."""
    new, revisited = added_classes(config, earlier, data_dir)
    sizes = config.split.model_copy(update={"class_order": None, "max_classes": None})
    tasks, first = list(earlier.tasks), earlier.tasks[-1].total
    ends = [first + task.total for task in sizes.tasks(len(new))] if new else [first]
    again, count = sorted(map(earlier.class_names.index, revisited)), len(tasks) + len(ends)
    for known, total in pairwise([first, *ends]):
        labels, again = (*again, *range(known, total)), []
        tasks.append(Task(len(tasks), known, total, labels, 0, ends[-1], count))
    return tasks


def plan_tasks(config: Config, data_dir: Path) -> TaskPlan:
    shape, split = config.dataset.shape(data_dir), config.split
    input_format = config.dataset.input_format(data_dir)
    if config.machine.continues:
        parent = earlier_layout(config)
        tasks = extended_tasks(config, parent, data_dir)
        first, input_format = len(parent.tasks), parent.input_format
    elif config.dataset.has_domains:
        names, domains = config.dataset.class_names(data_dir), config.dataset.domains(data_dir)
        tasks, first = split.by_domain(names, domains)[0], 0
    else:
        tasks, first = split.tasks(shape.classes), 0
    for key in ("mean", "std"):
        if len(getattr(config.dataset, key) or [0]) not in (1, input_format.channels):
            raise InputError(
                f"{key}: must have one value, or one for each of {input_format.channels} channels."
            )
    images = split.expected_images(shape.train_size / shape.classes, tasks, config.seed, first)
    return TaskPlan(tasks, input_format, images, first)


def dry_run_phases(
    config: Config, task_plan: TaskPlan
) -> Iterator[tuple[Learner, Phase | Fit, int]]:
    """Grow an untrained learner through all tasks, yielding each phase and its image count."""
    with _dry_run(config, 0):
        learner = new_learner(
            config, task_plan.input_format, pretrained=False, tasks=task_plan.tasks
        )
    for task in task_plan.tasks:
        with _dry_run(config, task.index):
            begin_task(learner, task, CPU)
            phases = learner.phases()
            usual = learner.expected_images(task_plan.task_images[: task.index + 1])
        for phase in phases if task.index >= task_plan.first_task else ():
            yield learner, phase, getattr(phase, "expected_images", None) or usual


@contextmanager
def _dry_run(config: Config, task: int) -> Iterator[None]:
    pair = f"{config.settings.model_name} with {config.settings.convnet_type}"
    try:
        with private_randomness(CPU):
            yield
    except InputError as error:
        raise InputError(f"{pair}: {error}") from None
    except Exception as error:
        if isinstance(error, FladError) or explained(error):
            raise
        raise InputError(
            f"{pair} failed in the dry run of task {task}: {located(error)}. Before training, "
            "before_task, grow and phases run for every task without any data, to plan the run. "
            "A checkpoint is opened in the same way. So they cannot rely on what training or "
            "after_task leaves behind: give such attributes a first value in task 0."
        ) from error


def declared_phases(
    config: Config, task_plan: TaskPlan, inspect: Inspector | None = None
) -> list[PlannedPhase]:
    """Return the phases as the learner declares them, before `schedule_phases`.

    `inspect` sees each of them too, while the learner has that task's size.
    """
    phases: list[PlannedPhase] = []
    tracking = config.settings.track_flatness
    for learner, phase, images in dry_run_phases(config, task_plan):
        planned = PlannedPhase(learner.task.index, phase.name, images)
        steps = isinstance(phase, Phase) and _with_steps(planned, learner, phase, not phases)
        phases.append(steps or planned)
        if tracking and (tracking.loss != "learner" or own_phase(learner)):
            matching_parameters(learner, tracking)
        if inspect:
            inspect(config, learner, phase, task_plan.input_format)
    if tracking and tracking.loss == "learner" and all(phase.fit for phase in phases):
        name = config.settings.model_name
        raise InputError(f"track_flatness.loss: {name} trains on no loss here.")
    return phases


def _with_steps(planned: PlannedPhase, learner: Learner, phase: Phase, first: bool) -> PlannedPhase:
    trained, model = {*phase.parameters()}, phase.model
    if not trained or not trained <= {*model.parameters()} & {*learner.parameters()}:
        raise InputError(
            f"{type(learner).__name__}, phase {phase.name}: it must train something, and only "
            "parameters of its model, which must be part of the learner."
        )
    plain = Phase(phase.name, phase.schedule, model)
    ordinary = (
        first
        and learner.task.index == 0
        and all(
            getattr(phase, f.name) == getattr(plain, f.name) or f.name in _ESTIMATES
            for f in fields(Phase)
        )
        and type(model) is Network
        and type(model.head) is LinearHead
        and not model.class_outputs
        and not any(map(is_frozen, model.parameters()))
        and is_built_in(type(model.backbone))
    )
    shown = learner.network in model.modules() or trained <= {*learner.network.parameters()}
    return replace(
        planned,
        schedule=phase.schedule,
        ordinary_start=ordinary,
        whole_batch=phase.whole_batch,
        batch_statistics=_has_batch_statistics(learner, phase),
        on_features=bool(phase.features),
        redraws=phase.redraw,
        trains_backbone=_trains_backbone(phase),
        aside=not shown,
    )


def _trains_backbone(phase: Phase) -> bool:
    inside = {p for m in phase.model.modules() if isinstance(m, Backbone) for p in m.parameters()}
    return not inside.isdisjoint(phase.parameters())


def _has_batch_statistics(learner: Learner, phase: Phase) -> bool:
    with undisturbed(learner):
        phase.enter(learner)
        return any(m.training and hasattr(m, "running_var") for m in phase.model.modules())


def schedule_phases(config: Config, declared: list[PlannedPhase]) -> list[PlannedPhase]:
    """Apply `steps`, `epoch_scale`, `single_pass` and the optimizer's settings."""
    steps, apply_to = config.settings.steps, config.optimizer.options.apply_to
    names = {phase.name for phase in declared if not phase.fit}
    # A run of one task, or an extension, does not meet all of its learner's phases.
    lenient = {"initial", *config.learner.cflat_phases}
    if config.machine.continues:
        earlier = read_json(Path(config.machine.continues) / "results.json")
        lenient |= {phase["name"] for phase in earlier["phases"]}
    for key, chosen in (("steps", steps), ("optimizer.apply_to", apply_to)):
        for name in set(chosen) - names - lenient if isinstance(chosen, list | dict) else ():
            hint = suggestion(name, names) or f"It has: {', '.join(sorted(names))}."
            raise InputError(f"{key}: this run has no phase {name!r} that trains. {hint}")
    planned = []
    for phase in declared:
        if phase.fit:
            planned.append(phase)
            continue
        if phase.whole_batch and config.settings.accumulate > 1:
            raise InputError(
                f"accumulate: the loss of {config.settings.model_name}'s phase {phase.name} "
                "couples the images of a batch, so it cannot be split into micro-batches. Leave "
                "the key out, and lower batch_size if memory is short."
            )
        count = steps.get(phase.name) if isinstance(steps, dict) else steps
        schedule = replace(phase.schedule, steps=count or phase.schedule.steps)
        schedule = config.optimizer.adjust(schedule)
        if config.settings.single_pass and not phase.redraws:
            schedule = SinglePass.of(schedule)
        elif not config.settings.single_pass:
            schedule = schedule.scaled(config.settings.epoch_scale)
        window = config.optimizer.window(phase.task, phase.name)
        planned.append(replace(phase, schedule=schedule, window=window))
    return planned


def plan_run(config: Config, data_dir: Path) -> list[PlannedPhase]:
    """Return the run's phases, or refuse a combination that cannot work."""
    return schedule_phases(config, declared_phases(config, plan_tasks(config, data_dir)))


def plan_warnings(config: Config, plan: list[PlannedPhase]) -> list[str]:
    options, warnings = config.optimizer.options, list(config.notes)
    trained = [phase for phase in plan if not phase.fit]
    applied = [phase for phase in trained if config.optimizer.applies(phase.task, phase.name)]
    if not config.optimizer.is_plain:
        warnings += _idle_rule(config, plan, trained, applied)
    for phase in trained:
        if phase.schedule.warmup >= phase.schedule.epochs:
            warnings.append(f"optimizer.warmup_epochs takes up the whole of phase {phase.name}.")
    passes = [phase for phase in trained if isinstance(phase.schedule, SinglePass)]
    warnings += _idle_lengths(config, [phase.schedule for phase in passes])
    for first, second in pairwise(passes):
        if first.task == second.task:
            names = f"phases {first.name} and {second.name}"
            warnings.append(f"single_pass: the {names} make one pass each, so images can return.")
    for phase in applied if 0 < options.transition < 1 else ():
        if len(phase.sharp_steps) == phase.steps:
            warnings.append(
                f"optimizer.transition {options.transition} leaves {options.base} no epoch of the "
                f"{phase.schedule.epochs} in phase {phase.name}."
            )
    return list(dict.fromkeys(warnings))


def _idle_lengths(config: Config, schedules: Sequence[Schedule]) -> Iterator[str]:
    """Name the numbers of epochs that were given in vain, because a single pass replaces them."""
    passes = [schedule for schedule in schedules if isinstance(schedule, SinglePass)]
    for key, value in changed_values(config.options, config.settings.recipe).items():
        own = [each for each in passes if "epoch" in key and each.usual.epochs == value]
        if own and all(each.ignores_epochs for each in own):
            yield f"{key} changes neither the length nor the rates of a single pass."


def _idle_rule(
    config: Config,
    plan: list[PlannedPhase],
    trained: list[PlannedPhase],
    applied: list[PlannedPhase],
) -> list[str]:
    """Say why the rule has nothing to act on, in all tasks or in the later ones."""
    options, learner = config.optimizer.options, config.settings.model_name
    if not trained:
        return [f"{options.name} has nothing to act on: {learner} takes no gradient step here."]
    if not applied:
        return [f"optimizer.apply_to leaves {options.name} no phase: all use {options.base}."]
    if (last := trained[-1].task) < plan[-1].task:
        return [f"{options.name} acts up to task {last} only: later, {learner} takes no step."]
    return []
