"""What the optimizer relies on in a rule."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...models import LEARNERS
from ...optimizers import Passes, RuleOptimizer
from ...utils.seeding import private_randomness
from ..training.plan import CPU
from .resuming import changed_by_resuming
from .trials import Changes, CheckFailed, Pairs, describe, tiny_config, trial

#: A multiple of most periods.
_STEPS = 40


class _Operations(TorchDispatchMode):
    """Lists tensor operations with their Python arguments, which is what a CUDA graph keeps."""

    def __init__(self) -> None:
        super().__init__()
        self.listed: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fixed = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, int | float)]
        if func.namespace == "aten" and not func.is_view:
            self.listed.append(f"{func} with {fixed}" if fixed else str(func))
        return func(*args, **kwargs or {})


class RuleContract:
    def __init__(self, name: str, overrides: Pairs) -> None:
        self._name, self._overrides = name, overrides
        self._rule = tiny_config("replay", name, overrides).optimizer.rule

    def checks(self) -> dict[str, Callable[[], None]]:
        return {
            "it lowers a loss": self._lowers_the_loss,
            "a zero gradient gives a finite step": self._zero_gradient,
            "it takes the passes that it expects": self._passes,
            "a GPU would replay no step wrongly": self._replay,
            "every learner trains under it": self._every_learner,
            "resume is exact": self._resume,
        }

    def _steps(
        self, count: int, scale: float = 1, decay: float = 1
    ) -> Iterator[tuple[RuleOptimizer, Any]]:
        """Yield an optimizer of a small network and a closure, once for each step to take.

        The loss is multiplied by `scale`, and after each step by `decay` as well.
        """
        with private_randomness(CPU):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()
            base = torch.optim.SGD(model.parameters(), 0.05 / max(scale, 1), momentum=0.9)
            optimizer = RuleOptimizer(self._rule, model, base)
            for x in torch.randn(count, 32, 4, dtype=torch.float64):
                y = x[:, :3].argmax(1)
                yield optimizer, lambda x=x, y=y, scale=scale: scale * F.cross_entropy(model(x), y)
                scale *= decay

    def _lowers_the_loss(self) -> None:
        losses = torch.stack([optimizer.step(loss) for optimizer, loss in self._steps(_STEPS)])
        first, last = losses[:10].mean(), losses[-10:].mean()
        if not last < first:
            raise CheckFailed(
                f"A small network's loss went from {first:.3g} to {last:.3g}. `search` returns a "
                "gradient, and the base optimizer steps against it."
            )

    def _zero_gradient(self) -> None:
        for optimizer, loss in self._steps(3, scale=0):
            optimizer.step(loss)
            if not all(p.isfinite().all() for p in optimizer.model.parameters()):
                raise CheckFailed("The weights are no longer finite. Divide by a norm with `unit`.")

    def _passes(self) -> None:
        taken = []
        for scale, decay in ((0.001, 1), (1, 1), (1000, 1), (1, 0.5)):
            for optimizer, loss in self._steps(_STEPS, scale, decay):
                optimizer.step(loss)
            taken.append(Passes(*(count / _STEPS for count in optimizer.tally[1:3])))
        # These losses span what a rule whose work depends on the data may do.
        costs, expected = [passes.cost for passes in taken], self._rule.passes
        if not 0.9 * min(costs) <= expected.cost <= 1.1 * max(costs):
            raise CheckFailed(
                f"A step takes {taken[1].gradients:.3g} gradients and "
                f"{taken[1].hessian_products:.3g} Hessian products on average, but `passes` says "
                f"{expected.gradients:.3g} and {expected.hessian_products:.3g}. Results count the "
                "passes, but estimates of time would be wrong."
            )

    def _replay(self) -> None:
        seen: dict[Hashable, list[list[str]]] = {}
        for optimizer, loss in self._steps(_STEPS):
            if not optimizer.replayable:
                return
            earlier = seen.setdefault(optimizer.next_kind(), [])
            with _Operations() as operations:
                optimizer.step(loss)
            if "aten._local_scalar_dense.default" in operations.listed:
                raise CheckFailed(
                    "It is marked replayable, but reads a value from a tensor, which a replayed "
                    "step cannot do. Use torch.where, or remove the mark."
                )
            # The first step of a kind is never recorded.
            if len(earlier) > 1 and earlier[-1] != operations.listed:
                raise CheckFailed(
                    f"It is marked replayable, but step {optimizer.tally.rule_steps - 1} does "
                    "other work than an earlier one of the same `variant`. Let `variant` tell "
                    "them apart, or remove the mark."
                )
            earlier.append(operations.listed)

    def _every_learner(self) -> None:
        for name in LEARNERS:
            try:
                config = tiny_config(name, self._name, self._overrides, max_classes=4)
                trial(config, Changes(frozen=False))
            except Exception as error:
                raise CheckFailed(f"With {name}: {describe(error)}") from None

    def _resume(self) -> None:
        config = tiny_config("replay", self._name, self._overrides, max_classes=4, steps=3000)
        if changed := changed_by_resuming(config):
            raise CheckFailed(
                f"{changed[0]} differs after resuming. Keep all state in `probe.store`, count "
                "steps with `probe.step`, and draw only from torch's random stream."
            )
