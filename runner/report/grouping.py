"""Gathering runs into groups, and naming what sets each group apart."""

from operator import attrgetter

from ...optimizers import BASES
from ...utils.files import digest
from ..config import labels, without
from ..config.labels import assignments, flatten, varying
from ..config.plugins import load_learners
from ..store.runs import Run, counted
from .benchmarks import benchmark_names
from .groups import Group
from .statistics import partition


def group_runs(runs: list[Run]) -> list[Group]:
    load_learners()
    by_identity = partition(runs, lambda run: digest(run.experiment)).values()
    groups = []
    for same_data in (part for alike in by_identity for part in _by("data", alike)):
        for same_code in (versions := _by("code", same_data)):
            seeds = partition(same_code, lambda run: run.repeat).values()
            code = next((run.code for run in same_code if run.code), "")[:6]
            groups.append(Group([*map(counted, seeds)], code if versions[1:] else ""))
    # An axis along which only the order changes is one of repeats, as that of the seeds is.
    repeats = {axis for group in groups for axis in _order_axes(group.runs)}
    for position, group in enumerate(groups):
        group.position, group.labels = position, without(group.labels, *repeats)
    return name_groups(groups)


def _order_axes(runs: list[Run]) -> list[str]:
    alike = partition(runs, lambda run: frozenset(run.labels)).values()
    return [
        axis
        for some in alike
        if len({run.repeat[2:] for run in some}) > 1
        for axis in varying([run.labels for run in some])
    ]


def name_groups(groups: list[Group]) -> list[Group]:
    """Give each group its benchmark, optimizer and variant. Sort them by learner and rule."""
    for group, name in benchmark_names(groups).items():
        group.benchmark = name
    for same_learner in partition(groups, lambda group: (group.benchmark, group.learner)).values():
        _name_variants(same_learner)
    learners = list(dict.fromkeys(group.learner for group in groups))
    return sorted(
        groups, key=lambda g: (learners.index(g.learner), labels.listed_place("optimizer", g.rule))
    )


def _by(fingerprint: str, runs: list[Run]) -> list[list[Run]]:
    """Separate runs by their data or their code. Those that have none yet go with a current one."""
    read = attrgetter(fingerprint)
    usual = read(max(runs, key=lambda run: (bool(read(run)), run.state != "stale")))
    return [*partition(runs, lambda run: read(run) or usual).values()]


def _name_variants(same_learner: list[Group]) -> None:
    differing = varying([flatten(without(group.identity, "optimizer")) for group in same_learner])
    sections = [group.identity["optimizer"] for group in same_learner]
    sharp = [section for section in sections if section["name"] not in BASES]
    for group, section in zip(same_learner, sections, strict=True):
        keys = [key for key in section if key in varying(sections) and key != "name"]
        if "apply_to" not in varying(sharp):
            keys = [key for key in keys if key != "apply_to"]
        # A plain optimizer is its own base.
        keys = [key for key in keys if key != "base" or group.rule not in BASES]
        namesakes = varying([other for other in sections if other["name"] == group.rule])
        swept = [axis.removeprefix("optimizer.") for axis in group.labels if "optimizer." in axis]
        ours, options = labels.is_our_variant(group.config["optimizer"]), group.config["optimizer"]
        keys += [
            *namesakes,
            *(swept if group.rule not in BASES else ()),
            *(["period"] if ours else []),
        ]
        group.optimizer_keys = [k for k in dict.fromkeys(keys) if k in options and k != "name"]
        details = assignments(options, group.optimizer_keys) + (", our variant" if ours else "")
        group.optimizer = f"{group.rule} ({details})" if details else group.rule
        variant = assignments(flatten(group.config), differing), group.code and f"code={group.code}"
        group.variant, group.same_learner = ", ".join(filter(None, variant)), same_learner
