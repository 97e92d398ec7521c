"""Taking the first-order term on every k-th step only."""

from pydantic import Field

from .rule import Rule


class Periodic(Rule):
    """With period k, steps 0, k, 2k, ... take the term γ·h at k times its weight; others skip it.

    The term keeps its mean weight. This variant is ours: a period of 1 is the published algorithm.
    """

    period: int = Field(
        1, ge=1, description="Hessian products on every n-th step. Above 1, this is our variant."
    )

    @property
    def frequency(self) -> float:
        """The share of steps that take the first-order term."""
        return 1 / self.period

    def variant(self, step: int) -> bool:
        """Say whether this step takes the first-order term."""
        return step % self.period == 0
