"""Learners. A config's `model_name` finds its file in this folder. These are their tools."""

from ..convs import CosineHead, LinearHead
from ..convs.heads import ScaledCosineHead, cosines
from ..utils.data import Task
from ..utils.data.samples import Batch, Samples
from ..utils.errors import InputError
from .core.base import LEARNERS, Learner, register_learner
from .core.exemplars import ExemplarLearner
from .core.expansion import Branches, ExpandingLearner
from .core.network import Network, batch_gradients, features_of, frozen_copy, infer
from .core.options import (
    CosineOptions,
    Epochs,
    LearnerOptions,
    LearningRate,
    MainOptions,
    MemoryOptions,
    StandardOptions,
    Temperature,
    Weight,
)
from .core.phase import Fit, Phase, Schedule
from .core.reservoir import Reservoir, ReservoirLearner
from .core.step import StepContext, by_parameter, named_sum, note, noted
from .core.task_data import TaskData
from .parts.losses import distillation, new_class_cross_entropy, row_norms
from .parts.prototypes import PrototypeHead, by_class
