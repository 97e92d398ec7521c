"""Exemplar memory: herding, budgets and class means."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...convs import Backbone
from ...utils.data.samples import Samples
from ...utils.errors import InputError
from .base import Learner
from .network import infer, unit_rows
from .options import LearnerOptions, MemoryOptions, StandardOptions
from .task_data import TaskData

#: Classes of unlike size are herded together, padded to the largest, up to this many numbers.
_MAX_PADDED = 1 << 22


def herd(classes: Sequence[Tensor], quota: int) -> list[Tensor]:
    """Order up to `quota` images of each class, given their features (Rebuffi et al., CVPR 2017).

    With v the unit features, μ their mean and S the sum of those chosen, the k-th choice minimises
    ‖μ − (S + v)/k‖, that is ‖v‖² − 2·vᵀ(k·μ − S). Ties go to the earliest image.
    """
    longest = max(map(len, classes))
    if len(classes) * longest * classes[0].shape[1] <= _MAX_PADDED:
        return _herd_together(classes, quota, longest)
    # Below 64 rows torch multiplies with another kernel, whose rounding settles ties differently.
    padded = [min(longest, max(64, 1 << len(features).bit_length())) for features in classes]
    orders: dict[int, Tensor] = {}
    for length in set(padded):
        group = [number for number, own in enumerate(padded) if own == length]
        found = _herd_together([classes[number] for number in group], quota, length)
        orders.update(zip(group, found, strict=True))
    return [orders[number] for number in range(len(classes))]


def _herd_together(classes: Sequence[Tensor], quota: int, longest: int) -> list[Tensor]:
    vectors = classes[0].new_zeros(len(classes), longest, classes[0].shape[1], dtype=torch.float64)
    for rows, features in zip(vectors, classes, strict=True):
        rows[: len(features)] = unit_rows(features.double())
    device = vectors.device
    sizes = torch.tensor([len(features) for features in classes], device=device)[:, None]
    mean = vectors.sum(1) / sizes
    padding = torch.arange(longest, device=device) >= sizes
    lengths = vectors.square().sum(2).masked_fill(padding, torch.inf)
    every, wanted, choices = torch.arange(len(classes), device=device), mean.clone(), []
    for _ in range(min(quota, longest)):
        best = (lengths - 2 * (vectors @ wanted[:, :, None])[:, :, 0]).argmin(1)
        lengths.scatter_(1, best[:, None], torch.inf)
        wanted += mean - vectors[every, best]
        choices.append(best)
    order = torch.stack(choices, 1).cpu()
    return [row[: len(features)] for row, features in zip(order, classes, strict=True)]


def class_means(samples: Samples, features: Tensor) -> Tensor:
    """Return the mean unit feature of each class, at unit length."""
    vectors = unit_rows(features)
    sums = [vectors[positions].sum(0) for positions in samples.positions_by_class()]
    return unit_rows(torch.stack(sums))


class ExemplarLearner(Learner):
    """A learner that trains on the new images and on herded exemplars of earlier ones."""

    class Options(StandardOptions, MemoryOptions):
        pass

    listed_under = "exemplars"

    def __init__(self, options: LearnerOptions, new_backbone: Callable[[], Backbone]) -> None:
        super().__init__(options, new_backbone)
        #: Training rows in herding order: one list per class, or per class and domain.
        self.exemplars: list[Tensor] = []

    def before_task(self) -> None:
        if self.options.quota(self._lists_after_task()) < 1:
            key = "memory_per_class" if self.options.fixed_memory else "memory_size"
            raise InputError(f"{key}: too small to keep one exemplar of every class.")
        super().before_task()

    def exemplar_quota(self, lists: int) -> int:
        """Return how many exemplars each list may hold, when so many share the memory."""
        return self.options.quota(lists)

    def describe_memory(self) -> str:
        if self.options.fixed_memory:
            return f"{self.options.memory_per_class} images a class (memory_per_class)"
        return f"{self.options.memory_size} images shared by all classes (memory_size)"

    def kept_rows(self) -> Tensor:
        return torch.cat([*(rows.cpu() for rows in self.exemplars), super().kept_rows()])

    def memory(self, data: TaskData) -> Samples:
        return data.select(torch.cat(self.exemplars)) if self.exemplars else data.new[:0]

    def training_samples(self, data: TaskData) -> Samples:
        return data.new + self.memory(data)

    def expected_images(self, task_sizes: Sequence[int]) -> int:
        lists = self.task.domain * self.task.total or self.task.known
        budget = lists * self.options.quota(lists) if lists else 0
        return task_sizes[-1] + min(budget, sum(task_sizes[:-1]))

    def herded(self, samples: Samples, quota: int) -> Samples:
        """Return up to `quota` exemplars of each class in `samples`, without storing them."""
        return samples[torch.cat(self._choose(samples, infer(self.network, samples)[1], quota))]

    def remember(self, data: TaskData) -> None:
        self.renew_exemplars(data)

    def renew_exemplars(self, data: TaskData, lengths: Sequence[int] = ()) -> None:
        """Shorten the old lists, herd this task's classes, and average each class's exemplars.

        A known class that gets more images is herded from those and its exemplars together.
        `lengths` gives each of this task's classes a quota of its own.
        """
        quota = self.exemplar_quota(self._lists_after_task())
        self.exemplars = [rows[:quota].cpu() for rows in self.exemplars]
        candidates = data.new + self.memory(data)
        features = infer(self.network, candidates)[1]
        positions = torch.arange(len(candidates))
        taught = torch.isin(candidates.labels, data.new.labels)
        if self.task.domain:  # The lists of other domains stay as they are.
            taught[len(data.new) :] = False
        pool = positions[taught]
        orders = self._choose(candidates[pool], features[pool], max(lengths, default=quota))
        limits = lengths or [quota] * len(orders)
        chosen = [pool[order[:limit]] for order, limit in zip(orders, limits, strict=True)]
        for picked in (candidates[order] for order in chosen):
            place = len(self.exemplars) if self.task.domain else int(picked.labels[0])
            self.exemplars[place : place + 1] = [picked.rows]
        kept = torch.cat([*chosen, positions[~taught]])
        self.class_means = class_means(candidates[kept], features[kept])

    def _lists_after_task(self) -> int:
        return self.task.total * (self.task.domain + 1)

    def _choose(self, samples: Samples, features: Tensor, quota: int) -> list[Tensor]:
        classes = samples.positions_by_class()
        if getattr(self.options, "exemplar_selection", None) == "random":
            orders = [torch.randperm(len(positions))[:quota] for positions in classes]
        else:
            orders = herd([features[positions] for positions in classes], quota)
        return [positions[order] for positions, order in zip(classes, orders, strict=True)]
