"""The contract that the loop relies on, as tests of a learner."""

import logging
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..models import LEARNERS, Learner, Phase
from ..models.core.state import learner_state
from ..optimizers import RULES, BufferCopy, Derivatives, ParameterSpace, twice_differentiable, unit
from ..optimizers.closure import call_closure
from ..utils.errors import FladError
from ..utils.logs import log
from ..utils.seeding import private_randomness
from .config import Overrides, as_pairs, load_config
from .config.plugins import load_plugins
from .run import Launch, run_seeds
from .training.observers import Observer, View
from .training.plan import CPU, PlannedPhase
from .training.signals import Interrupted

_TINY_RUN = {
    "dataset": "digits",
    "increment": 2,
    "max_classes": 6,
    "train_per_class": 24,
    "test_per_class": 4,
    "batch_size": 8,
    "epoch_scale": 0.001,
    "steps": 2000,  # two, once scaled
    "device": "cpu",
    "threads": 1,
}


class Breach(Exception):
    """The learner broke the contract. The message says how, and what to do."""


def _flat_state(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat_state(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value.clone() if isinstance(value, Tensor) else value


def _snapshot(learner: Learner) -> dict[str, Any]:
    state = learner_state(learner)
    return dict(_flat_state(state["attributes"] | state["modules"]))


def _differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    def same(a: Any, b: Any) -> bool:
        return (
            torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else bool(a == b)
        )

    return [name for name in before | after if not same(before.get(name), after.get(name))]


class _LossTest(Observer):
    """Hands each phase's loss on one batch to `test`, as the optimizer would get it."""

    def __init__(self, test: Callable[[Callable[[], Tensor], list[Tensor], Learner], None]) -> None:
        self._test = test

    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        parameters = [p for group in phase.enter(view.learner) for p in group["params"]]
        buffers, rows = BufferCopy(phase.model).save(), view.progress.current.rows
        assert rows is not None
        with torch.no_grad():
            batch = phase.prepare(
                next(view.scenario.train[0].source.select(rows).training_batches(8))
            )

        def loss() -> Tensor:
            buffers.restore()
            with private_randomness(CPU), twice_differentiable():
                return call_closure(lambda: phase.evaluate(batch), parameters)

        try:
            self._test(loss, parameters, view.learner)
        except Breach as breach:
            raise Breach(f"In task {plan.task}, phase {plan.name}, {breach}") from None
        buffers.restore()


def _loss_repeats(loss: Callable[[], Tensor], parameters: list[Tensor], learner: Learner) -> None:
    first, before = loss().item(), _snapshot(learner)
    second = loss().item()
    if first != second:
        raise Breach(
            f"two calls on one batch gave {first!r} and {second!r}. Optimizers call the loss "
            "several times a step: it must keep no counter, and draw only from torch's stream."
        )
    if changed := _differences(before, _snapshot(learner)):
        raise Breach(f"the loss changes {changed[0]}. Do that in `constants` or `after_task`.")


def _hessian_is_finite(
    loss: Callable[[], Tensor], parameters: list[Tensor], learner: Learner
) -> None:
    derivatives = Derivatives(loss(), ParameterSpace(parameters), second_order=True)
    if not derivatives.hessian_product(unit(derivatives.gradient)).isfinite().all():
        raise Breach(
            "the gradient or Hessian product is not finite, so FLAD and GAM would fail. The usual "
            "cause is a norm or square root at zero: see row_norms in models/podnet.py."
        )


class _Changes(Observer):
    """Compares the learner before and after each phase, which here has one epoch."""

    def __init__(self, frozen: bool) -> None:
        self._frozen = frozen

    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        learner = view.learner
        trained = {p for group in phase.enter(learner) for p in group["params"]}
        self._trained = {
            n for n, p in learner.named_parameters(remove_duplicate=False) if p in trained
        }
        self._fixed = {
            n for n, _ in learner.named_parameters(remove_duplicate=False)
        } - self._trained
        for name, module in learner.named_modules(remove_duplicate=False):
            if not module.training:
                self._fixed |= {n for n, _ in module.named_buffers(name, recurse=False)}
        self._before = _snapshot(learner)

    def epoch_finished(self, view: View, phase: Phase, epoch: int, loss: float) -> None:
        changed = set(_differences(self._before, _snapshot(view.learner)))
        place = f"In task {view.learner.task.index}, phase {phase.name}"
        if self._frozen and (moved := sorted(changed & self._fixed)):
            raise Breach(
                f"{place}, {moved[0]} is frozen but changed. Leave modes and weights to the loop: "
                "do not call train() or write to parameters in the loss."
            )
        if not self._frozen and not changed & self._trained:
            raise Breach(f"{place}, no parameter changed.")


class _FinalState(Observer):
    """Keeps the latest state. With `interrupt`, stops the run after every step."""

    def __init__(self, interrupt: bool) -> None:
        self._interrupt = interrupt

    def wants_step(self, view: View) -> bool:
        if self._interrupt:
            signal.raise_signal(signal.SIGTERM)
        return False

    def task_finished(self, view: View, record: dict[str, Any]) -> None:
        self.state = _snapshot(view.learner)


class Contract:
    def __init__(self, name: str, overrides: list[tuple[str, Any]]) -> None:
        backbone = LEARNERS[name].default_backbone.replace("resnet32", "resnet8")
        self._values = _TINY_RUN | {"model_name": name, "convnet_type": backbone}
        self._overrides = overrides
        load_config(self._values, overrides)

    def checks(self) -> dict[str, Callable[[], None]]:
        return {
            "the loss repeats on a repeated call": lambda: self._run(_LossTest(_loss_repeats)),
            "it has a finite Hessian product": lambda: self._run(_LossTest(_hessian_is_finite)),
            "frozen parts stay frozen": lambda: self._run(_Changes(frozen=True), "sam"),
            "every optimizer trains it": self._every_optimizer,
            "resume is exact": self._resume,
        }

    def _run(self, observer: Observer, optimizer: str = "sgd", **changes: Any) -> None:
        section = {"name": optimizer, "lr": 0.01} | (
            {"inner_steps": 2} if optimizer == "entropy" else {}
        )
        config = load_config(self._values | {"optimizer": section} | changes, self._overrides)
        with tempfile.TemporaryDirectory() as output:
            while True:
                try:
                    run_seeds(
                        config,
                        Launch(Path(output), allow_stale=True, quiet=True, observers=[observer]),
                    )
                    return
                except Interrupted as stop:
                    if not isinstance(observer, _FinalState) or stop.number != signal.SIGTERM:
                        raise KeyboardInterrupt from None

    def _every_optimizer(self) -> None:
        for name in RULES:
            try:
                self._run(_Changes(frozen=False), name, max_classes=4)
            except Exception as error:
                raise Breach(f"Under {name}: {describe(error)}") from None

    def _resume(self) -> None:
        unbroken, resumed = _FinalState(interrupt=False), _FinalState(interrupt=True)
        for observer in (unbroken, resumed):
            self._run(observer, "sam")
        if changed := _differences(unbroken.state, resumed.state):
            raise Breach(
                f"{changed[0]} differs after resuming. Keep all state in the learner's attributes, "
                "not in globals or closures, and draw only from torch's random stream."
            )


def check(name: str, overrides: Overrides = None) -> Iterator[tuple[str, str | None]]:
    """Test a learner, yielding each check's title and its problem, or None.

    NAME.py in the working folder is loaded if the name is unknown.
    """
    pairs = as_pairs(overrides)
    plugins = [path for key, path in pairs if key == "plugins+"]
    load_plugins(plugins)
    if name not in LEARNERS and not plugins and Path(f"{name}.py").is_file():
        load_plugins([f"{name}.py"])
        pairs.append(("plugins+", f"{name}.py"))

    def silence(record: logging.LogRecord) -> bool:
        return False

    for title, test in Contract(LEARNERS.resolve(name), pairs).checks().items():
        log.addFilter(silence)
        try:
            test()
            problem = None
        except Exception as error:
            problem = describe(error)
        finally:
            log.removeFilter(silence)
        yield title, problem


def describe(error: Exception) -> str:
    if isinstance(error, Breach | FladError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        f
        for f in frames
        if not any(p in f.filename for p in ("/torch/", "/runner/", "/optimizers/"))
    ]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"
