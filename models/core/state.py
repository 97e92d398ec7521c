"""Moving a learner from task to task, and in and out of checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...convs import Backbone, FrozenBackbone
from ...utils.data import Task
from ...utils.errors import InputError
from .base import Learner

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
    with torch.no_grad():
        learner.before_task()
    learner.to(device)
    for parameter in learner.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    place_attributes(learner, device)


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
