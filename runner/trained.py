"""Opening a run folder to use its trained models."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch

from ..models import Learner
from ..models.core.state import restore_learner
from ..utils.data.listing import some
from ..utils.data.scenario import Layout, Scenario
from ..utils.errors import InputError, StaleRunError
from ..utils.files import user_path
from ..utils.options import parse
from .config import Config, resolve, untrusted
from .config.plugins import load_plugins, loaded_twins
from .config.settings import Machine
from .run import load_data
from .store.fingerprints import Stamp, describe_changes
from .store.folder import RunFolder
from .training.devices import choose_device, configured
from .training.plan import earlier_layout, new_learner

log = logging.getLogger("flad")
#: The ways to turn features into a class, and the prefix of their figures in the results.
CLASSIFIERS = {"head": "", "nearest-mean": "nme_"}
_OTHER_IMAGES = "To score other images, use: evaluate RUN --on FOLDER"


@dataclass(frozen=True)
class TrainedRun:
    folder: RunFolder
    config: Config
    layout: Layout

    @classmethod
    def open(
        cls, path: str | Path, trust_plugins: bool = False, data_path: str | None = None
    ) -> "TrainedRun":
        """Read a run folder. Its copies of plugins run only with `trust_plugins`."""
        folder = RunFolder(user_path(path))
        if not folder.started:
            inside = sorted(str(file.parent) for file in folder.path.glob("*/run.json"))
            hint = f" Name one seed's folder: {', '.join(inside[:3])}" if inside else ""
            raise InputError(f"{folder.path} is not a run folder: it has no run.json.{hint}")
        record, values = folder.read("run.json"), folder.config_values()
        copies = sorted(str(file) for file in (folder.path / "plugins").glob("*.py"))
        if data_path and "data_path" not in values:
            raise InputError(
                f"--data-path is for your own images after they have moved, but {folder.path} "
                f"was trained on {values['dataset']}, which --data-dir finds. {_OTHER_IMAGES}"
            )
        values |= {"plugins": []} | ({"data_path": data_path} if data_path else {})
        if values.get("pretrained_hash") and not Path(values["pretrained"]).exists():
            beside = folder.path / Path(values["pretrained"]).name
            values |= {"pretrained": str(beside)} if beside.exists() else {}
        try:
            # The user may have loaded the same code already, by --plugin or in a notebook.
            config = resolve(values | {"plugins": loaded_twins(copies)})
        except InputError:
            if not copies:
                raise
            if not trust_plugins:
                raise untrusted(folder.path, ", ".join(copies)) from None
            config = resolve(values | {"plugins": copies})
        stored, current = folder.stamp(), Stamp.of(config)
        known = stored.code.keys() & current.code.keys()
        for change in describe_changes([n for n in stored.changed_in(current) if n in known]):
            log.warning("Since %s was trained, %s.", folder.path, change)
        return cls(folder, config, Layout.from_json(record["layout"]))

    def finished_tasks(self) -> list[int]:
        checkpoints = self.folder.checkpoints()
        return [
            task.index for task in self.layout.tasks if checkpoints.task_path(task.index).exists()
        ]

    def learner(self, task: int | None = None, device: torch.device | None = None) -> Learner:
        """Return the learner as it was after `task` (default: the last finished), in eval mode."""
        finished = self.finished_tasks()
        if not finished or (task is not None and task not in finished):
            wanted = "any task" if task is None else f"task {task}"
            raise InputError(
                f"{self.folder.path} has no checkpoint of {wanted}. It has: {finished}."
            )
        if task is None:
            task = finished[-1]
            if task < len(self.layout.tasks) - 1:
                log.warning(
                    "%s has no later checkpoint than that of task %d.", self.folder.path, task
                )
        checkpoints = self.folder.checkpoints()
        state, _ = checkpoints.load(checkpoints.task_path(task))
        learner = new_learner(self.config, self.layout.framing, self.layout, pretrained=False)
        restore_learner(
            learner,
            self.layout.tasks[: task + 1],
            state.get("average", state),
            device or torch.device("cpu"),
        )
        return learner.eval().requires_grad_(False)

    def scenario(self, data_dir: Path, device: torch.device) -> Scenario:
        """Load the images that the run was trained and tested on."""
        if "data_path" in self.config.values():
            self._check_classes(data_dir)
        data = load_data(self.config, data_dir)
        if data.fingerprint != self.folder.read("run.json")["data"]:
            raise StaleRunError(
                f"The data has changed since {self.folder.path} was trained. {_OTHER_IMAGES}"
            )
        return Scenario(data, self.config.dataset, device, self.config.machine.num_workers)

    def arithmetic(
        self, device: torch.device, threads: int | None = None
    ) -> AbstractContextManager[None]:
        """Set the `precision` and `deterministic` that the run was tested under."""
        settings, machine = self.config.settings, self.config.machine
        return configured(device, settings.precision, threads, machine.deterministic)

    def _check_classes(self, data_dir: Path) -> None:
        """Name a wrong `data_path`, before it fails on a key that the user has not touched."""
        path = self.config.values()["data_path"]
        if path and not Path(path).exists():
            raise InputError(
                f"{path} does not exist. If the run's images have moved, pass --data-path. "
                f"{_OTHER_IMAGES}"
            )
        found, first = set(self.config.dataset.class_names(data_dir)), 0
        if self.config.machine.continues:
            first = earlier_layout(self.config).tasks[-1].total
        if missing := [name for name in self.layout.class_names[first:] if name not in found]:
            raise StaleRunError(
                f"{path or data_dir} does not hold the images that {self.folder.path} was trained "
                f"on: it lacks the classes {some(missing, 20)}. {_OTHER_IMAGES}"
            )


def open_run(
    path: str | Path,
    plugins: Sequence[str] = (),
    trust_plugins: bool = False,
    data_path: str | Path | None = None,
) -> TrainedRun:
    """Open a run folder, after loading the user's own copies of its plugins."""
    load_plugins(plugins)
    return TrainedRun.open(path, trust_plugins, None if data_path is None else str(data_path))


def check_classifier(name: str, learner: Learner) -> None:
    if name not in CLASSIFIERS:
        raise InputError(f"classifier: must be {' or '.join(CLASSIFIERS)}, not {name!r}.")
    if name != "head" and learner.class_means is None:
        raise InputError(
            f"{type(learner).__name__} keeps no exemplars, so it has no class means. "
            "Use --classifier head."
        )


def named_device(name: str) -> torch.device:
    return choose_device(parse(Machine, {"device": name}).device)
