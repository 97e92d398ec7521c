"""Tiny runs on the offline digits, and what the checks of learners and rules share."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...convs import BACKBONES
from ...models import LEARNERS, Learner, Phase
from ...models.core.state import learner_state
from ...optimizers import RULES
from ...utils.data.task_samples import Scenario
from ...utils.errors import FladError, located
from ..config import Config
from ..config.resolution import load_config
from ..store.progress import Progress
from ..training.context import RunContext
from ..training.device.peak_memory import PeakMemory
from ..training.device.setup import configured
from ..training.learners import Learners
from ..training.loop import train
from ..training.observers import Observer, View
from ..training.plan import CPU, PlannedPhase, new_learner, plan_run
from ..training.run_data import load_data
from ..training.signals import StopRequest

Pairs = list[tuple[str, Any]]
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


class CheckFailed(Exception):
    """A learner or rule broke the contract. The message says how, and what to do."""


def flat_state(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flat_state(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value.clone() if isinstance(value, Tensor) else value


def snapshot(learner: Learner) -> dict[str, Any]:
    state = learner_state(learner)
    return dict(flat_state(state["attributes"] | state["modules"]))


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    def same(a: Any, b: Any) -> bool:
        both = isinstance(a, Tensor) and isinstance(b, Tensor)
        return torch.equal(a, b) if both else bool(a == b)

    return [name for name in before | after if not same(before.get(name), after.get(name))]


class Changes(Observer):
    """Compares the learner before and after each phase, which here has one epoch."""

    def __init__(self, frozen: bool) -> None:
        self._frozen = frozen

    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        learner = view.learner
        phase.enter(learner)
        trained = {*phase.parameters()}
        named = dict(learner.named_parameters(remove_duplicate=False))
        self._trained = {name for name in named if named[name] in trained}
        self._fixed = named.keys() - self._trained
        for name, module in learner.named_modules(remove_duplicate=False):
            if not module.training:
                self._fixed |= {n for n, _ in module.named_buffers(name, recurse=False)}
        if phase.has_hooks:  # They may keep whatever they like outside the phase's model.
            inside = {*phase.model.parameters(), *phase.model.buffers()}
            held = learner.state_dict(keep_vars=True)
            self._fixed = {name for name in self._fixed if held.get(name) in inside}
        self._before = snapshot(learner)

    def epoch_finished(self, view: View, phase: Phase, epoch: int, loss: float) -> None:
        changed = set(differences(self._before, snapshot(view.learner)))
        place = f"In task {view.learner.task.index}, phase {phase.name}"
        if self._frozen and (moved := sorted(changed & self._fixed)):
            raise CheckFailed(
                f"{place}, {moved[0]} is frozen but changed. Leave modes and weights to the loop: "
                "do not call train() or write to parameters in the loss."
            )
        if not self._frozen and not changed & self._trained:
            raise CheckFailed(f"{place}, no parameter changed.")


def tiny_config(learner: str, rule: str, overrides: Pairs, **changes: Any) -> Config:
    backbone = re.sub(r"resnet\d+$", "resnet8", LEARNERS[learner].default_backbone)
    backbone = backbone if backbone in BACKBONES else LEARNERS[learner].default_backbone
    brief = {"inner_steps": 2} if "inner_steps" in RULES[rule].model_fields else {}
    moving = {"momentum": 0.9, "base": "sgd"} if RULES[rule].follows_momentum else {}
    section = {"name": rule, "lr": 0.01} | brief | moving
    chosen = {"model_name": learner, "convnet_type": backbone, "optimizer": section}
    return load_config(_TINY_RUN | chosen | LEARNERS[learner].trial_keys | changes, overrides)


def trial(config: Config, observer: Observer) -> None:
    """Train under the eyes of `observer`, and store nothing."""
    config = config.for_seed(config.seeds[0])
    plan, data = plan_run(config, Path("data")), load_data(config, Path("data"))
    with (
        configured(CPU, config.settings.precision, config.machine.threads),
        closing(PeakMemory(CPU)) as memory,
    ):
        scenario = Scenario(data, config.dataset, CPU, 0)
        learner = new_learner(config, data.layout.input_format, data.layout)
        parts = scenario, Learners(learner, CPU), Progress(), None, StopRequest(), memory
        train(RunContext(config, plan, *parts, [observer]))


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, CheckFailed | FladError) else located(error)
