"""Tiny runs in float64, with random draws that another program can be given too."""

import zlib
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from flad.models import infer
from flad.runner.check.trials import trial
from flad.runner.config.resolution import load_config
from flad.runner.training.observers import Observer
from flad.runner.training.step import Step
from flad.utils.data.task_samples import union

SIZES = [5, 3, 2]
RUN = {
    "dataset": "npz",
    "data_path": "fixed.npz",
    "task_sizes": SIZES,
    "shuffle": False,
    "crop_padding": 0,
    "mean": [0.5],
    "std": [0.25],
    "batch_size": 16,
    "device": "cpu",
    "threads": 1,
}


def images():
    """Return noisy 8×8 patterns: eight of each class to train on, and four to test on."""
    random, arrays = np.random.RandomState(0), {}
    patterns = random.randint(0, 128, (sum(SIZES), 8, 8, 3))
    for part, count in (("train", 8), ("test", 4)):
        labels = arrays[f"y_{part}"] = np.arange(sum(SIZES)).repeat(count)
        noise = random.randint(0, 128, (len(labels), 8, 8, 3))
        arrays[f"x_{part}"] = np.uint8(patterns[labels] + noise)
    return arrays


class Draws:
    """Weights depend on their task and shape, a shuffle on its length, the rest on the step."""

    def __init__(self):
        self.task, self.losses, self._streams = 0, [], {}

    def stream(self, kind):
        name = kind, len(self.losses)
        return self._streams.setdefault(name, self._named(*name))

    def weights(self, kind, shape, first, second):
        random = self._named(self.task, tuple(shape))
        return torch.from_numpy(getattr(random, kind)(first, second, tuple(shape)))

    @staticmethod
    def _named(*name):
        return np.random.RandomState(zlib.crc32(repr(name).encode()))

    @contextmanager
    def in_use(self):
        def filler(kind):
            def fill(tensor, first=0, second=1, **_):
                return tensor.copy_(self.weights(kind, tensor.shape, first, second))

            return fill

        def randperm(count, generator=None, **_):
            random = self.stream("order") if generator is None else self._named(count)
            return torch.from_numpy(random.permutation(count))

        def randint(high, size, **_):
            return torch.as_tensor(self.stream("classes").randint(high, size=size)).long()

        def randn_like(tensor):
            return torch.from_numpy(self.stream("noise").normal(0, 1, tensor.shape))

        def beta(law, shape):
            ends = float(law.concentration1), float(law.concentration0)
            return torch.from_numpy(self.stream("shares").beta(*ends, shape))

        torch.set_default_dtype(torch.float64)
        try:
            with (
                patch.multiple(torch.Tensor, normal_=filler("normal"), uniform_=filler("uniform")),
                patch.multiple(torch, randperm=randperm, randint=randint, randn_like=randn_like),
                patch.object(torch.distributions.Beta, "sample", beta),
            ):
                yield
        finally:
            torch.set_default_dtype(torch.float32)


class FixedRun(Draws, Observer):
    """Holds each step's loss, and each task's results and test logits."""

    def __init__(self, learner, arrays=None, **keys):
        super().__init__()
        self.logits, self.records = [], []
        np.savez(Path(RUN["data_path"]), **arrays or images())
        take = Step.__call__

        def step(*arguments):
            self.losses.append(float(loss := take(*arguments)))
            return loss

        with self.in_use(), patch.object(Step, "__call__", step):
            trial(load_config({"model_name": learner} | RUN | keys), self)

    def task_finished(self, view, record):
        self.learner, self.task = view.learner, self.task + 1
        self.tests = union(view.scenario.test[: self.task])
        self.logits.append(infer(view.learner.network, self.tests)[0])
        self.records.append(record)
