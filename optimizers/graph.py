"""Looking through an autograd graph for operations that lack a second derivative."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node


class NoSecondDerivative(RuntimeError):
    """The loss has a layer whose backward pass cannot be differentiated."""


def graph_nodes(outputs: Iterable[Tensor | None]) -> Iterator[Node]:
    waiting = [output.grad_fn for output in outputs if output is not None]
    seen: set[Node] = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            yield node


def supply_second_derivatives(loss: Tensor) -> None:
    """Give hardsigmoid a backward pass that torch can differentiate: a slope of 1/6 on (−3, 3)."""
    for node in graph_nodes([loss]):
        if node.name() == "HardsigmoidBackward0":
            saved: Any = node
            inside = saved._saved_self.abs() < 3

            def slope(_: Any, outputs: Any, inside: Tensor = inside) -> tuple[Tensor] | None:
                return None if outputs[0] is None else (outputs[0] * inside / 6,)

            node.register_hook(slope)


def require_second_derivatives(gradients: Iterable[Tensor | None]) -> None:
    """Refuse a gradient that passed through a `once_differentiable` function.

    Autograd would leave that function's share out of a Hessian product, without a word.
    """
    if any(node.name().endswith("::Error") for node in graph_nodes(gradients)):
        raise NoSecondDerivative("a function in the loss is marked once_differentiable")
