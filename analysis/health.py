"""Telling, from a run's results, training that was finite but learned nothing."""

from collections.abc import Mapping
from typing import Any

#: Classes are rarely of quite equal size, so a guess can score a little above 1/classes.
_GUESS = 102


def dead_tasks(results: Mapping[str, Any]) -> dict[int, str]:
    """Say, for each task whose training was dead, how that shows.

    Forgetting alone is no sign of it, since the new classes are then still known. Nor is a first
    task of one class, in which there is nothing to learn, nor failing to learn from a few shots.
    """
    seen, found = results["classes_seen"], {}
    # A later phase, such as a fit of prototypes, learns the class whatever the loss was.
    last_losses = {phase["task"]: phase.get("final_loss") for phase in results["phases"]}
    flat = results.get("one_answer") or [False] * len(seen)
    for task, (top1, new) in enumerate(zip(results["top1"], results["new_top1"], strict=True)):
        total, added = seen[task], seen[task] - (seen[task - 1] if task else 0)
        tested = total - results.get("untested_classes", 0)
        if total == 1 or new is None:
            continue
        if task and results.get("shots"):
            new = top1
        if last_losses.get(task) == 0 and added == 1:
            found[task] = "its loss is exactly 0"
        elif flat[task] and tested > 1:
            found[task] = "the network gives one answer for every test image"
        elif min(top1, new) <= _GUESS / total:
            classes = "all classes" if top1 <= new else "its new classes"
            found[task] = f"{min(top1, new):.1f}% on {classes} is no better than a guess"
    return found


def usual_causes(results: Mapping[str, Any], task: int) -> str:
    """Name what can have caused dead training in this task, as it was trained."""
    if not any(phase["steps"] for phase in results["phases"] if phase["task"] == task):
        return (
            "This task takes no gradient step, so the backbone's features probably do not tell "
            "these classes apart. Check its weights, and that the images and labels are right."
        )
    return (
        "The usual causes are too high a learning rate, too few steps, and a task of one class "
        "without exemplars."
    )


def describe_dead(results: Mapping[str, Any]) -> str:
    """Return one line on a run's dead training, or an empty one if it had none."""
    tasks = dead_tasks(results)
    if not tasks:
        return ""
    more = f" (and in {len(tasks) - 1} later)" if len(tasks) > 1 else ""
    return f"dead training in task {min(tasks)}{more}: {tasks[min(tasks)]}"
