"""flad-cil: class-incremental learning with any learner under any optimizer.

In a checkout this file stands in for the package's `__init__.py`: `__path__` makes the folders
beside it importable as `flad.models`, `flad.optimizers` and so on. Names load on first use, so
that `--help` need not wait for torch.
"""

import importlib
import importlib.util
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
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
    from flad.runner.predict import predict as predict
    from flad.runner.report import report as report
    from flad.runner.report.rerun import rerun as rerun
    from flad.runner.run import run as run
    from flad.runner.sweep.launch import sweep as sweep
    from flad.runner.trained import load as load
    from flad.utils.data import *  # noqa: F403
    from flad.utils.errors import *  # noqa: F403

__path__ = [str(Path(__file__).parent)]
__version__ = "0.2.0"

_PUBLIC = {
    "convs": "Backbone BackboneSpec CosineHead LinearHead StagedBackbone register_backbone",
    "models": """Branches Epochs ExemplarLearner ExpandingLearner Learner LearnerOptions MainOptions
        LearningRate MemoryOptions Network Phase Schedule StandardOptions TaskData Temperature
        Weight
        batch_gradients distillation frozen_copy infer new_class_cross_entropy register_learner
        PrototypeHead Reservoir ReservoirLearner ScaledCosineHead StepContext by_class cosines
        features_of named_sum note row_norms""",
    "optimizers": "Passes Probe Rule create_optimizer register_optimizer",
    "runner.analyze": "analyze",
    "runner.compare": "compare",
    "runner.evaluate": "evaluate",
    "runner.export": "export",
    "runner.extend": "extend",
    "runner.predict": "predict",
    "runner.report": "report",
    "runner.report.rerun": "rerun",
    "runner.run": "run",
    "runner.sweep.launch": "sweep",
    "runner.trained": "load",
    "utils.data": "Batch Dataset Samples Shape Split Task register_augmentation register_dataset",
    "utils.errors": "FladError InputError StaleRunError",
}
#: Released modules that live elsewhere now: (old package, new package, modules).
_MOVED_MODULES = [
    ("convs", "convs.kernels", "conv_kernels fast_conv fast_norm norm_kernels tensors cpu"),
    ("convs.cpu", "convs.kernels.cpu", "check conv library norm"),
    ("models", "models.core", "base exemplars expansion losses network options phase state"),
    ("runner", "analysis", "figures"),
    ("runner", "runner.config", "optimizer_choice plugins settings"),
    ("runner", "runner.store", "checkpoints fingerprints folder progress results"),
    ("runner", "runner.training", "compilation cuda_graph devices evaluation loop observers"),
    ("runner", "runner.training", "plan sharing signals step"),
    ("runner", "utils", "logs"),
    ("runner.commands", "runner", "contract"),
    ("runner.observers", "runner.training.observers", "accuracy console flatness loggers"),
    ("runner.report", "runner.config", "labels"),
    ("runner.report", "runner.sweep", "runs"),
    ("utils", "analysis", "metrics stability"),
    ("utils.data", "utils.data.sets", "arrays cifar domains download folder imagenet mnist"),
]
#: Released names whose module no longer has them: (old module, new module, names).
_MOVED_NAMES = [
    ("runner.commands.reference", "runner.reference", "Models json_schema reference_page"),
    ("runner.commands.sweep", "runner.commands.report", "report"),
    ("runner.commands.use", "runner.predict", "Classifier"),
]

#: The module that each old module path stands for.
module_homes = {
    f"flad.{old}.{name}": f"flad.{new}.{name}"
    for old, new, names in _MOVED_MODULES
    for name in names.split()
}
#: For (module, name), the module that has the name.
name_homes = {
    ("flad", name): f"flad.{home}" for home, names in _PUBLIC.items() for name in names.split()
} | {
    (f"flad.{old}", name): f"flad.{new}"
    for old, new, names in _MOVED_NAMES
    for name in names.split()
}
#: Each file as it was when it was imported. A later edit is not the code that this process runs.
imported_sources: dict[Path, bytes] = {}
__all__ = sorted(name for module, name in name_homes if module == "flad")


def _find(module: ModuleType, name: str) -> Any:
    """Load a public or moved name, or a package's module, on first use."""
    if home := name_homes.get((module.__name__, name)):
        return getattr(importlib.import_module(home), name)
    inside = f"{module.__name__}.{name}"
    if "__path__" in vars(module) and name.isidentifier() and importlib.util.find_spec(inside):
        return importlib.import_module(inside)
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


def __getattr__(name: str) -> Any:
    return _find(sys.modules[__name__], name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in module_homes:
            sys.modules[module.__name__] = importlib.import_module(module_homes[module.__name__])
            return
        with suppress(OSError):
            imported_sources[Path(self.path).resolve()] = self.get_data(self.path)
        vars(module)["__getattr__"] = lambda name: _find(module, name)
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in module_homes:
            return ModuleSpec(name, _Loader(name, __file__))
        spec = PathFinder.find_spec(name, path) if name.startswith("flad.") else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)
