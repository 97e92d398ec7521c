"""The config keys that set each group apart, whatever a sweep calls it."""

from typing import NamedTuple

from ..config import without
from ..config.labels import assignments, flatten, is_our_variant, varying
from .benchmarks import benchmark_names
from .groups import Group
from .statistics import partition


class Description(NamedTuple):
    benchmark: str
    learner: str
    #: The rule's name, with the options in `optimizer_keys`.
    optimizer: str
    #: The other keys that differ from another group of this learner on this benchmark.
    variant: str
    optimizer_keys: list[str]


def descriptions(groups: list[Group]) -> dict[Group, Description]:
    benchmarks, found = benchmark_names(groups), {}
    for (benchmark, learner), alike in partition(
        groups, lambda g: (benchmarks[g], g.learner)
    ).items():
        differing = varying([flatten(without(group.identity, "optimizer")) for group in alike])
        for group in alike:
            keys, options = _optimizer_keys(group, alike), group.config["optimizer"]
            details = assignments(options, keys) + (
                ", our variant" if is_our_variant(options) else ""
            )
            optimizer = f"{group.rule} ({details})" if details else group.rule
            parts = [
                assignments(flatten(group.config), differing),
                group.code and f"code={group.code}",
            ]
            variant = ", ".join(filter(None, parts))
            found[group] = Description(benchmark, learner, optimizer, variant, keys)
    return found


def _optimizer_keys(group: Group, alike: list[Group]) -> list[str]:
    """Return the options that the optimizer's name needs beside it."""
    sections = [other.identity["optimizer"] for other in alike]
    keys = [key for key in group.identity["optimizer"] if key in varying(sections)]
    if "apply_to" not in varying([g.identity["optimizer"] for g in alike if not g.is_plain]):
        keys = [key for key in keys if key != "apply_to"]
    if group.is_plain:  # A plain optimizer is its own base.
        keys = [key for key in keys if key != "base"]
    keys += varying([each for each in sections if each["name"] == group.rule])
    if not group.is_plain:
        keys += [axis.removeprefix("optimizer.") for axis in group.labels if "optimizer." in axis]
    if is_our_variant(options := group.config["optimizer"]):
        keys.append("period")
    return [key for key in dict.fromkeys(keys) if key in options and key != "name"]
