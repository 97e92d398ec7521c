"""The statistics of a report. A figure comes as one value per seed, and the seed is the unit."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from ...analysis.metrics import Spread, student_factor

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Seed = TypeVar("Seed", bound=Hashable)
MOST_SEEDS = 1000


def partition(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    parts: dict[Key, list[Item]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return parts


def mean(values: Mapping[Seed, float]) -> Spread | None:
    """Return the mean, deviation and count. Its `interval()` is Student's at 95%."""
    return Spread.of(list(values.values())) if values else None


def differences(values: Mapping[Seed, float], baseline: Mapping[Seed, float]) -> dict[Seed, float]:
    """Subtract seed by seed, for the seeds that both have."""
    return {seed: value - baseline[seed] for seed, value in values.items() if seed in baseline}


def paired(values: Mapping[Seed, float], baseline: Mapping[Seed, float]) -> Spread | None:
    return mean(differences(values, baseline))


def pooled(gains: Sequence[Mapping[Seed, float]]) -> Spread | None:
    """Average several learners' differences within each seed that all have, then over the seeds.

    Runs of one seed share their data and class order. Counting them as independent would make the
    interval too narrow.
    """
    seeds = [seed for seed in gains[0] if all(seed in gain for gain in gains)] if gains else []
    return mean({seed: fmean(gain[seed] for gain in gains) for seed in seeds})


def is_resolved(gap: Spread) -> bool:
    interval = gap.interval()
    return interval is not None and not interval[0] <= 0 <= interval[1]


def seeds_needed(gap: Spread) -> int | None:
    """Return how many seeds in all would resolve a gap that kept its mean and deviation.

    None stands for more than `MOST_SEEDS`, or for one seed, which shows no deviation.
    """
    if gap.deviation is None:
        return None
    counts = range(2, MOST_SEEDS + 1)
    enough = (n for n in counts if student_factor(n) * gap.deviation < abs(gap.mean) * n**0.5)
    return next(enough, None)


def gap_with_interval(gap: Spread) -> str:
    if (interval := gap.interval()) is None:
        return f"{gap.mean:+.2f}"
    return f"{gap.mean:+.2f} [{interval[0]:+.2f}, {interval[1]:+.2f}]"


def describe_gap(gap: Spread) -> str:
    """Write a difference with its interval, and say if it is not resolved."""
    text = gap_with_interval(gap)
    if gap.deviation is None:
        return f"{text}, not resolved (one seed)"
    if is_resolved(gap):
        return text
    needed = seeds_needed(gap)
    return f"{text}, not resolved ({f'about {needed}' if needed else f'over {MOST_SEEDS}'} seeds)"
