"""The processes that make one run. Without torchrun the group has one, and costs nothing.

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
class ProcessGroup:
    rank: int = 0
    world_size: int = 1
    #: The same among the processes of this machine.
    local_rank: int = 0
    local_world_size: int = 1
    #: The group that carries Python values. Tensors among them must be on the CPU.
    group: Any = None
    #: The groups that carry a step's tensors, by the type of their device.
    tensor_groups: dict[str, Any] = field(default_factory=dict)

    @property
    def is_main(self) -> bool:
        """Whether this is the process that prints and writes files."""
        return self.rank == 0

    def shard(self, count: int) -> range:
        """Return which of `count` pieces of work are this process's. The first has piece 0."""
        return range(*(-(-count * rank // self.world_size) for rank in (self.rank, self.rank + 1)))

    def all_gather(self, value: Value) -> list[Value]:
        """Return every process's value, in their order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, value: Any = None) -> Any:
        """Return the first process's value."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, 0, self.group)
        return value if self.is_main else values[0]

    def all_reduce_max(self, number: int) -> int:
        if self.world_size == 1:
            return number
        dist.all_reduce(found := torch.tensor(number), dist.ReduceOp.MAX, self.group)
        return int(found)

    def tensor_group(self, device: torch.device) -> Any:
        if device.type not in self.tensor_groups:
            backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
            self.tensor_groups[device.type] = dist.new_group(backend=backend)
        return self.tensor_groups[device.type]


SINGLE_PROCESS = ProcessGroup()
_current: ContextVar[ProcessGroup] = ContextVar("process_group", default=SINGLE_PROCESS)


def process_group() -> ProcessGroup:
    return _current.get()


@contextmanager
def using_group(processes: ProcessGroup) -> Iterator[None]:
    """Use `SINGLE_PROCESS` for work that the other processes do not join."""
    token = _current.set(processes)
    try:
        yield
    finally:
        _current.reset(token)
