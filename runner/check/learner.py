"""What the loop relies on in a learner."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...models import Batch, Learner, Phase, TaskData, features_of, infer
from ...models.core.step import training
from ...optimizers import (
    BASES,
    RULES,
    USUAL_BASES,
    BufferCopy,
    Derivatives,
    ParameterSpace,
    twice_differentiable,
    unit,
)
from ...optimizers.closure import call_closure
from ...utils.data.task_samples import union
from ...utils.modes import kept_modes
from ...utils.seeding import private_randomness
from ..training.loader import PhaseLoader, begin, vector_samples
from ..training.observers import Observer, View
from ..training.plan import CPU, PlannedPhase
from ..training.untrained import describe_untrained, untrained, used_by_loss
from .resuming import changed_by_resuming
from .trials import Changes, CheckFailed, Pairs, describe, differences, snapshot, tiny_config, trial


def observed_loader(view: View, phase: Phase) -> PhaseLoader:
    """Return a loader like the one that the phase which has just started trains on."""
    train = view.scenario.train[: view.learner.task.index + 1]
    data = TaskData(train[-1], union(train))
    with torch.no_grad(), kept_modes(view.learner):
        view.learner.eval()
        vectors = phase.features and vector_samples(*phase.features(data))
    samples = vectors or data.select(torch.as_tensor(view.progress.current.rows))
    return PhaseLoader(phase, samples, data, ("check",))


def _first_batch(view: View, phase: Phase) -> Batch:
    loader = observed_loader(view, phase)
    with torch.no_grad(), training(phase.parameters()):
        return phase.prepare(begin(phase, loader.transform, next(loader.steps(0))))


class _LossTest(Observer):
    """Hands each phase's loss on one batch to `test`, as the optimizer would get it."""

    def __init__(self, test: Callable[[Callable[[], Tensor], list[Tensor], Learner], None]) -> None:
        self._test = test

    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        phase.enter(view.learner)
        batch, parameters = _first_batch(view, phase), phase.parameters()
        buffers = BufferCopy(phase.model).save()

        def loss() -> Tensor:
            buffers.restore()
            with private_randomness(CPU), twice_differentiable():
                return call_closure(lambda: phase.evaluate(batch), parameters)

        try:
            self._test(loss, parameters, view.learner)
        except CheckFailed as failure:
            raise CheckFailed(f"In task {plan.task}, phase {plan.name}, {failure}") from None
        buffers.restore()


def _loss_repeats(loss: Callable[[], Tensor], parameters: list[Tensor], learner: Learner) -> None:
    first, before = loss().item(), snapshot(learner)
    second = loss().item()
    if first != second:
        raise CheckFailed(
            f"two calls on one batch gave {first!r} and {second!r}. Optimizers call the loss "
            "several times a step: it must keep no counter, and draw only from torch's stream."
        )
    if changed := differences(before, snapshot(learner)):
        raise CheckFailed(f"the loss changes {changed[0]}. Do that in a step hook or `after_task`.")


def _hessian_is_finite(
    loss: Callable[[], Tensor], parameters: list[Tensor], learner: Learner
) -> None:
    derivatives = Derivatives(loss(), ParameterSpace(parameters), second_order=True)
    if not derivatives.hessian_product(unit(derivatives.gradient)).isfinite().all():
        raise CheckFailed(
            "the gradient or Hessian product is not finite, so FLAD and GAM would fail. The usual "
            "cause is a norm or square root at zero: see flad.row_norms."
        )


class _UntrainedTest(Observer):
    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        phase.enter(view.learner)
        if not (names := untrained(view.learner, view.learner.phases())):
            return
        _, used = used_by_loss(phase, _first_batch(view, phase), names)
        if used:
            raise CheckFailed(f"In task {plan.task}, phase {plan.name}, {describe_untrained(used)}")


class _Predictions(Observer):
    """Looks at the network as evaluation and `predict` will use it."""

    def task_finished(self, view: View, record: dict[str, Any]) -> None:
        learner, samples = view.learner, union(view.scenario.test[: view.learner.task.index + 1])
        logits, features = infer(learner.network, samples)
        # Without `class_outputs`, a head may keep outputs for future classes, and answer with them.
        if logits.shape[1] > learner.task.total and getattr(learner.network, "class_outputs", None):
            raise CheckFailed(
                f"After task {learner.task.index}, `class_outputs` picks {logits.shape[1]} logits "
                f"for {learner.task.total} classes. Update it in each task."
            )
        if parts := learner.feature_parts():
            joined = torch.cat([features_of(part, samples) for part in parts], 1)
            if joined.shape != features.shape or not joined.allclose(features, 1e-3, 1e-4):
                raise CheckFailed("The outputs of `feature_parts`, joined, are not its features.")


class Contract:
    def __init__(self, name: str, overrides: Pairs) -> None:
        self._name, self._overrides = name, overrides
        tiny_config(name, "sgd", overrides)

    def checks(self) -> dict[str, Callable[[], None]]:
        return {
            "the loss repeats on a repeated call": lambda: self._run(_LossTest(_loss_repeats)),
            "it has a finite Hessian product": lambda: self._run(_LossTest(_hessian_is_finite)),
            "frozen parts stay frozen": lambda: self._run(Changes(frozen=True), "sam"),
            "what the loss uses is trained or frozen": lambda: self._run(_UntrainedTest()),
            "every optimizer trains it": self._every_optimizer,
            "resume is exact": self._resume,
            "it gives a score for each class": lambda: self._run(_Predictions()),
        }

    def _run(self, observer: Observer, optimizer: str = "sgd", **changes: Any) -> None:
        trial(tiny_config(self._name, optimizer, self._overrides, **changes), observer)

    def _every_optimizer(self) -> None:
        for name in (name for name in RULES if name in USUAL_BASES or name not in BASES):
            try:
                self._run(Changes(frozen=False), name, max_classes=4)
            except Exception as error:
                raise CheckFailed(f"Under {name}: {describe(error)}") from None

    def _resume(self) -> None:
        if changed := changed_by_resuming(tiny_config(self._name, "sam", self._overrides)):
            raise CheckFailed(
                f"{changed[0]} differs after resuming. Keep all state in the learner's attributes, "
                "not in globals or closures, and draw only from torch's random stream."
            )
