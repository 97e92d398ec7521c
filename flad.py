"""flad-cil: class-incremental learning with any learner under any optimizer.

In a checkout this file stands in for the package's `__init__.py`: `__path__` makes the folders
beside it importable as `flad.models`, `flad.optimizers` and so on. Names load on first use, so
that `--help` need not wait for torch.
"""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flad.convs import *  # noqa: F403
    from flad.models import *  # noqa: F403
    from flad.optimizers import *  # noqa: F403
    from flad.runner.analyze import analyze as analyze
    from flad.runner.compare import compare as compare
    from flad.runner.evaluate import evaluate as evaluate
    from flad.runner.export import export as export
    from flad.runner.extend import extend as extend
    from flad.runner.load import load as load
    from flad.runner.predict import predict as predict
    from flad.runner.report import report as report
    from flad.runner.rerun import rerun as rerun
    from flad.runner.run import run as run
    from flad.runner.sweep.launch import sweep as sweep
    from flad.utils.data import *  # noqa: F403
    from flad.utils.errors import *  # noqa: F403

__path__ = [str(Path(__file__).parent)]
__version__ = "0.5.0"

_FOLDERS = ("analysis", "convs", "models", "optimizers", "runner", "utils")
_VERBS = "analyze compare evaluate export extend load predict report rerun run"
_PUBLIC = {
    "convs": "Backbone BackboneSpec CosineHead LinearHead StagedBackbone register_backbone",
    "models": """Batch Branches CosineOptions Epochs ExemplarLearner ExpandingLearner Fit Learner
        LearnerOptions LearningRate MainOptions MemoryOptions Network Phase PrototypeHead Reservoir
        ReservoirLearner Samples ScaledCosineHead Schedule StandardOptions StepContext Task TaskData
        Temperature Weight batch_gradients by_class by_parameter cosines distillation features_of
        frozen_copy infer named_sum new_class_cross_entropy note noted register_learner
        row_norms""",
    "optimizers": "Passes Probe Rule create_optimizer register_base_optimizer register_optimizer",
    "runner.sweep.launch": "sweep",
    "utils.data": "Dataset Shape Split register_augmentation register_dataset",
    "utils.errors": "FladError InputError StaleRunError",
} | {f"runner.{verb}": verb for verb in _VERBS.split()}
_HOMES = {name: home for home, names in _PUBLIC.items() for name in names.split()}
__all__ = sorted(_HOMES)

#: The source files as they were imported. A later edit is not the code that this process runs.
_sources = {
    path.relative_to(__path__[0]).as_posix(): path.read_bytes()
    for folder in _FOLDERS
    for path in Path(__path__[0], folder).rglob("[!.]*")
    if path.suffix in (".py", ".cpp", ".h")
}


class _SourceReader:
    """Reads a module's file anew as Python imports it, which may be long after an edit."""

    def find_spec(self, name: str, *_: object) -> None:
        stem = name.removeprefix("flad.").replace(".", "/")
        for file in (f"{stem}.py", f"{stem}/__init__.py") if name.startswith("flad.") else ():
            if (path := Path(__path__[0], file)).is_file():
                _sources[file] = path.read_bytes()


sys.meta_path.insert(0, _SourceReader())


def __getattr__(name: str) -> Any:
    if name in _FOLDERS:
        return importlib.import_module(f"flad.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'flad' has no attribute {name!r}")
    return getattr(importlib.import_module(f"flad.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
