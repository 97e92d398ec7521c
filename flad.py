"""flad-cil: class-incremental learning with any learner under any optimizer.

In a checkout this file stands in for the package's `__init__.py`: `__path__` makes the folders
beside it importable as `flad.models`, `flad.optimizers` and so on.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parent)]

from flad.convs import Backbone, BackboneSpec, StagedBackbone, register_backbone
from flad.models import (
    Batch,
    Branches,
    CosineHead,
    Epochs,
    ExemplarLearner,
    ExpandingLearner,
    Learner,
    LearnerOptions,
    LinearHead,
    MainOptions,
    MemoryOptions,
    Network,
    Phase,
    Rate,
    Samples,
    Schedule,
    StandardOptions,
    Task,
    TaskData,
    Temperature,
    Weight,
    batch_gradients,
    distillation,
    frozen_copy,
    infer,
    new_class_cross_entropy,
    register_learner,
)
from flad.optimizers import Passes, Probe, Rule, create_optimizer, register_optimizer
from flad.runner.devices import VERSION
from flad.runner.run import run
from flad.utils.data import Dataset, Shape, Split, register_dataset
from flad.utils.errors import FladError, InputError, StaleRunError

__version__ = VERSION
__all__ = [
    "Backbone",
    "BackboneSpec",
    "Batch",
    "Branches",
    "CosineHead",
    "Dataset",
    "Epochs",
    "ExemplarLearner",
    "ExpandingLearner",
    "FladError",
    "InputError",
    "Learner",
    "LearnerOptions",
    "LinearHead",
    "MainOptions",
    "MemoryOptions",
    "Network",
    "Passes",
    "Phase",
    "Probe",
    "Rate",
    "Rule",
    "Samples",
    "Schedule",
    "Shape",
    "Split",
    "StagedBackbone",
    "StaleRunError",
    "StandardOptions",
    "Task",
    "TaskData",
    "Temperature",
    "Weight",
    "batch_gradients",
    "create_optimizer",
    "distillation",
    "frozen_copy",
    "infer",
    "new_class_cross_entropy",
    "register_backbone",
    "register_dataset",
    "register_learner",
    "register_optimizer",
    "run",
]
