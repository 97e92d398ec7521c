"""Into how many micro-batches a run cuts its batches, and which of them are this process's."""

from dataclasses import dataclass, replace

from ....utils.distributed import ProcessGroup
from ...config import Config
from ..plan import PlannedPhase


def for_processes(config: Config, plan: list[PlannedPhase], count: int) -> Config:
    """Return the config as `count` processes run it. With BatchNorm, that is another experiment."""
    matters = any(phase.batch_statistics and not phase.whole_batch for phase in plan)
    if count <= config.settings.processes or not matters:
        return config
    return replace(config, settings=config.settings.model_copy(update={"processes": count}))


@dataclass(frozen=True)
class BatchSplit:
    """Cuts a batch into `count` even micro-batches, or fewer if they would be below `smallest`.

    The micro-batches do not depend on the number of processes that take them.
    """

    count: int
    process_group: ProcessGroup
    smallest: int = 1

    def own_micro_batches(self, size: int) -> dict[int, range]:
        """Return the positions of each of this process's micro-batches, by its number."""
        count = max(1, min(self.count, size // self.smallest))
        ends = [-(-size * number // count) for number in range(count + 1)]
        return {
            number: range(ends[number], ends[number + 1])
            for number in self.process_group.shard(count)
        }

    def own_images(self, size: int) -> slice:
        """Return what this process must load of a batch. If it has no part, that is one image."""
        pieces = list(self.own_micro_batches(size).values()) or [range(1)]
        return slice(pieces[0].start, pieces[-1].stop)
