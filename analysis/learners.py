"""Applying the measures to a learner."""

from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from ..convs import FrozenBackbone
from ..models.core.base import Learner
from ..models.core.exemplars import ExemplarLearner
from ..models.core.phase import Phase, Schedule
from ..models.core.smoothing import LabelSmoothing
from ..models.core.state import put_back
from ..models.core.step import StepContext, training
from ..models.core.task_data import TaskData
from ..optimizers import Derivatives, ParameterSpace
from ..utils.data.samples import Batch, Samples
from ..utils.data.task_samples import Scenario, union
from ..utils.errors import InputError, suggestion
from ..utils.modes import undisturbed
from ..utils.seeding import seed_globally
from .noise import noise_trace, noise_trace_along
from .objective import Objective
from .options import MeasureOptions
from .sharpness_measures import sharpness
from .spectrum import Eigenpairs, hessian_trace, spectral_density, top_eigenpairs

#: Graphs are kept between Hessian products up to about this many stored activations.
_ACTIVATION_BUDGET = 4e8


def choose_samples(learner: Learner, scenario: Scenario, options: MeasureOptions) -> Samples | None:
    """Return the images to measure on, or None if there are none yet."""
    by_task, task = getattr(scenario, options.split), learner.task.index
    if options.data == "exemplars":
        if options.split == "test" or not isinstance(learner, ExemplarLearner):
            raise InputError('data: "exemplars" needs a learner with a memory, and split "train".')
        parts = [by_task[0].source.select(rows) for rows in learner.exemplars]
    else:
        parts = by_task[task if options.data == "new" else 0 : task + (options.data != "old")]
    if parts and options.loss == "learner":  # It may be defined only for the classes it trains on.
        data = TaskData(scenario.train[task], union(scenario.train[: task + 1]))
        with undisturbed(learner):
            trained = learner.training_samples(data).labels
        parts = [*filter(None, (part[torch.isin(part.labels, trained)] for part in parts))]
    return union(parts).subset(options.samples, "analysis", options.seed) if parts else None


def own_phase(learner: Learner) -> Phase | None:
    """Return the task's first phase on the learner's network, or else its first with steps."""
    phases = [phase for phase in learner.phases() if isinstance(phase, Phase)]
    return min(phases, key=lambda phase: phase.model is not learner.network, default=None)


def _measured_phase(learner: Learner, options: MeasureOptions) -> Phase:
    if options.loss != "learner":
        return Phase("analysis", Schedule(1, 0, 0, 1), learner.network)
    if phase := own_phase(learner):
        return phase
    raise InputError(
        f"loss: in task {learner.task.index}, {type(learner).__name__} takes no gradient step, so "
        "it has no loss of its own. Choose an earlier task, or measure the cross-entropy."
    )


def matching_parameters(learner: Learner, options: MeasureOptions) -> dict[str, Tensor]:
    """Name the chosen parameters as the network does, or else as the learner does."""
    phase, patterns = _measured_phase(learner, options), options.parameters
    names = {p: n for owner in (learner, learner.network) for n, p in owner.named_parameters()}
    named: dict[str, Tensor] = {names[p]: p for p in phase.model.parameters()}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in named):
            hint = suggestion(pattern, named) or f"The names look like {max(named, default='')}."
            raise InputError(f"parameters: {pattern!r} matches nothing. {hint}")
    trained = {*phase.parameters()} if options.loss == "learner" else {*named.values()}
    wanted = (n for n in named if any(fnmatchcase(n, pattern) for pattern in patterns or ["*"]))
    return {name: named[name] for name in wanted if named[name] in trained}


def _batches(
    learner: Learner, phase: Phase, scenario: Scenario, samples: Samples, options: MeasureOptions
) -> list[Batch]:
    """Return the batches as the phase's loss would get them in its last epoch, unaugmented."""
    size, train = options.batch_size or learner.options.batch_size, scenario.train
    data = TaskData(train[learner.task.index], union(train[: learner.task.index + 1]))
    if phase.features:
        vectors, labels = phase.features(data)
        chosen = torch.randperm(len(labels))[: options.samples].split(size)
        return [phase.prepare(Batch(vectors[i], labels[i].to(vectors.device))) for i in chosen]
    batches, epochs = [], phase.schedule.epochs
    for rows, batch in zip(samples.rows.split(size), samples.batches(size), strict=True):

        def load(wanted: Tensor, fixed: bool, rows: Tensor = rows, batch: Batch = batch) -> Batch:
            return batch if wanted is rows else next(data.select(wanted).batches(len(wanted)))

        if phase.before_step:
            step = StepContext(data, rows, epochs - 1, epochs, 0, phase.parameters(), load)
            step.batch = batch
            batch = batch._replace(constants=phase.before_step(step))
        batches.append(phase.prepare(batch))
    return batches


def learner_objective(
    learner: Learner,
    scenario: Scenario,
    samples: Samples,
    options: MeasureOptions,
    label_smoothing: float,
) -> tuple[Objective, list[str]]:
    """Return the chosen loss, and the names of the chosen parameters that it depends on."""
    phase, named = _measured_phase(learner, options), matching_parameters(learner, options)
    train_mode = options.batchnorm == "train"
    if train_mode and any(isinstance(module, FrozenBackbone) for module in learner.modules()):
        raise InputError('batchnorm: a frozen backbone has no "train" mode.')
    smooths = label_smoothing and options.loss == "learner"

    def evaluate(batch: Batch) -> Tensor:
        with LabelSmoothing(label_smoothing) if smooths else nullcontext():
            return phase.evaluate(batch)

    # A step's hook may change the learner, and looking must not.
    with put_back(learner) if phase.has_hooks or phase.features else undisturbed(learner):
        seed_globally(learner.device, "analysis", options.seed)
        phase.enter(learner)
        learner.eval()
        with torch.no_grad(), training(phase.parameters()):
            batches = _batches(learner, phase, scenario, samples, options)
    activations: list[int] = []
    with undisturbed(learner):
        learner.eval().requires_grad_(False)
        for parameter in named.values():
            parameter.requires_grad_(True)

        def count(saved: Tensor) -> Tensor:
            activations.append(saved.numel())
            return saved.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda t: t):
            loss = evaluate(batches[0])
        if not loss.requires_grad:
            raise InputError("parameters: the loss does not depend on any of those chosen.")
        reached = Derivatives(loss, ParameterSpace(named.values())).reached
    names = [name for name, used in zip(named, reached, strict=True) if used]
    fits = sum(activations) * len(batches) <= _ACTIVATION_BUDGET
    parameters = [named[name] for name in names]
    return Objective(phase.model, evaluate, batches, parameters, train_mode, fits), names


def measure(
    objective: Objective, options: MeasureOptions
) -> tuple[dict[str, Any], Eigenpairs | None]:
    """Return the chosen measures as JSON data, and the eigenpairs if they were needed."""
    wanted, seed, pairs = options.measures, options.seed, None
    if "noise" in wanted and len(objective.sizes) < 2:
        raise InputError("measures: noise needs two batches. Raise samples or lower batch_size.")
    with objective.measuring():
        found: dict[str, Any] = {
            "images": sum(objective.sizes),
            "batch_size": max(objective.sizes),
            "shuffled": True,
            "parameter_count": objective.space.size,
            "loss": objective.value(),
        }
        if "eigenvalues" in wanted or "noise" in wanted:
            pairs = top_eigenpairs(objective, options.top_k, options.which, options.tolerance, seed)
            found |= {"eigenvalues": pairs.values, "residuals": pairs.residuals}
        if "trace" in wanted:
            found["trace"] = hessian_trace(objective, options.probes, seed)._asdict()
        if "density" in wanted:
            steps, probes = options.lanczos_steps, options.density_probes
            density = spectral_density(objective, steps, probes, seed)
            found["density"] = density._asdict()
        if "noise" in wanted and pairs:
            found["noise"] = noise_trace(objective, options.probes, seed)._asdict()
            found["noise"]["from_eigenpairs"] = noise_trace_along(objective, pairs)
        if "sharpness" in wanted:
            rises = sharpness(objective, options.rho, options.ascent_steps, seed)
            found["sharpness"] = rises._asdict()
    return found, pairs
