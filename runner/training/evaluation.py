"""Accuracy after a task."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...analysis.metrics import (
    balanced_accuracy,
    class_accuracy,
    hits,
    mean_of_tasks,
    percent,
    percent_of_any,
    within_task,
)
from ...models.core.base import Learner
from ...models.core.network import Network, infer, unit_rows
from ...utils.data import Task
from ...utils.data.samples import Samples
from ...utils.data.task_samples import Scenario, union
from ...utils.errors import FladError, InputError
from .feature_cache import FeatureCache


def nearest_mean_scores(features: Tensor, class_means: Tensor) -> Tensor:
    """Return −‖f/‖f‖ − μ_c‖², up to a constant per image (Rebuffi et al., CVPR 2017)."""
    centre = class_means.mean(0)  # Measured from it, close means stay apart in single precision.
    offsets = class_means - centre
    return 2 * (unit_rows(features) - centre) @ offsets.T - offsets.square().sum(1)


def class_scores(learner: Learner, samples: Samples) -> dict[str, Tensor]:
    """Return the head's and the nearest mean's scores, under their prefixes in the results."""
    return scores_from(learner, *infer(learner.network, samples))


def scores_from(learner: Learner, logits: Tensor, features: Tensor) -> dict[str, Tensor]:
    if logits.shape[1] < learner.task.total:
        raise InputError(
            f"After task {learner.task.index} the network gives {logits.shape[1]} logits for "
            f"{learner.task.total} classes."
        )
    if not torch.isfinite(logits).all():
        raise FladError(f"The network's outputs are not finite after task {learner.task.index}.")
    if learner.class_means is None:
        return {"": logits}
    return {
        "": logits,
        "nme_": nearest_mean_scores(features.double(), learner.class_means.double()),
    }


def figures(scores: Mapping[str, Tensor], labels: Tensor) -> dict[str, Any]:
    """Return each classifier's figures that do not depend on a division into tasks."""
    found: dict[str, Any] = {}
    for prefix, values in scores.items():
        correct = hits(values, labels)
        found |= {
            f"{prefix}top1": percent(correct),
            f"{prefix}top5": percent(hits(values, labels, 5)),
            f"{prefix}balanced_top1": balanced_accuracy(correct, labels),
            f"{prefix}class_accuracy": class_accuracy(correct, labels, values.shape[1]),
        }
    return found


def evaluate(
    learner: Learner,
    tests: list[Samples],
    scores: Mapping[str, Tensor] | None = None,
    features: Tensor | None = None,
) -> dict[str, Any]:
    """Test on the given tasks together, without task identity, in one pass per network.

    A caller that already has their `class_scores` can pass them, and with them the `features`.
    """
    samples, sizes = union(tests), [len(test) for test in tests]
    labels, scores = samples.labels.to(learner.device), scores or class_scores(learner, samples)
    old, new = hits(scores[""], labels).split([sum(sizes[:-1]), sizes[-1]])
    record = figures(scores, labels) | {
        "old_top1": percent_of_any(old),
        "new_top1": percent_of_any(new),
        "one_answer": len(scores[""].argmax(1).unique()) == 1,
    }
    for prefix, values in scores.items():
        parts = hits(values, labels).split(sizes)
        record[f"{prefix}accuracy_matrix"] = [percent_of_any(part) for part in parts]
    for name, network in learner.other_networks().items():
        frozen = learner.feature_parts() == [getattr(network, "backbone", None)]
        if frozen and features is not None and type(network) is Network:
            with torch.no_grad():
                logits = network.eval().classify(features)
        else:
            logits, _ = infer(network, samples)
        record[f"{name}_top1"] = percent(hits(logits, labels))
    for name, logits in learner.other_logits(samples).items():
        record[f"{name}_top1"] = percent(hits(logits, labels))
    return record


def task_aware(
    tasks: list[Task], tests: list[Samples], scores: Mapping[str, Tensor]
) -> dict[str, Any]:
    """Test each task among its own classes, and average over the tasks as Mammoth and FACIL do."""
    record: dict[str, Any] = {}
    for prefix, values in scores.items():
        parts = zip(values.split([*map(len, tests)]), tests, tasks, strict=False)
        row = [
            percent_of_any(within_task(own, test.labels.to(own.device), task.labels))
            for own, test, task in parts
        ]
        record[f"{prefix}task_aware_top1"] = mean_of_tasks(row)
        record[f"{prefix}task_aware_accuracy_matrix"] = row
    return record


def task_record(learner: Learner, scenario: Scenario, cache: FeatureCache) -> dict[str, Any]:
    """Return all that is measured at the end of the learner's task."""
    seen = learner.task.index + 1
    logits, features = cache.infer(learner, tests := scenario.test[:seen])
    record = evaluate(learner, tests, scores := scores_from(learner, logits, features), features)
    if not scenario.has_domains:
        record |= task_aware(scenario.layout.tasks, tests, scores)
    if scenario.validation:
        logits, _ = cache.infer(learner, held_out := scenario.validation[:seen])
        record["val_top1"] = percent(hits(logits, union(held_out).labels.to(logits.device)))
    kept = union(scenario.train[:seen]) if learner.reads_old_data else learner.kept_rows()
    return record | {"kept_images": len(kept)}


def accuracy(network: torch.nn.Module, samples: Samples) -> float:
    logits, _ = infer(network, samples)
    return percent(hits(logits, samples.labels.to(logits.device)))
