"""Learners. Every file in this folder is loaded when a config is read; these are their tools."""

from ..convs import CosineHead, LinearHead
from ..utils.data import Batch, Samples, Task
from ..utils.errors import InputError
from .core.base import LEARNERS, Learner, register_learner
from .core.exemplars import ExemplarLearner
from .core.expansion import Branches, ExpandingLearner
from .core.losses import distillation, new_class_cross_entropy
from .core.network import Network, batch_gradients, frozen_copy, infer
from .core.options import (
    Epochs,
    LearnerOptions,
    MainOptions,
    MemoryOptions,
    Rate,
    StandardOptions,
    Temperature,
    Weight,
)
from .core.phase import Phase, Schedule, TaskData

__all__ = [
    "LEARNERS",
    "Batch",
    "Branches",
    "CosineHead",
    "Epochs",
    "ExemplarLearner",
    "ExpandingLearner",
    "InputError",
    "Learner",
    "LearnerOptions",
    "LinearHead",
    "MainOptions",
    "MemoryOptions",
    "Network",
    "Phase",
    "Rate",
    "Samples",
    "Schedule",
    "StandardOptions",
    "Task",
    "TaskData",
    "Temperature",
    "Weight",
    "batch_gradients",
    "distillation",
    "frozen_copy",
    "infer",
    "new_class_cross_entropy",
    "register_learner",
]
