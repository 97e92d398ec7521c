"""Applying the measures to a learner."""

from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from ..convs import FrozenBackbone
from ..models import ExemplarLearner, Learner, Phase, Schedule
from ..optimizers import Derivatives, ParameterSpace
from ..utils.data import Samples
from ..utils.data.scenario import Scenario, union
from ..utils.errors import InputError, suggestion
from ..utils.modes import undisturbed
from .noise import noise_trace, noise_trace_along
from .objective import Objective
from .options import MeasureOptions
from .sharpness import sharpness
from .spectrum import Eigenpairs, hessian_trace, spectral_density, top_eigenpairs

#: Graphs are kept between Hessian products up to about this many stored activations.
_ACTIVATION_BUDGET = 4e8


def choose_samples(learner: Learner, scenario: Scenario, options: MeasureOptions) -> Samples | None:
    """Return the images to measure on, or None if there are none yet."""
    by_task, task = (
        scenario.train if options.split == "train" else scenario.test,
        learner.task.index,
    )
    if options.data == "exemplars":
        if options.split == "test" or not isinstance(learner, ExemplarLearner):
            raise InputError(
                'data: "exemplars" needs a learner with a memory, and the train split.'
            )
        parts = [by_task[0].source.select(rows) for rows in learner.exemplars]
    else:
        parts = by_task[task if options.data == "new" else 0 : task + (options.data != "old")]
    return union(parts).subset(options.samples, "analysis", options.seed) if parts else None


def matching_parameters(learner: Learner, patterns: list[str]) -> dict[str, Tensor]:
    named: dict[str, Tensor] = dict(learner.network.named_parameters())
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in named):
            raise InputError(
                f"parameters: {pattern!r} matches nothing. "
                + (suggestion(pattern, named) or f"The names look like {[*named][-1]}.")
            )
    return {n: p for n, p in named.items() if any(fnmatchcase(n, x) for x in patterns or ["*"])}


def measurable_phase(learner: Learner) -> Phase:
    """Return the phase whose loss is the learner's own on its network."""
    phase = next((p for p in learner.phases() if p.model is learner.network), None)
    if phase is None or phase.before_step or phase.features:
        raise InputError(
            f"loss: in task {learner.task.index}, {type(learner).__name__} has no loss that "
            "depends on a batch of images alone. Measure the cross-entropy instead."
        )
    return phase


def learner_objective(
    learner: Learner, samples: Samples, options: MeasureOptions
) -> tuple[Objective, list[str]]:
    """Return the chosen loss, and the names of the chosen parameters that it depends on."""
    named, train_mode = (
        matching_parameters(learner, options.parameters),
        options.batchnorm == "train",
    )
    if train_mode and any(isinstance(module, FrozenBackbone) for module in learner.modules()):
        raise InputError('batchnorm: a frozen backbone has no "train" mode.')
    phase = Phase("analysis", Schedule(1, 0, 0, 1), learner.network)
    if options.loss == "learner":
        phase = measurable_phase(learner)
        trained = {p for group in phase.parameter_groups() for p in group["params"]}
        named = {name: parameter for name, parameter in named.items() if parameter in trained}
    activations: list[int] = []
    with undisturbed(learner):
        learner.eval().requires_grad_(False)
        with torch.no_grad():
            size = options.batch_size or learner.options.batch_size
            batches = [phase.prepare(batch) for batch in samples.batches(size)]
        for parameter in named.values():
            parameter.requires_grad_(True)

        def count(saved: Tensor) -> Tensor:
            activations.append(saved.numel())
            return saved.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda t: t):
            loss = phase.evaluate(batches[0])
        if not loss.requires_grad:
            raise InputError("parameters: the loss does not depend on any of those chosen.")
        reached = Derivatives(loss, ParameterSpace(named.values())).reached
    names = [name for name, used in zip(named, reached, strict=True) if used]
    fits = sum(activations) * len(batches) <= _ACTIVATION_BUDGET
    parameters = [named[name] for name in names]
    return Objective(learner.network, phase.evaluate, batches, parameters, train_mode, fits), names


def measure(
    objective: Objective, options: MeasureOptions
) -> tuple[dict[str, Any], Eigenpairs | None]:
    """Return the chosen measures as JSON data, and the eigenpairs if they were needed."""
    wanted, seed, pairs = options.measures, options.seed, None
    if "noise" in wanted and len(objective.sizes) < 2:
        raise InputError(
            "measures: noise needs two batches. Raise samples or lower its batch_size."
        )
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
            density = spectral_density(
                objective, options.lanczos_steps, options.density_probes, seed
            )
            found["density"] = density._asdict()
        if "noise" in wanted and pairs:
            found["noise"] = noise_trace(objective, options.probes, seed)._asdict()
            found["noise"]["from_eigenpairs"] = noise_trace_along(objective, pairs)
        if "sharpness" in wanted:
            found["sharpness"] = sharpness(
                objective, options.rho, options.ascent_steps, seed
            )._asdict()
    return found, pairs
