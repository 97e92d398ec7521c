"""Stored figures that an earlier release measured wrongly."""

from collections.abc import Iterable, Mapping
from typing import Any

CLASS_ORDER = "its flatness was measured on batches in class order"


def measured_in_class_order(options: Mapping[str, Any] | None, entries: Iterable[Any]) -> bool:
    """Release 0.2 did not shuffle the images if `samples` took all of them."""
    if not options:
        return False
    batches_matter = (
        "noise" in options["measures"]
        or options["batchnorm"] == "train"
        or options["loss"] == "learner"
    )
    unshuffled = (entry for entry in entries if not entry.get("shuffled"))
    return batches_matter and any(entry["images"] < options["samples"] for entry in unshuffled)


def wrong_figures(config: Mapping[str, Any], results: Mapping[str, Any] | None) -> list[str]:
    """Say why these results are stale, whatever the revisions of their code."""
    entries = (results or {}).get("flatness", ())
    return [CLASS_ORDER] * measured_in_class_order(config.get("track_flatness"), entries)
