"""Where a run stands, and what it has measured so far."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class PhaseProgress:
    """The part of the state that starts anew with each phase."""

    step: int = 0
    fresh_batches: int = 0
    seconds: float = 0.0
    #: Sum and count of the current epoch's losses.
    loss_sum: float = 0.0
    loss_count: int = 0
    last_loss: float = 0.0
    rows: Tensor | None = None
    optimizer: dict[str, Any] | None = None
    #: Time on all cores together, which other programs disturb less. None if it was not counted.
    processor_seconds: float | None = 0.0
    #: In a sweep, a checksum of the state that the phase began with, under which it is shared.
    start: str | None = None
    #: As `loss_sum` and `last_loss`, for each named term of the loss.
    term_sums: dict[str, float] = field(default_factory=dict)
    last_terms: dict[str, float] = field(default_factory=dict)
    #: Whether the loss adds up over micro-batches. None if that has not been tried.
    additive: bool | None = None
    peak_memory_bytes: int = 0


@dataclass
class Progress:
    """With the learner, the whole state of a run. Random streams follow from the position."""

    task: int = 0
    phase: int = 0
    current: PhaseProgress = field(default_factory=PhaseProgress)
    run_steps: int = 0
    task_steps: int = 0
    seconds: float = 0.0
    phases: list[dict[str, Any]] = field(default_factory=list)
    tasks: list[dict[str, Any]] = field(default_factory=list)
    #: What each observer has recorded, under its name.
    observed: dict[str, list[Any]] = field(default_factory=dict)
    #: What a persistent rule had stored when the last phase ended, under the rule's name.
    rule_states: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def position(self) -> tuple[int, int, int]:
        return self.task, self.phase, self.current.step

    @property
    def within_task(self) -> bool:
        return self.position[1:] != (0, 0)

    def move_to(self, step: int) -> None:
        """Go to this step of the phase at hand."""
        self.run_steps += step - self.current.step
        self.task_steps += step - self.current.step
        self.current.step = step

    def to_data(self) -> dict[str, Any]:
        return vars(self) | {"current": vars(self.current)}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Progress:
        return replace(cls(**data), current=PhaseProgress(**data["current"]))
