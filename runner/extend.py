"""Teaching a finished run new classes, or more images of the classes that it knows."""

from pathlib import Path
from typing import Any

from ..utils.data import Dataset, TaskOptions
from ..utils.data.listing import some
from ..utils.data.sets.layouts import require_plain_classes
from ..utils.errors import InputError
from ..utils.files import Paths, user_path
from ..utils.logs import log, to_console
from ..utils.options import default_values
from .config import SPLIT_KEYS, Overrides, as_pairs, without
from .config.resolution import load_config
from .load import load
from .run import run_seeds
from .training.plan import added_classes
from .training.trainer import Launch

_FIXED_BY_THE_RUN = ("image_size", "pixel_range", "mean", "std", "stream", "background")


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
    plugin: Paths = (),
    trust_plugins: bool = False,
) -> Any:
    """Start a new run from a finished one and a folder of images, and return what `run` does."""
    parent = load(run, plugin=plugin, trust_plugins=trust_plugins, allow_stale=allow_stale)
    config, path = parent.config, parent.folder.path.resolve()
    if not parent.folder.finished:
        raise InputError(f"{path} is unfinished. Finish it before extending it.")
    if config.dataset.has_domains:
        raise InputError("Only a class-incremental run can be extended.")
    kept = without(config.values(), *type(config.dataset).model_fields, *TaskOptions.model_fields)
    augmentation = config.dataset.model_dump(include={*default_values(Dataset), "copies", "layout"})
    values = (
        kept
        | augmentation
        | config.options.model_dump(mode="json")  # A learner's own keys win.
        | {
            "dataset": "folder",
            "data_path": str(user_path(data_path)),
            "mean": parent.layout.mean,
            "std": parent.layout.std,
            "shuffle": False,
            "continues": str(path),
            "image_size": 32,  # The run's own input format counts.
        }
    )
    folders = user_path(output or path.parent.parent), user_path(data_dir)
    launch = Launch(*folders, fresh, allow_stale, quiet)
    overrides = as_pairs(overrides)
    extension = load_config(values, overrides)
    new, revisited = added_classes(extension, parent.layout, launch.data_dir)
    if not any(key in SPLIT_KEYS for key, _ in overrides):
        extension = load_config(values | {"increment": len(new) or 1}, overrides)
    with to_console(quiet):
        if getattr(extension.dataset, "layout", "") == "auto":
            require_plain_classes(new, parent.layout.class_names)
        for title, names in (("New classes", new), ("More images of known classes", revisited)):
            if names:
                log.info("%s: %s", title, some(names, 20))
        for key in (key for key, _ in overrides if key in _FIXED_BY_THE_RUN):
            log.warning("%s has no effect: an extension reads images as its run did.", key)
        results = run_seeds(extension, launch)
    return results if len(results) > 1 else results[0]
