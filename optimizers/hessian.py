"""Exact Hessian-vector products."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .graph import NoSecondDerivative, require_second_derivatives, supply_second_derivatives
from .vectors import ParameterSpace


def twice_differentiable() -> AbstractContextManager[object]:
    """Select attention's plain kernel: the fused ones have no second derivative."""
    return sdpa_kernel(SDPBackend.MATH)


class Derivatives:
    """The gradient of a loss and, if `second_order`, its products with the Hessian."""

    def __init__(self, loss: Tensor, space: ParameterSpace, second_order: bool = False) -> None:
        self._space = space
        if second_order:
            supply_second_derivatives(loss)
        self._parts: tuple[Tensor | None, ...] = torch.autograd.grad(
            loss, space.parameters, create_graph=second_order, allow_unused=True
        )
        self.reached = [part is not None for part in self._parts]
        self.gradient = space.flatten(self._parts)

    def require_exact(self) -> None:
        """Raise `NoSecondDerivative` if Hessian products would silently leave out a layer."""
        require_second_derivatives(self._parts)

    def hessian_product(self, vector: Tensor, keep_graph: bool = False) -> Tensor:
        """Return H·v = ∇(gᵀv) (Pearlmutter, 1994). Pass `keep_graph` if another product follows."""
        outputs, directions = [], []
        along = self._space.split(vector.to(self._space.dtype))
        for part, direction in zip(self._parts, along, strict=True):
            # The gradient of a linear term is constant and has no graph.
            if part is not None and part.requires_grad:
                outputs.append(part)
                directions.append(direction)
        if not outputs:
            return self._space.zeros()
        inputs = self._space.parameters
        try:
            parts = torch.autograd.grad(outputs, inputs, directions, keep_graph, allow_unused=True)
        except RuntimeError as error:
            if "derivative for" in str(error) and "not implemented" in str(error):
                raise NoSecondDerivative(str(error).partition("\n")[0].rstrip(".")) from error
            raise
        return self._space.flatten(parts)
