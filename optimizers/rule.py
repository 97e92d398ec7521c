"""What an update rule declares, and the table of rules."""

import inspect
import logging
from collections.abc import Callable, Hashable
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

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


RULES: dict[str, type[Rule]] = {"sgd": Plain, "adam": Plain, "adamw": Plain}
RuleType = TypeVar("RuleType", bound=type[Rule])


def register_optimizer(name: str) -> Callable[[RuleType], RuleType]:
    """Class decorator that makes a rule available as `"optimizer": name`."""

    def register(rule: RuleType) -> RuleType:
        taken = RULES.get(name, rule)
        # Running a notebook cell again redefines the same class.
        same = (taken.__module__, taken.__qualname__) == (rule.__module__, rule.__qualname__)
        if not same and taken.__module__.startswith(f"{__package__}.") and taken is not Plain:
            logging.getLogger("flad").info(
                "optimizer: your own %s takes the place of the built-in one.", name
            )
        elif not same:
            owner = getattr(inspect.getmodule(taken), "__file__", taken.__module__)
            raise ValueError(f"The optimizer name {name!r} is already taken by {owner}.")
        RULES[name] = rule
        return rule

    return register
