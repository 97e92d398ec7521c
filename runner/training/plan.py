"""The phases of a run, worked out before any image is read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ...analysis.learners import matching_parameters, measurable_phase
from ...convs import Backbone, LinearHead
from ...models import Learner, Network, Phase, Schedule
from ...models.core.state import begin_task
from ...optimizers import Passes
from ...utils.data import Task
from ...utils.data.image_files import Framing
from ...utils.data.scenario import Layout
from ...utils.errors import InputError, suggestion
from ...utils.files import read_json
from ...utils.modes import undisturbed
from ...utils.seeding import private_randomness
from ..config import Config
from ..config.backbones import backbone_source

CPU = torch.device("cpu")


@dataclass(frozen=True)
class PlannedPhase:
    """A phase as this config runs it. `images` is an estimate until the phase starts."""

    task: int
    name: str
    schedule: Schedule
    sharp_epochs: range
    images: int
    #: Plain cross-entropy on a new, ordinary network: the same for any learner.
    ordinary_start: bool
    #: Whether it computes its result directly, and takes no step.
    fit: bool = False
    #: Whether its loss needs each batch in one piece.
    whole_batch: bool = False
    #: Whether BatchNorm trains in it, so that cutting a batch changes the result.
    batch_statistics: bool = False
    #: Whether feature vectors stand in for its images.
    on_features: bool = False
    trains_backbone: bool = False

    def passes(self, rule: Passes) -> Passes:
        """Estimate the work of the whole phase."""
        return self.passes_before(self.steps, rule)

    def passes_before(self, step: int, rule: Passes) -> Passes:
        sharp = self.sharp_steps_before(step)
        return Passes(step - sharp + sharp * rule.gradients, sharp * rule.hessian_products)

    def sharp_steps_before(self, step: int) -> int:
        first, epochs = self.schedule.first_step, self.sharp_epochs
        return max(0, min(step, first(epochs.stop, self.images)) - first(epochs.start, self.images))

    @property
    def steps(self) -> int:
        return self.schedule.first_step(self.schedule.epochs, self.images)


@dataclass(frozen=True)
class Outline:
    """What a learner does on a data set, whichever optimizer and seed it gets."""

    tasks: list[Task]
    framing: Framing
    task_images: list[int]
    first_task: int


def new_learner(
    config: Config, framing: Framing, layout: Layout | None = None, pretrained: bool = True
) -> Learner:
    """Create the learner. Without `pretrained`, it fetches no weights until it is restored."""
    mean, std = (layout.mean, layout.std) if layout else ([0.0], [1.0])
    source = backbone_source(config.settings, framing, mean, std, pretrained)
    return config.learner(config.options, source)


def earlier_layout(config: Config) -> Layout:
    """Return the layout of the run that an extension goes on from."""
    return Layout.from_json(read_json(Path(str(config.machine.continues)) / "run.json")["layout"])


def added_classes(config: Config, earlier: Layout, data_dir: Path) -> tuple[list[str], list[str]]:
    """Return the new classes of an extension, and the known ones that it has more images of."""
    names, known = config.dataset.class_names(data_dir), set(earlier.class_names)
    chosen = [names[number] for number in config.split.order(names, config.seed)]
    return [n for n in chosen if n not in known], [n for n in chosen if n in known]


def extended_tasks(config: Config, earlier: Layout, data_dir: Path) -> list[Task]:
    """Return all tasks of an extension. The known classes' images come with its first own one."""
    new, revisited = added_classes(config, earlier, data_dir)
    sizes = config.split.model_copy(update={"class_order": None, "max_classes": None})
    tasks = earlier.tasks_followed_by(sizes.tasks(len(new)) if new else [Task(0, 0, 0)])
    first = len(earlier.tasks)
    tasks[first] = replace(tasks[first], revisited=len(revisited))
    return tasks


def outline(config: Config, data_dir: Path) -> Outline:
    shape, split = config.dataset.shape(data_dir), config.split
    framing = config.dataset.framing(data_dir)
    if config.machine.continues:
        parent = earlier_layout(config)
        tasks = extended_tasks(config, parent, data_dir)
        first, framing = len(parent.tasks), parent.framing
    else:
        tasks, first = split.tasks(shape.classes, config.dataset.domains()), 0
    for key in ("mean", "std"):
        if len(getattr(config.dataset, key) or [0]) not in (1, framing.channels):
            raise InputError(
                f"{key}: must have one value, or one for each of {framing.channels} channels."
            )
    images = split.expected_images(shape.train_size / shape.classes, tasks, config.seed, first)
    return Outline(tasks, framing, images, first)


def rehearse(config: Config, sketch: Outline) -> Iterator[tuple[Learner, Phase, int]]:
    """Grow an untrained learner through all tasks, yielding each phase and its image count."""
    learner = new_learner(config, sketch.framing, pretrained=False)
    for task in sketch.tasks:
        try:
            with private_randomness(CPU):
                begin_task(learner, task, CPU)
                phases = learner.phases()
        except InputError as error:
            pair = f"{config.settings.model_name} with {config.settings.convnet_type}"
            raise InputError(f"{pair}: {error}") from None
        for phase in phases if task.index >= sketch.first_task else ():
            _check_phase(learner, phase)
            images = phase.expected_images or learner.expected_images(
                sketch.task_images[: task.index + 1]
            )
            yield learner, phase, images
        if config.settings.track_flatness:
            matching_parameters(learner, config.settings.track_flatness.parameters)
            if config.settings.track_flatness.loss == "learner":
                measurable_phase(learner)


def _check_phase(learner: Learner, phase: Phase) -> None:
    if phase.compute:
        return
    trained = {p for group in phase.parameter_groups() for p in group["params"]}
    if not trained or not trained <= {*phase.model.parameters()} & {*learner.parameters()}:
        raise InputError(
            f"{type(learner).__name__}, phase {phase.name}: it must train something, and only "
            "parameters of its model, which must be part of the learner."
        )


def declared_phases(config: Config, sketch: Outline) -> list[PlannedPhase]:
    """Return the phases as the learner declares them, before `schedule_phases`."""
    phases: list[PlannedPhase] = []
    for learner, phase, images in rehearse(config, sketch):
        ordinary = (
            not phases
            and learner.task.index == 0
            and type(phase.model) is Network
            and type(phase.model.head) is LinearHead
            and phase.train_mode
            and not (phase.loss or phase.frozen or phase.groups or phase.gradient_masks)
            and not (phase.constants or phase.samples or phase.features or phase.has_hooks)
            and not (phase.augmentations or phase.model.class_outputs or phase.whole_batch)
            and type(phase.model.backbone).__module__.startswith("flad.convs.")
        )
        kind = phase.compute is not None, phase.whole_batch, _has_batch_statistics(learner, phase)
        phases.append(
            PlannedPhase(
                learner.task.index,
                phase.name,
                phase.schedule,
                range(0),
                images,
                ordinary,
                *kind,
                bool(phase.features),
                _trains_backbone(phase),
            )
        )
    return phases


def _trains_backbone(phase: Phase) -> bool:
    inside = {p for m in phase.model.modules() if isinstance(m, Backbone) for p in m.parameters()}
    return any(p in inside for group in phase.parameter_groups() for p in group["params"])


def _has_batch_statistics(learner: Learner, phase: Phase) -> bool:
    with undisturbed(learner):
        phase.enter(learner)
        return any(m.training and hasattr(m, "running_var") for m in phase.model.modules())


def schedule_phases(config: Config, declared: list[PlannedPhase]) -> list[PlannedPhase]:
    """Apply `steps`, `epoch_scale` and the optimizer's settings."""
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
                "couples the images of a batch, so it cannot be taken in shares. Leave the key "
                "out, and lower batch_size if memory is short."
            )
        count = steps.get(phase.name) if isinstance(steps, dict) else steps
        schedule = replace(phase.schedule, steps=count or phase.schedule.steps)
        schedule = config.optimizer.adjust(schedule).scaled(config.settings.epoch_scale)
        sharp = config.optimizer.sharp_epochs(phase.task, phase.name, schedule.epochs)
        planned.append(replace(phase, schedule=schedule, sharp_epochs=sharp))
    return planned


def plan_run(config: Config, data_dir: Path) -> list[PlannedPhase]:
    """Return the run's phases, or refuse a combination that cannot work."""
    return schedule_phases(config, declared_phases(config, outline(config, data_dir)))


def plan_warnings(config: Config, plan: list[PlannedPhase]) -> list[str]:
    options, warnings = config.optimizer.options, list(config.notes)
    trained = [phase for phase in plan if not phase.fit]
    applied = [phase for phase in trained if config.optimizer.applies(phase.task, phase.name)]
    if not config.optimizer.is_plain:
        warnings += _idle_rule(config, plan, trained, applied)
    for phase in trained:
        if phase.schedule.warmup >= phase.schedule.epochs:
            warnings.append(f"optimizer.warmup_epochs takes up the whole of phase {phase.name}.")
    for phase in applied if 0 < options.transition < 1 else ():
        if len(phase.sharp_epochs) in (0, phase.schedule.epochs):
            idle = options.base if phase.sharp_epochs else options.name
            warnings.append(
                f"optimizer.transition {options.transition} leaves {idle} no epoch of the "
                f"{phase.schedule.epochs} in phase {phase.name}."
            )
    return list(dict.fromkeys(warnings))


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
        return [
            f"{options.name} acts up to task {last} only: later, {learner} takes no gradient step."
        ]
    return []
