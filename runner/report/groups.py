"""Runs that differ in nothing but their seeds, and how such groups relate."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ...analysis.metrics import Spread
from ...optimizers import BASES
from ...utils.data import DATASETS, TaskOptions
from ...utils.files import digest
from ..config import BACKBONE_KEYS, without
from ..config.labels import assignments, flatten, varying
from ..sweep.runs import Run

log = logging.getLogger("flad")
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
_ORDER = ["sgd", "adam", "adamw", "sam", "gam", "gam_accelerated", "entropy", "cflat", "flad"]


def partition(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    parts: dict[Key, list[Item]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return parts


@dataclass(eq=False)
class Group:
    runs: list[Run]
    benchmark: str = ""
    optimizer: str = ""
    #: The keys, other than the optimizer's, that differ from another group of this learner.
    variant: str = ""
    #: The groups of the same learner on the same benchmark, this one included.
    rivals: list["Group"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.identity, self.config = self.runs[0].identity, self.runs[0].config
        self.learner, self.rule = self.config["model_name"], self.config["optimizer"]["name"]
        self.finished = {run.seeds: run.results for run in self.runs if run.results}
        self.data = next((run.data for run in self.runs if run.data), None)
        self.stale = any(run.state == "stale" for run in self.runs)

    @property
    def method(self) -> str:
        return ", ".join(filter(None, [self.optimizer, self.variant]))

    @property
    def title(self) -> str:
        return f"{self.learner}, {self.method}"

    @property
    def gaps(self) -> str:
        """Say which runs have no result, such as "1 failed, 2 missing"."""
        counts = Counter(run.state for run in self.runs if not run.results)
        return ", ".join(f"{count} {state}" for state, count in counts.items())

    def spread(self, figure: str | Callable[[dict[str, Any]], Any]) -> Spread | None:
        read = figure if callable(figure) else lambda results: results.get(figure)
        values = [value for value in map(read, self.finished.values()) if value is not None]
        return Spread.of(values) if values else None

    def partner(self, rule: str) -> "Group | None":
        """Find the group that runs `rule` with this one's other settings, or else the only one."""
        others = [group for group in self.rivals if group.rule == rule and group is not self]
        alike = [group for group in others if group.variant == self.variant]
        shared = self.config["optimizer"].keys() - {"name"}
        shared -= {"apply_to", "transition", "order", "rho_schedule"} if rule in BASES else set()
        same = [
            g
            for g in alike
            if all(
                g.config["optimizer"].get(k, v) == v
                for k, v in self.config["optimizer"].items()
                if k in shared
            )
        ]
        if len(same) == 1 or len(alike) == 1:
            return same[0] if len(same) == 1 else alike[0]
        own_variants = {group.variant for group in self.rivals if group.rule == self.rule}
        return others[0] if len(others) == len(own_variants) == 1 else None

    @property
    def baseline(self) -> "Group | None":
        return None if self.rule in BASES else self.partner(self.config["optimizer"]["base"])

    def difference(self, other: "Group", figure: str) -> Spread | None:
        """This group's figure minus the other's, seed by seed."""
        seeds = [seed for seed in self.finished if seed in other.finished]
        gaps = [self.finished[seed][figure] - other.finished[seed][figure] for seed in seeds]
        return Spread.of(gaps) if gaps else None


def group_runs(runs: list[Run]) -> list[Group]:
    by_identity = partition(runs, lambda run: digest(run.identity)).values()
    groups = [Group(_one_per_seed(part)) for alike in by_identity for part in _by_data(alike)]
    _name_benchmarks(groups)
    for rivals in partition(groups, lambda group: (group.benchmark, group.learner)).values():
        _name_rivals(rivals)
    learners = list(dict.fromkeys(group.learner for group in groups))
    return sorted(
        groups, key=lambda g: (learners.index(g.learner), [*_ORDER, g.rule].index(g.rule))
    )


def _by_data(runs: list[Run]) -> Iterable[list[Run]]:
    """Separate runs on different images. Those that have not started go with the first."""
    usual = next((run.data for run in runs if run.data), None)
    return partition(runs, lambda run: run.data or usual).values()


def _one_per_seed(runs: list[Run]) -> list[Run]:
    kept = []
    for copies in partition(runs, lambda run: run.seeds).values():
        kept.append(min(copies, key=lambda run: (run.results is None, run.state == "stale")))
        if sum(run.results is not None for run in copies) > 1:
            log.warning(
                "%d folders hold the same run. Counting only %s.", len(copies), kept[-1].path
            )
    return kept


def _name_benchmarks(groups: list[Group]) -> None:
    keys = {*TaskOptions.model_fields, *BACKBONE_KEYS, "continues"}
    keys |= {key for dataset in DATASETS.values() for key in dataset.model_fields}

    def setting(group: Group) -> dict[str, Any]:
        values = {key: value for key, value in group.identity.items() if key in keys}
        return values | {
            "convnet_type": values["convnet_type"].removeprefix("cosine_").removeprefix("memo_")
        }

    for (dataset, tasks), alike in partition(
        groups, lambda g: (g.config["dataset"], g.runs[0].tasks)
    ).items():
        differing = varying([setting(group) for group in alike])
        for same in partition(alike, lambda group: digest(setting(group))).values():
            copies = {group.data for group in same if group.data}
            for group in same:
                details = assignments(group.config | setting(group), differing)
                copy = f"data {group.data[:6]}" if len(copies) > 1 and group.data else ""
                count = f"{tasks} task{'s' * (tasks > 1)}"
                group.benchmark = ", ".join(filter(None, [dataset, count, details, copy]))


def _name_rivals(rivals: list[Group]) -> None:
    differing = varying([flatten(without(group.identity, "optimizer")) for group in rivals])
    sections = [group.identity["optimizer"] for group in rivals]
    sharp = [section for section in sections if section["name"] not in BASES]
    for group, section in zip(rivals, sections, strict=True):
        keys = [key for key in section if key in varying(sections) and key != "name"]
        if "apply_to" not in varying(sharp):
            keys = [key for key in keys if key != "apply_to"]
        # A plain optimizer is its own base.
        keys = [key for key in keys if key != "base" or group.rule not in BASES]
        details = assignments(section, keys)
        group.optimizer = f"{group.rule} ({details})" if details else group.rule
        group.variant, group.rivals = assignments(flatten(group.config), differing), rivals
