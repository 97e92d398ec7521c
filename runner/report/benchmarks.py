"""Naming the data, tasks and backbone that a group of runs was measured on."""

from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any

from ...utils.data import TaskOptions
from ...utils.errors import plural
from ...utils.files import digest
from ..config import BACKBONE_KEYS, SPLIT_KEYS
from ..config.labels import as_text, learns_domains, proper, setting_name, varying
from .groups import Group, data_keys
from .statistics import partition

_CUTS = {
    "max_classes": "{} classes",
    "image_size": "{} pixels",
    "train_per_class": "{} images a class",
    "test_per_class": "{} test images a class",
    "shots": "{} shots",
    "label_noise": "{:.0%} label noise",
    "imbalance_factor": "imbalance {:g}",
}


def benchmark_keys() -> set[str]:
    return {*data_keys(), *TaskOptions.model_fields, *BACKBONE_KEYS}


def benchmark_names(
    groups: list[Group], ignored: Collection[str] = (), spelled: bool = False
) -> dict[Group, str]:
    """Name each group's data, tasks and backbone, leaving out the `ignored` keys."""
    keys, names = benchmark_keys() - {"dataset", *ignored}, dict.fromkeys(groups, "")
    splits = {"dataset", "max_classes", "class_order", "angles", *SPLIT_KEYS}
    any_tasks, any_data = splits & {*ignored}, data_keys() & {*ignored}

    titles = _dataset_titles(groups)

    def setting(group: Group) -> dict[str, Any]:
        return {key: value for key, value in group.changed.items() if key.partition(".")[0] in keys}

    def outline(group: Group) -> tuple[str, ...]:
        name = titles[group] if spelled else group.config["dataset"]
        if "dataset" in ignored:
            name = ""
        if any_tasks:
            return (name,)
        if spelled and (split := _split(group)):
            return (f"{name} {split}",)
        return name, plural(group.runs[0].tasks, "task")

    for start, alike in partition(groups, outline).items():
        differing = varying([setting(group) for group in alike])
        for same in partition(alike, lambda group: digest(setting(group))).values():
            copies = set() if any_data else {group.data for group in same if group.data}
            for group in same:
                details = [
                    setting_name(key, value) if spelled else f"{key}={as_text(value)}"
                    for key in differing
                    if (value := group.values.get(key, ...)) is not ...
                ]
                copy = f"data {group.data[:6]}" if len(copies) > 1 and group.data else ""
                names[group] = ", ".join(filter(None, [*start, *details, copy])) or "All data"
                if spelled and (cuts := _cuts(setting(group), {*differing})):
                    names[group] += f" [{cuts}]"
    return names


def _dataset_titles(groups: list[Group]) -> dict[Group, str]:
    """Call a user's own images by the name of their folder or file, which records do not keep."""
    paths = {
        g.data: g.config["data_path"]
        for g in reversed(groups)
        if g.data and g.config.get("data_path")
    }

    def title(group: Group) -> str:
        if group.config["dataset"] not in ("folder", "domains", "npz"):
            return proper("dataset", group.config["dataset"])
        path = paths.get(group.data or "") or group.config.get("data_path")
        return PurePath(path).name.removesuffix(".npz") if path else "Own images"

    return {group: title(group) for group in groups}


def _split(group: Group) -> str:
    """Name an even split as papers do: B50 Inc10 has 50 classes first, and B0 Inc10 ten."""
    config = group.config
    if config.get("task_sizes") or config.get("continues") or learns_domains(config):
        return ""
    return f"B{config['init_cls']} Inc{config['increment']}" if group.runs[0].tasks > 1 else ""


def _cuts(setting: Mapping[str, Any], named: Collection[str]) -> str:
    """Say how a benchmark is less than its data set's name promises."""
    given = [key for key in _CUTS if setting.get(key) and key not in named]
    cuts = [_CUTS[key].format(setting[key]) for key in given]
    if setting.get("pooled") and {"train_per_class", "test_per_class"} & {*given}:
        cuts.append("counted in each domain")
    counted = {"class_order", "max_classes"} & {*named, *given}
    if (listed := setting.get("class_order")) and not counted:
        cuts.insert(0, f"{len(listed)} listed classes")
    return ", ".join(cuts)
