"""What results.json holds."""

import statistics
from typing import Any

from ...analysis.metrics import backward_transfer, forgetting
from ...utils.data.scenario import Layout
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


def summarise(config: Config, layout: Layout, progress: Progress) -> dict[str, Any]:
    """AAA is the mean of the accuracies after each task, and Acc the last (Chen et al., 2026)."""
    everywhere = set.intersection(*map(set, progress.tasks))
    keys = [key for key in progress.tasks[-1] if key in everywhere or key.endswith(_LATER_FIGURES)]
    by_task = {key: [record.get(key) for record in progress.tasks] for key in keys}
    summary: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for prefix in (key.removesuffix("top1") for key in keys if key.endswith("top1")):
        if prefix not in ("old_", "new_"):
            curve: list[Any] = by_task[f"{prefix}top1"]
            summary |= {
                f"{prefix}aaa": None if None in curve else _rounded(statistics.fmean(curve)),
                f"{prefix}acc": curve[-1],
            }
    matrix = [record["accuracy_matrix"] for record in progress.tasks]
    return (
        summary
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
        }
    )


def never_ruled(results: dict[str, Any]) -> bool:
    """Say whether all of a run's steps, if it took any, were its base optimizer's alone."""
    return all(rule_steps(phase) == 0 for phase in results["phases"])
