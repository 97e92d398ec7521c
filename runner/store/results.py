"""What results.json holds."""

from typing import Any

import numpy as np

from ...analysis.class_groups import base_and_novel, by_shots
from ...analysis.metrics import backward_transfer, curve_summaries, forgetting
from ...utils.data.scenario import ScenarioData
from ..config import Config
from .files import FORMAT_VERSION
from .migrate import rule_steps
from .progress import Progress

#: An earlier release did not measure these, so a run that it began has them for later tasks.
_LATER_FIGURES = (
    *("balanced_top1", "class_accuracy", "kept_images", "sizes"),
    *("task_aware_top1", "task_aware_accuracy_matrix", "all_domains_top1"),
)


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 4)


def summarise(config: Config, data: ScenarioData, progress: Progress) -> dict[str, Any]:
    everywhere, layout = set.intersection(*map(set, progress.tasks)), data.layout
    keys = [key for key in progress.tasks[-1] if key in everywhere or key.endswith(_LATER_FIGURES)]
    by_task: dict[str, Any] = {key: [record.get(key) for record in progress.tasks] for key in keys}
    if not config.dataset.has_domains:
        by_task |= _class_groups(config, data, by_task)
    matrix = by_task["accuracy_matrix"]
    peaks: list[Any] = [phase.get("peak_memory_bytes") for phase in progress.phases]
    return (
        {"format_version": FORMAT_VERSION}
        | curve_summaries(by_task)
        | {"nme_top1": None, "nme_top5": None}
        | by_task
        | {
            "forgetting": _rounded(forgetting(matrix)),
            "backward_transfer": _rounded(backward_transfer(matrix)),
            "seed": config.seed,
            "train_seed": config.train_seed,
            # Reports load no plugin. A subclass is another method, and inherits no title.
            "title": vars(config.learner).get("title") or None,
            "upper_bound": config.learner.upper_bound,
            "recipe": config.settings.recipe,
            "class_order": layout.class_order,
            "class_names": layout.class_names,
            "classes_seen": [task.total for task in layout.tasks],
            "phases": progress.phases,
            "seconds": round(progress.seconds, 3),
            "peak_memory_bytes": None if None in peaks else max(peaks, default=None),
        }
    )


def _class_groups(config: Config, data: ScenarioData, by_task: dict[str, Any]) -> dict[str, Any]:
    tasks = data.layout.tasks
    tested = [int((data.test.tasks == task.index).sum()) for task in tasks]
    found = {}
    if not any(task.revisited for task in tasks):  # Such a task has base classes too.
        found = base_and_novel(by_task["accuracy_matrix"], by_task["top1"], tested)
    # An extension has only the exemplars of the earlier classes.
    if not config.machine.continues and not config.split.shots and "class_accuracy" in by_task:
        images = np.bincount(data.train.labels, minlength=tasks[-1].total)
        found |= by_shots(by_task["class_accuracy"], images.tolist())
    return found


def never_ruled(results: dict[str, Any]) -> bool:
    """Say whether all of a run's steps, if it took any, were its base optimizer's alone."""
    return all(rule_steps(phase) == 0 for phase in results["phases"])
