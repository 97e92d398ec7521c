"""The processes that take each step together."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from .vectors import copy_all


class Communicator:
    """A `torch.distributed` group whose processes hold equal weights and equal random streams."""

    #: Whether their random streams may differ after all. A rule's draws must not.
    seeds_differ = False

    def __init__(self, group: Any) -> None:
        self._group = group

    @property
    def group(self) -> Any:
        return self._group

    def stepping(self) -> AbstractContextManager[None]:
        return nullcontext()

    def all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self.group)

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Give all the first process's buffers, such as BatchNorm's running statistics."""
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for buffer in model.buffers():
            by_type.setdefault(buffer.dtype, []).append(buffer)
        for buffers in by_type.values():
            flat = self._broadcast(torch.cat([buffer.flatten() for buffer in buffers]))
            parts = flat.split([buffer.numel() for buffer in buffers])
            copy_all(buffers, [part.view_as(b) for part, b in zip(parts, buffers, strict=True)])

    def sync_seed(self, device: torch.device, step: int) -> None:
        """Start the same random streams in every process."""

    def _broadcast(self, tensor: Tensor) -> Tensor:
        dist.broadcast(tensor, dist.get_global_rank(self.group, 0), self.group)
        return tensor


class DDPCommunicator(Communicator):
    """The processes of a `DistributedDataParallel` model, whose own averaging is switched off.

    It averages only what `backward()` leaves in `.grad`, which a rule's passes never do.
    """

    seeds_differ = True

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper = wrapper
        self._seed: int | None = None

    @classmethod
    def of(cls, model: nn.Module) -> "DDPCommunicator | None":
        wrappers = (m for m in model.modules() if isinstance(m, DistributedDataParallel))
        return next(map(cls, wrappers), None)

    @property
    def group(self) -> Any:
        return self.wrapper.process_group

    @contextmanager
    def stepping(self) -> Iterator[None]:
        wrapper, static = self.wrapper, self.wrapper.static_graph
        # Either would exchange messages within a pass, which a process without images misses.
        wrapper.require_forward_param_sync = wrapper.static_graph = False
        try:
            with wrapper.no_sync():
                yield
        finally:
            wrapper.static_graph = static

    def broadcast_buffers(self, model: nn.Module) -> None:
        if self.wrapper.broadcast_buffers:
            super().broadcast_buffers(model)

    def sync_seed(self, device: torch.device, step: int) -> None:
        if self._seed is None:
            own = torch.tensor(torch.initial_seed() % 2**31, device=device)
            self._seed = int(self._broadcast(own))
        seed = hash((self._seed, step)) % 2**63
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)


def refusing_unknown_wrappers(parameters: Sequence[Tensor]) -> AbstractContextManager[object]:
    """Within this block, refuse a pass through a wrapper that should average these gradients."""
    if not (dist.is_available() and dist.is_initialized()):
        return nullcontext()

    def check(module: nn.Module, _: object) -> None:
        if not isinstance(module, DistributedDataParallel):
            return
        averages = module.require_backward_grad_sync and torch.is_grad_enabled()
        shared = not set(parameters).isdisjoint(module.parameters())
        if averages and shared and dist.get_world_size(module.process_group) > 1:
            raise RuntimeError(
                "This optimizer was made from the model inside DistributedDataParallel, so the "
                "processes would drift apart. Create it from the wrapped model."
            )

    return register_module_forward_pre_hook(check)
