"""Into how many shares a run cuts its batches, and which of them are this process's."""

from dataclasses import dataclass, replace

from ....utils.team import Team
from ...config import Config
from ..plan import PlannedPhase


def for_processes(config: Config, plan: list[PlannedPhase], count: int) -> Config:
    """Return the config as `count` processes run it. With BatchNorm, that is another experiment."""
    matters = any(phase.batch_statistics and not phase.whole_batch for phase in plan)
    if count <= config.settings.processes or not matters:
        return config
    return replace(config, settings=config.settings.model_copy(update={"processes": count}))


@dataclass(frozen=True)
class Split:
    """Cuts a batch into `count` even shares, or fewer if they would be below `smallest`.

    The shares do not depend on the team, which only deals them out.
    """

    count: int
    team: Team
    smallest: int = 1

    def own_shares(self, size: int) -> dict[int, range]:
        """Return the positions in the batch of each of this process's shares, by its number."""
        count = max(1, min(self.count, size // self.smallest))
        ends = [-(-size * number // count) for number in range(count + 1)]
        return {number: range(ends[number], ends[number + 1]) for number in self.team.own(count)}

    def own_images(self, size: int) -> slice:
        """Return what this process must load of a batch. Without a share, that is any one image."""
        shares = list(self.own_shares(size).values()) or [range(1)]
        return slice(shares[0].start, shares[-1].stop)
