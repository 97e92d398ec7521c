"""Carrying what a persistent rule has stored from phase to phase, and from task to task."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...optimizers.vectors import copy_overlap

State = dict[str, Any]


def updated_state(earlier: State, state: State) -> State:
    """A parameter that the phase did not train keeps its part of each vector."""
    for key, parts in earlier.get("vectors", {}).items():
        state["vectors"][key] = parts | state["vectors"].get(key, {})
    return state


@contextmanager
def forgetting_replaced(learner: nn.Module, states: dict[str, State]) -> Iterator[None]:
    """Drop the parts of the parameters that the block gives other values under the same name."""
    before = dict(learner.named_parameters())
    yield
    after = dict(learner.named_parameters())

    def goes_on(name: str) -> bool:
        if name not in before or name not in after:
            return False
        return torch.equal(copy_overlap(after[name].clone(), before[name]), after[name])

    for state in states.values():
        for key, parts in state["vectors"].items():
            state["vectors"][key] = {name: part for name, part in parts.items() if goes_on(name)}
