"""What an update rule declares, and the table of rules."""

import inspect
import logging
from collections.abc import Callable, Hashable
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor
from torch.optim import Optimizer

from .bases import BASES, USUAL_BASES
from .probe import Probe

#: Marks the options that are lengths in the space of the weights, and so suit some networks only.
IS_LENGTH = "a length"
Length = Annotated[float, Field(ge=0), IS_LENGTH]
Radius = Annotated[Length, Field(description="Perturbation radius ρ.")]


class Passes(NamedTuple):
    """The mean work of a step. A gradient is one forward and one backward pass."""

    gradients: float = 1
    hessian_products: float = 0

    @property
    def cost(self) -> float:
        """Arithmetic relative to a plain step: a Hessian product is worth two gradients."""
        return self.gradients + 2 * self.hessian_products


class Rule(BaseModel):
    """Turns passes over a batch into the direction that the base optimizer follows.

    Fields are the rule's options. State that outlives a step goes through `Probe.store`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    #: Where a default has changed, the one before. Run folders are named by the first defaults.
    former_defaults: ClassVar[dict[str, Any]] = {}
    #: Whether each call of the closure should see a new batch.
    fresh_batches: ClassVar[bool] = False
    #: Whether it reads `Probe.momentum`, and takes its first pass away from the weights.
    follows_momentum: ClassVar[bool] = False
    #: Whether steps of one `variant` do the same tensor operations, so that a GPU may record one
    #: and replay it. Each class answers for itself: a subclass does not inherit the promise.
    replayable: ClassVar[bool] = False
    #: Whether what it stores goes on to the next phase and task, where it would start afresh.
    persistent: ClassVar[bool] = False

    @property
    def passes(self) -> Passes:
        """The expected work of a step, for estimates. Results hold the passes that were taken."""
        return Passes()

    def variant(self, step: int) -> Hashable:
        """Name the kind of work that the rule's step number `step` does, from that number alone."""
        return None

    def search(self, probe: Probe) -> Tensor:
        """Return the direction d as a flat vector."""
        raise NotImplementedError


class Plain(Rule):
    """The base optimizer alone: d = g(w)."""

    replayable = True

    def search(self, probe: Probe) -> Tensor:
        return probe.gradient()


#: A base optimizer's name stands for that base alone.
RULES: dict[str, type[Rule]] = dict.fromkeys([*USUAL_BASES, *BASES], Plain)
RuleType = TypeVar("RuleType", bound=type[Rule])
BaseType = TypeVar("BaseType", bound=type[Optimizer])


def register_optimizer(name: str) -> Callable[[RuleType], RuleType]:
    """Class decorator that makes a rule available as `"optimizer": name`."""

    def register(rule: RuleType) -> RuleType:
        _free_name(name, rule)
        RULES[name] = rule
        return rule

    return register


def register_base_optimizer(name: str) -> Callable[[BaseType], BaseType]:
    """Class decorator that makes a `torch.optim.Optimizer` available as `"base": name`."""

    def register(base: BaseType) -> BaseType:
        if not (isinstance(base, type) and issubclass(base, Optimizer)):
            raise TypeError(f"The base {name!r} must be a subclass of torch.optim.Optimizer.")
        _free_name(name, base)
        RULES[name], BASES[name] = Plain, base
        return base

    return register


def _free_name(name: str, part: type) -> None:
    taken = BASES.get(name) or RULES.get(name, part)
    # Running a notebook cell again redefines the same class.
    same = (taken.__module__, taken.__qualname__) == (part.__module__, part.__qualname__)
    built_in = taken.__module__.startswith((f"{__package__}.", "torch."))
    if not same and built_in and name not in USUAL_BASES:
        logging.getLogger("flad").info(
            "optimizer: your own %s takes the place of the built-in one.", name
        )
    elif not same:
        owner = getattr(inspect.getmodule(taken), "__file__", taken.__module__)
        raise ValueError(f"The optimizer name {name!r} is already taken by {owner}.")
    BASES.pop(name, None)
