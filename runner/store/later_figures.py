"""Figures that earlier releases did not store, worked out from those that they did."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...analysis.class_groups import base_and_novel, by_shots
from ...analysis.health import describe_dead
from ...analysis.metrics import curve_summaries
from ...utils.data import DATASETS, TaskOptions
from ...utils.errors import InputError
from ...utils.options import parse

Results = dict[str, Any]


def with_later_figures(config: Mapping[str, Any], results: Results) -> Results:
    new_classes = [total - known for known, total in pairwise([0, *results["classes_seen"]])]
    if "base_top1" in results or "domain_names" in results or not any(new_classes[1:]):
        return results
    if config.get("continues"):  # Its later tasks may have images of base classes.
        return results
    # Most test sets have as many images of each class. For the others, this finds no novel_top1.
    found = base_and_novel(results["accuracy_matrix"], results["top1"], new_classes)
    if config.get("shots"):
        results = results | {"shots": config["shots"]}
        results["dead"] = describe_dead(results) or None
    elif results.get("class_accuracy") and (images := _long_tail(config, results)):
        found |= by_shots(results["class_accuracy"], images)
    return results | curve_summaries(found) | found


def _long_tail(config: Mapping[str, Any], results: Results) -> list[int] | None:
    """Return each class's number of training images, if the config says what they were."""
    dataset = DATASETS.get(config["dataset"])
    if not dataset or config.get("imbalance_factor", 1) == 1 or config["label_noise"]:
        return None
    try:
        shape = parse(dataset, {}).shape(Path("data"))
    except InputError:
        return None
    split = parse(
        TaskOptions, {key: config[key] for key in ("imbalance_factor", "imbalance_order")}
    )
    available = shape.train_size / shape.classes
    first, total = results["classes_seen"][0], results["classes_seen"][-1]
    usual = min(available, config["train_per_class"] or available)
    images = split.image_limits(usual, total, first, config["seed"]).astype(int).tolist()
    return images if sum(images[:first]) == results["phases"][0]["images"] else None
