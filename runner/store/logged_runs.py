"""A run in a log of PyCIL's or PILOT's, in the terms of our own configs and results."""

from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ...analysis.metrics import backward_transfer, curve_summaries, forgetting
from ...utils.config_files import Values
from ...utils.errors import InputError, UnknownKeyError
from ...utils.logs import silenced
from ..config import Config, without
from ..config.layers import SHORTHANDS
from .log_files import LoggedRun

#: What takes the place of a part that only the user's checkout has, while the rest is checked.
_STAND_INS = {
    "model_name": "replay",
    "dataset": "cifar100",
    "convnet_type": "resnet32",
    "backbone_type": "vit_base_patch16_224",
}
#: These say nothing of the training, or would have us open the files that they name.
_IGNORED = ("config", "device", "nb_classes", "nb_tasks", "num_workers", "plugins", "continues")


class Log(NamedTuple):
    """What a run that is known from a log has in the place of a folder."""

    #: Such as "PyCIL log". It stands where a report names the optimizer, which no log states.
    origin: str
    #: The keys that it states. Its config has the reference code's values for the others.
    stated: set[str]
    config: Values
    identity: Values
    figures: dict[str, Any]
    finished: bool

    @property
    def is_batchwise(self) -> bool:
        """Whether its head was tested by sorted batches, which gives a hint of the task."""
        return "batchwise_top1" in self.figures


def interpreted(run: LoggedRun, data_dir: Path) -> Log:
    settings = without(run.settings, *_IGNORED)
    if settings.get("resume") is False:  # PILOT's FeCAM adds it, from its second seed on.
        del settings["resume"]
    config, foreign = _resolved(settings)
    foreign |= _unused_here(settings, config, foreign)
    origin = _origin(run, config, foreign.pop("optimizer", None))
    if "backbone_type" in foreign:
        foreign["convnet_type"] = foreign.pop("backbone_type")

    # A log that was cut between a task's lines has not finished that task.
    done = min(map(len, run.curves.values())) if "top1" in run.curves else 0
    total = None
    with suppress(InputError):
        total = None if "dataset" in foreign else config.dataset.shape(data_dir).classes
    seen = _classes_seen(run, config, done, total)
    if run.ended and total and seen and seen[-1] < total:
        foreign["max_classes"] = seen[-1]
    figures = _figures(run, config, done, seen)
    if finished := done == len(seen) and (run.ended or total is not None):
        figures |= curve_summaries(figures)

    identity = config.identity() | foreign
    identity["optimizer"] |= {"name": origin}
    stated = {*run.settings, *foreign, "convnet_type"}
    return Log(origin, stated, config.values() | foreign, identity, figures, finished)


def _unused_here(settings: Values, config: Config, foreign: Values) -> Values:
    """The user's own code may read keys for which a learner of ours has no use."""
    keys = [*SHORTHANDS] if "cflat" not in settings and config.optimizer.is_plain else []
    keys += ["T"] if "model_name" in foreign else []
    return {key: settings[key] for key in keys if key in settings}


def _origin(run: LoggedRun, config: Config, unknown_optimizer: Any) -> str:
    origin = "PILOT log" if "backbone_type" in run.settings else "PyCIL log"
    if unknown_optimizer is not None or not config.optimizer.is_plain:
        origin += f" ({unknown_optimizer or config.optimizer.options.name})"
    return f"{origin}, by sorted batch" if config.values().get("batchwise_test") else origin


def _figures(run: LoggedRun, config: Config, done: int, seen: list[int]) -> dict[str, Any]:
    figures: dict[str, Any] = {key: curve[:done] for key, curve in run.curves.items()}
    if config.values().get("batchwise_test"):
        figures["batchwise_top1"] = figures.get("top1", [])
    figures |= _by_group([run.grouped.get(task, {}) for task in range(done)], seen)
    unmeasured: dict[str, Any] = {"phases": [], "seconds": None}
    return figures | {"classes_seen": seen, "class_order": run.class_order} | unmeasured


def _resolved(settings: Values) -> tuple[Config, Values]:
    """Return the config, and the settings that it cannot hold."""
    from ..config.resolution import resolve

    keys, foreign = settings | {"device": ["0"]}, Values()
    while True:
        try:
            with silenced():
                return resolve(keys), foreign
        except InputError as error:
            named = error.keys if isinstance(error, UnknownKeyError) else [str(error).split(":")[0]]
            named = [key.removeprefix("optimizer.") for key in named]
            wrong = [key for key in named if key in keys and key not in foreign]
            if not wrong or {*wrong} & {"seed", "init_cls", "increment"}:
                raise
            for key in wrong:
                foreign[key] = keys.pop(key)
                if key in _STAND_INS:
                    keys[key], foreign[key] = _STAND_INS[key], str(foreign[key])


def _classes_seen(run: LoggedRun, config: Config, done: int, total: int | None) -> list[int]:
    """Return the classes after each task, with the tasks that are still to come."""
    first, step = config.split.init_cls or config.split.increment, config.split.increment
    if run.ended and done and len(run.classes_seen) == done:
        return run.classes_seen
    so_far = first + step * max(done - 1, 0)
    if total is None or total <= so_far - step:
        total = so_far
    last = min(total, so_far) if run.ended else total
    return [*range(first, last, step), last]


def _by_group(grouped: list[dict[str, float]], seen: list[int]) -> dict[str, Any]:
    """PyCIL tests classes in tens. Only where those are the tasks do they give a matrix."""
    names = [f"{start:02}-{end - 1:02}" for start, end in pairwise([0, *seen])]
    matrix = [[row.get(name) for name in names[: task + 1]] for task, row in enumerate(grouped)]
    figures: dict[str, Any] = {"new_top1": [row.get("new") for row in grouped]}
    if not matrix or any(None in row for row in matrix):
        return figures
    summaries = {"forgetting": forgetting(matrix), "backward_transfer": backward_transfer(matrix)}
    return figures | summaries | {"accuracy_matrix": matrix}
