"""Accuracy on the domains that are still to come."""

from typing import Any

from ....analysis.metrics import forward_transfer, hits, percent_of_any
from ....utils.data.task_samples import union
from ..feature_cache import FeatureCache
from . import Observer, View


class Transfer(Observer):
    """Tests the untrained network, and the one after each task, on all later domains."""

    def __init__(self, cache: FeatureCache) -> None:
        self._cache = cache

    def task_started(self, view: View) -> None:
        if view.learner.task.index == 0:
            view.records("later_domains")[:] = [self._later(view)[0]]

    def task_finished(self, view: View, record: dict[str, Any]) -> None:
        (accuracies, right), tests = self._later(view), view.scenario.test
        view.records("later_domains").append(accuracies)
        seen = zip(record["accuracy_matrix"], tests, strict=False)
        right += sum(round((accuracy or 0) / 100 * len(test)) for accuracy, test in seen)
        overall = round(100 * right / len(union(tests)), 2)
        record["all_domains_top1"] = overall if accuracies else record["top1"]

    def results(self, view: View) -> dict[str, Any]:
        tasks, rows = view.scenario.layout.tasks, view.records("later_domains")
        if len(rows) <= len(tasks):  # An earlier release began the run.
            return {"forward_transfer": None}
        before, untrained = [row[0] for row in rows[1:-1]], rows[0]
        defined = tasks[0].total == tasks[-1].total and None not in before
        gain = forward_transfer(before, untrained) if defined else None
        return {
            "forward_transfer": gain,
            "later_domains_matrix": rows[1:],
            "untrained_accuracy": untrained,
        }

    def _later(self, view: View) -> tuple[list[float | None], int]:
        """Return the accuracy on each later domain, and the number of right answers."""
        accuracies: list[float | None] = []
        right = 0
        for test in view.scenario.test[view.learner.task.index + 1 :]:
            logits = self._cache.infer(view.learner, [test])[0] if test else None
            correct = test.labels if logits is None else hits(logits.cpu(), test.labels)
            accuracies.append(percent_of_any(correct))
            right += int(correct.sum())
        return accuracies, right


class FixedTestSet(Observer):
    """With one test set for all tasks, no task has an accuracy of its own to lose or gain."""

    def results(self, view: View) -> dict[str, Any]:
        return dict.fromkeys(("forgetting", "backward_transfer", "forward_transfer"))
