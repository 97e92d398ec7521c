"""Test features that are computed once for each part of a backbone that has stopped changing."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...convs import Backbone
from ...convs.checksums import weight_checksums
from ...models.core.base import Learner
from ...models.core.network import features_of, infer
from ...utils.data.samples import Samples
from ...utils.data.task_samples import union


class FeatureCache:
    """Holds each part's features of each task's test set, for as long as its weights stay."""

    def __init__(self, resumable: Callable[..., AbstractContextManager[None]]) -> None:
        self._resumable = resumable
        self._parts: WeakKeyDictionary[Backbone, tuple[dict[str, int], dict[Samples, Tensor]]]
        self._parts = WeakKeyDictionary()

    @torch.no_grad()
    def infer(self, learner: Learner, tests: list[Samples]) -> tuple[Tensor, Tensor]:
        """Return the network's logits and features on these sets together."""
        if not (parts := learner.feature_parts()):
            with self._resumable(learner.task.index, tests[0].source.labels):
                return infer(learner.network, union(tests))
        features = torch.cat([self._features(*each, tests) for each in enumerate(parts)], 1)
        scores = map(learner.network.eval().classify, features.split(1024))
        return torch.cat(list(scores)), features

    def _features(self, number: int, part: Backbone, tests: list[Samples]) -> Tensor:
        mark = weight_checksums(part)
        if part not in self._parts or self._parts[part][0] != mark:
            self._parts[part] = mark, {}
        kept = self._parts[part][1]
        # Set by set, so that a resumed run forms the same batches and rounds alike.
        for test in (test for test in tests if len(test) and test not in kept):
            with self._resumable("part", number, test.source.labels, outlasts_task=True):
                kept[test] = features_of(part, test)
        return torch.cat([kept[test] for test in tests if len(test)])
