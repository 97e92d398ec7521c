"""Reinforced memory management, with given rates."""

import math
import statistics
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch.nn import functional as F

from . import ExemplarLearner, InputError, MemoryOptions, Samples, TaskData, register_learner
from .foster import FOSTER
from .icarl import ICaRL

Shares = Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=1)]
AS_IN_PYCIL = {"rank_in_eval_mode": False}


class RateOptions(MemoryOptions):
    """How each task divides the memory."""

    defaults = {"fixed_memory": False}
    former_defaults = AS_IN_PYCIL

    m_rate_list: Shares = Field(
        [0.8, 0.8, 0.6, 0.6, 0.6, 0.6],
        description="Each task's share r of new images given up for exemplars. The last repeats.",
    )
    c_rate_list: Shares = Field(
        [0.0, 0.0, 0.1, 0.1, 0.1, 0.0],
        description="Each task's share c of a quota moved to easy classes. The last repeats.",
    )
    images_per_class: int | None = Field(
        None, ge=1, description="n in the budget; null is the size of the largest class so far."
    )
    rank_in_eval_mode: bool = Field(
        True, description="Rank the first task's classes without moving BatchNorm's statistics."
    )

    def switched_off(self) -> dict[str, str]:
        return super().switched_off() | {"memory_per_class": "the rates set each class's quota"}


class RMM(ExemplarLearner):
    """Trades new images for exemplars, and hard classes' for easy ones' (Liu et al., NeurIPS 2021).

    A later task trains on a share 1 − r of its images, and the budget is M + r·N·n, for tasks of N
    classes with n images each. Of a quota m, the new classes whose cross-entropy is above the
    median keep m·(1 − c), and the others m·(1 + c).
    """

    needs_new_classes = "its budget trades images of new classes for exemplars of old ones"
    trial_keys = {"m_rate_list": [0.25], "c_rate_list": [0.25]}

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("prefix") == "pretrain-rmm" and "m_rate_list" not in values:
            raise InputError(
                "This config belongs to PyCIL's search for RMM's rates, a separate program that "
                "trains an agent on hundreds of whole runs. This toolbox does not search. Give "
                "m_rate_list and c_rate_list, as exps/rmm-icarl.json and exps/rmm-foster.json do."
            )
        if values.get("fixed_memory"):
            raise InputError("fixed_memory: must be false, since RMM's rates set the quotas.")
        return values | {"fixed_memory": False}

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        return AS_IN_PYCIL | values

    def describe_memory(self) -> str:
        return (
            f"{self.options.memory_size} images (memory_size), and as many more as a task gives up "
            "of its new ones (m_rate_list)"
        )

    def before_task(self) -> None:
        super().before_task()
        task = self.task
        if task.index == 0:
            self.budget: int = self.options.memory_size
            self.class_size, later = 0, task.planned_tasks - 1
            rest = task.planned_classes - task.total
            self.increment = math.ceil(rest / later) if later > 0 else task.total
        elif task.index == 1 and task.new:
            self.increment = task.new

    def rates(self, index: int) -> tuple[float, float]:
        """Return r and c of a task."""
        r, c = self.options.m_rate_list, self.options.c_rate_list
        return r[min(index, len(r) - 1)], c[min(index, len(c) - 1)]

    def budget_at(self, rate: float, classes: int, class_size: int) -> int:
        size = self.options.images_per_class or class_size
        return min(classes * size - 1, self.options.memory_size + int(rate * self.increment * size))

    def exemplar_quota(self, lists: int) -> int:
        return max(1, self.budget // lists)

    def training_samples(self, data: TaskData) -> Samples:
        rate = self.rates(self.task.index)[0]
        if self.task.index == 0 or not rate:
            return super().training_samples(data)
        drawn = [
            rows[torch.randint(len(rows), (max(1, int((1 - rate) * len(rows))),))]
            for rows in data.new.positions_by_class()
        ]
        return data.new[torch.cat(drawn)] + self.memory(data)

    def expected_images(self, task_sizes: Sequence[int]) -> int:
        index, known = self.task.index, self.task.known
        if index == 0:
            return task_sizes[-1]
        given_up = [rate for earlier in range(index) if (rate := self.rates(earlier)[0])]
        size = sum(task_sizes[:-1]) // known
        stored = self.budget_at(given_up[-1] if given_up else 0, known, size) // known * known
        return max(1, round((1 - self.rates(index)[0]) * task_sizes[-1])) + stored

    def remember(self, data: TaskData) -> None:
        rate, shift = self.rates(self.task.index)
        classes = [data.new[positions] for positions in data.new.positions_by_class()]
        self.class_size = max(self.class_size, *map(len, classes))
        if rate:
            self.budget = self.budget_at(rate, self.task.total, self.class_size)
        # PyCIL leaves its first network in training mode here, so the statistics move.
        self.network.train(self.task.index == 0 and not self.options.rank_in_eval_mode)
        ranked = shift or self.network.training
        losses = [self.mean_loss(samples) if ranked else 0 for samples in classes]
        median, quota = statistics.median(losses), self.exemplar_quota(self.task.total)
        factors = [1 - shift if loss > median else 1 + shift for loss in losses]
        self.renew_exemplars(data, [max(1, int(quota * factor)) for factor in factors])

    def mean_loss(self, samples: Samples) -> float:
        logits = torch.cat([self.network(batch.images).logits for batch in samples.batches(128)])
        return float(F.cross_entropy(logits, samples.labels.to(logits.device)))


@register_learner("rmm-icarl")
class RMMWithICaRL(RMM, ICaRL):
    """iCaRL, with its memory divided by RMM's given rates (Liu et al., NeurIPS 2021)."""

    class Options(RateOptions, ICaRL.Options):
        pass


@register_learner("rmm-foster")
class RMMWithFOSTER(RMM, FOSTER):
    """FOSTER, with its memory divided by RMM's given rates (Liu et al., NeurIPS 2021)."""

    class Options(RateOptions, FOSTER.Options):
        defaults = {"m_rate_list": [0.3, 0.3, 0.3, 0.4, 0.4, 0.4], "beta1": 0.97}
