"""The base optimizers: torch's first-order ones, and those that users register."""

import inspect
from typing import Any

import torch

#: L-BFGS evaluates the loss itself, and SparseAdam takes no dense gradient.
_UNFIT = ("Optimizer", "LBFGS", "SparseAdam")
#: Those that the learners' own recipes use.
USUAL_BASES = ("sgd", "adam", "adamw")

BASES: dict[str, type[Any]] = {
    name.lower(): base
    for name, base in vars(torch.optim).items()
    if isinstance(base, type) and issubclass(base, torch.optim.Optimizer) and name not in _UNFIT
}


def base_arguments(name: str) -> dict[str, Any]:
    """Return the named arguments that follow a base's parameters, with their defaults."""
    _, *arguments = inspect.signature(BASES[name]).parameters.values()
    named = (each for each in arguments if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name: None if each.default is each.empty else each.default for each in named}
