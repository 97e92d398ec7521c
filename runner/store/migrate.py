"""Reading what earlier releases stored. Each function returns it as today's release would.

| Format | First had |
|---|---|
| 1 | A hash of the bytes of every file |
| 2 | A revision for each of about a hundred files, and the user's code by what it does |
| 3 | Revisions by registered name, the labels of each task, and each phase's steps under its rule |
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .files import FORMAT_VERSION

Stored = dict[str, Any]
CLASS_ORDER = "its flatness was measured on batches in class order"


def run_record(record: Stored, config: Mapping[str, Any], folder: Path) -> Stored:
    """Upgrade a run.json, or a line of a file of records."""
    if record["format_version"] == FORMAT_VERSION:
        return record
    from .code.earlier import code_version

    upgraded = record | code_version(record, config, folder) | {"format_version": FORMAT_VERSION}
    if "layout" in record:
        upgraded["layout"] = record["layout"] | {"tasks": [*map(_task, record["layout"]["tasks"])]}
    return upgraded


def _task(task: Stored) -> Stored:
    """Only the number of an extension's known classes was stored. Its images say which they are."""
    task, count = dict(task), task.get("revisited", 0)
    task.pop("revisited", None)
    domain = task["index"] if task["known"] == task["total"] and not count else 0
    first = 0 if domain else task["known"]
    return task | {"labels": [*range(count), *range(first, task["total"])], "domain": domain}


def progress(stored: Stored) -> Stored:
    current = stored["current"]
    return stored | {"current": {"processor_seconds": None if current["step"] else 0.0} | current}


def optimizer(stored: Stored, rule_steps: int, passes: Iterable[float]) -> Stored:
    """Format 1 did not count an optimizer's work, so it gets the plan's estimate."""
    return stored | {"rule": {"tally": [rule_steps, *map(round, passes)]} | stored["rule"]}


def rule_steps(phase: Mapping[str, Any]) -> int | None:
    """Return how many of a phase's steps its rule shaped, or None for an unknown number."""
    plain = phase["optimizer"] == "cflat_plus" and phase["backward_passes"] == phase["steps"]
    return phase.get("rule_steps", None if phase["sharp_epochs"] and not plain else 0)


def measured_in_class_order(options: Mapping[str, Any] | None, entries: Iterable[Any]) -> bool:
    """Format 2 did not shuffle the images if `samples` took all of them."""
    if not options:
        return False
    coupled = options["batchnorm"] == "train" or options["loss"] == "learner"
    batches_matter = coupled or "noise" in options["measures"]
    unshuffled = (entry for entry in entries if not entry.get("shuffled"))
    return batches_matter and any(entry["images"] < options["samples"] for entry in unshuffled)


def wrong_figures(config: Mapping[str, Any], results: Mapping[str, Any] | None) -> list[str]:
    """Say why these results are stale, whatever the revisions of their code."""
    results, tracking = results or {}, config.get("track_flatness")
    earlier = [phase for phase in results.get("phases", ()) if "rule_steps" not in phase]
    smoothed = config.get("label_smoothing") and tracking and tracking["loss"] == "learner"
    faults = {
        CLASS_ORDER: measured_in_class_order(tracking, results.get("flatness", ())),
        "its flatness was measured without label smoothing": earlier and smoothed,
        "its transition did not divide the steps of a short phase": any(
            _is_undivided(config["optimizer"], phase) for phase in earlier
        ),
        "it was tested on training images": results.get("test_images_in_training"),
        "its top1 is from test batches that were sorted by class": "per_image_top1" in results,
    }
    if results.get("versions", {}).get("flad", "").startswith(("0.1.", "0.2.", "0.3.")):
        faults |= _mended_in_release_0_4(config, results)
    return [fault for fault, found in faults.items() if found]


def _mended_in_release_0_4(config: Mapping[str, Any], results: Mapping[str, Any]) -> Stored:
    learner, backbone = config["model_name"], config["convnet_type"]
    by_epoch = learner in ("lae", "coil") and config.get("single_pass")
    unaligned = learner in ("ssiat", "cofima", "bic") and "anytime_auc" in results
    on_vit = any(name in backbone for name in ("vit", "deit", "dino"))
    return {
        "its single pass stayed in the first epoch": by_epoch,
        "its anytime accuracy is from before the head was aligned": unaligned,
        "ASAM scaled only the matrices that are called weight": on_vit
        and config["optimizer"]["name"] == "asam",
        "memory_bytes paid for one of the two backbones that it was scored with": (
            learner in ("foster", "rmm-foster") and config.get("memory_bytes")
        ),
    }


def _is_undivided(optimizer: Mapping[str, Any], phase: Mapping[str, Any]) -> bool:
    scope = optimizer["apply_to"]
    applied = phase["name"] in scope if isinstance(scope, list) else scope == "all" or phase["task"]
    if optimizer["name"] == optimizer["base"] or not (applied and 0 < optimizer["transition"] < 1):
        return False
    return bool(phase["steps"] and (not phase["sharp_epochs"] or phase["steps"] < phase["epochs"]))
