"""Accuracy after a task."""

from typing import Any

import torch
from torch import Tensor

from ...analysis.metrics import hits, percent
from ...models import Learner, infer
from ...models.core.network import unit_rows
from ...utils.data import Samples
from ...utils.data.scenario import union
from ...utils.errors import FladError


def nearest_mean_scores(features: Tensor, class_means: Tensor) -> Tensor:
    """Return −‖f/‖f‖ − μ_c‖², up to a constant per image (Rebuffi et al., CVPR 2017)."""
    means = class_means.double()
    return 2 * unit_rows(features.double()) @ means.T - means.square().sum(1)


def evaluate(learner: Learner, tests: list[Samples]) -> dict[str, Any]:
    """Test on the given tasks together, without task identity, in one pass per network."""
    samples, sizes = union(tests), [len(test) for test in tests]
    labels = samples.labels.to(learner.device)
    logits, features = infer(learner.network, samples)
    if not torch.isfinite(logits).all():
        raise FladError(f"The network's outputs are not finite after task {learner.task.index}.")
    correct = hits(logits, labels)
    record = {
        "top1": percent(correct),
        "top5": percent(hits(logits, labels, 5)),
        "old_top1": percent(correct[: -sizes[-1]]) if len(tests) > 1 else None,
        "new_top1": percent(correct[-sizes[-1] :]),
        "accuracy_matrix": [percent(part) for part in correct.split(sizes)],
        "one_answer": len(logits.argmax(1).unique()) == 1,
    }
    if learner.class_means is not None:
        scores = nearest_mean_scores(features, learner.class_means)
        correct = hits(scores, labels)
        record |= {
            "nme_top1": percent(correct),
            "nme_top5": percent(hits(scores, labels, 5)),
            "nme_accuracy_matrix": [percent(part) for part in correct.split(sizes)],
        }
    for name, network in learner.other_networks().items():
        record[f"{name}_top1"] = accuracy(network, samples)
    return record


def accuracy(network: torch.nn.Module, samples: Samples) -> float:
    logits, _ = infer(network, samples)
    return percent(hits(logits, samples.labels.to(logits.device)))
