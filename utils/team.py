"""The processes that make one run. Without torchrun the team is one process, and costs nothing.

Every process must call the methods that exchange something, and in the same order.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import distributed as dist

Value = TypeVar("Value")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    #: The same among the processes of this machine.
    local_rank: int = 0
    local_size: int = 1
    #: The group that carries Python values. Tensors among them must be on the CPU.
    group: Any = None
    #: The groups that carry a step's tensors, by the type of their device.
    tensor_groups: dict[str, Any] = field(default_factory=dict)

    @property
    def first(self) -> bool:
        """Whether this is the process that prints and writes files."""
        return self.rank == 0

    def own(self, count: int) -> range:
        """Return which of `count` pieces of work are this process's. The first has piece 0."""
        return range(*(-(-count * rank // self.size) for rank in (self.rank, self.rank + 1)))

    def gather(self, value: Value) -> list[Value]:
        """Return every process's value, in their order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def from_first(self, value: Any = None) -> Any:
        """Return the first process's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, self.group)
        return value if self.first else values[0]

    def highest(self, number: int) -> int:
        if self.size == 1:
            return number
        dist.all_reduce(found := torch.tensor(number), dist.ReduceOp.MAX, self.group)
        return int(found)

    def tensor_group(self, device: torch.device) -> Any:
        if device.type not in self.tensor_groups:
            backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
            self.tensor_groups[device.type] = dist.new_group(backend=backend)
        return self.tensor_groups[device.type]


ALONE = Team()
_current: ContextVar[Team] = ContextVar("team", default=ALONE)


def team() -> Team:
    return _current.get()


@contextmanager
def working_in(members: Team) -> Iterator[None]:
    """Use `ALONE` for work that the other processes do not join."""
    token = _current.set(members)
    try:
        yield
    finally:
        _current.reset(token)
