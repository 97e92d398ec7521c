"""Teaching a finished run new classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..utils.data import Dataset, TaskOptions
from ..utils.errors import InputError
from ..utils.files import user_path
from ..utils.options import default_values
from .config import SPLIT_KEYS, Overrides, as_pairs, load_config, without
from .run import Launch, run_seeds
from .trained import open_run


def extend(
    run: str | Path,
    data_path: str | Path,
    overrides: Overrides = None,
    *,
    output: str | Path | None = None,
    data_dir: str | Path = "data",
    fresh: bool = False,
    allow_stale: bool = False,
    quiet: bool = False,
    plugins: Sequence[str] = (),
    trust_plugins: bool = False,
) -> Any:
    """Start a new run from a finished one and a folder of images, and return what `run` does."""
    parent = open_run(run, plugins, trust_plugins)
    config, path = parent.config, parent.folder.path.resolve()
    if not parent.folder.finished:
        raise InputError(f"{path} is unfinished. Finish it before extending it.")
    if config.learner.reads_old_data or config.dataset.domains() is not None:
        raise InputError(
            "Only a class-incremental run whose learner needs no old data can be extended."
        )
    kept = without(config.values(), *type(config.dataset).model_fields, *TaskOptions.model_fields)
    augmentation = config.dataset.model_dump(include=set(default_values(Dataset)))
    values = (
        kept
        | augmentation
        | {
            "dataset": "folder",
            "data_path": str(user_path(data_path)),
            "mean": parent.layout.mean,
            "std": parent.layout.std,
            "shuffle": False,
            "continues": str(path),
        }
    )
    launch = Launch(
        user_path(output or path.parent.parent), user_path(data_dir), fresh, allow_stale, quiet
    )
    overrides = as_pairs(overrides)
    extension = load_config(values, overrides)
    if not any(key in SPLIT_KEYS for key, _ in overrides):
        split = extension.split
        count = split.max_classes or len(
            split.class_order or extension.dataset.class_names(launch.data_dir)
        )
        extension = load_config(values | {"increment": count}, overrides)
    results = run_seeds(extension, launch)
    return results if len(results) > 1 else results[0]
