"""Moving a learner from task to task, and in and out of checkpoints."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...convs import Backbone, FrozenBackbone
from ...utils.data import Task
from ...utils.data.listing import some
from ...utils.errors import InputError
from ...utils.modes import undisturbed
from .base import Learner
from .freezing import recording_frozen

_NOT_STATE = {*vars(nn.Module()), "options", "new_backbone", "task"}


@dataclass
class BackboneSource:
    """A learner's `new_backbone`. `build` is told whether to load pretrained weights."""

    build: Callable[[bool], Backbone]
    #: Builds one that never learns, and is left out of checkpoints if its weights allow that.
    build_frozen: Callable[[bool], FrozenBackbone]
    pretrained: bool

    def __call__(self) -> Backbone:
        return self.build(self.pretrained)


def begin_task(learner: Learner, task: Task, device: torch.device) -> None:
    """Grow the learner for `task`, and put all it holds on the device."""
    learner.task = task
    learner.zero_grad(set_to_none=True)
    with torch.no_grad(), recording_frozen(learner):
        learner.before_task()
    learner.to(device)
    for parameter in learner.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    place_attributes(learner, device)
    require_frozen_weights(learner)


def require_frozen_weights(learner: Learner) -> None:
    """Refuse a change to a `frozen_backbone()`, which no checkpoint or optimizer would follow."""
    for frozen in (module for module in learner.modules() if isinstance(module, FrozenBackbone)):
        if changed := frozen.changed_weights():
            raise InputError(
                f"{type(learner).__name__} changed frozen weights, or put parts among them: "
                f"{some(changed)}. These never learn, no checkpoint holds them, and other runs "
                "share them. Keep the change in a module that TokenViT inserts, and merge into "
                "that: see docs/extending.md."
            )


def place_attributes(learner: Learner, device: torch.device) -> None:
    vars(learner).update(_attributes(learner, lambda tensor: tensor.to(device)))


def learner_state(learner: Learner) -> dict[str, Any]:
    return {"modules": learner.state_dict(), "attributes": _attributes(learner, Tensor.detach)}


def restore_learner(
    learner: Learner, tasks: list[Task], state: dict[str, Any], device: torch.device
) -> None:
    """Grow a new learner through `tasks`, then give it the stored weights and attributes."""
    for task in tasks:
        begin_task(learner, task, device)
    try:
        learner.load_state_dict(state["modules"])
    except RuntimeError as error:
        raise InputError(f"The checkpoint does not fit {type(learner).__name__}: {error}") from None
    vars(learner).update(state["attributes"])
    place_attributes(learner, device)
    if isinstance(learner.new_backbone, BackboneSource):
        # No checkpoint will fill the backbones that are made from here on.
        learner.new_backbone.pretrained = True


@contextmanager
def put_back(learner: Learner) -> Iterator[None]:
    """Undo all that the block does to the learner and to the random streams."""
    state, attributes = learner_state(learner), dict(vars(learner))
    modules = copy.copy(state["modules"])
    modules.update({name: tensor.to("cpu", copy=True) for name, tensor in modules.items()})
    vars(learner).update(copy.deepcopy(state["attributes"]))
    try:
        with undisturbed(learner):
            yield
    finally:
        vars(learner).clear()
        vars(learner).update(attributes)
        learner.load_state_dict(modules)


def structure(learner: Learner) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in learner.state_dict().items()}


def _attributes(learner: Learner, convert: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    def visit(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return convert(value)
        if type(value) in (list, tuple):
            return type(value)(visit(name, item) for item in value)
        if type(value) is dict:
            return {visit(name, key): visit(name, item) for key, item in value.items()}
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise InputError(
            f"{type(learner).__name__}.{name} holds a {type(value).__name__}, which a checkpoint "
            "cannot store. Use tensors, numbers, text, lists, dicts, and nn.ModuleList for modules."
        )

    return {name: visit(name, v) for name, v in vars(learner).items() if name not in _NOT_STATE}
