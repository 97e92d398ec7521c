"""Opening a run folder to use its trained models."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..models import Learner, Network
from ..models.core.state import restore_learner
from ..utils.data.image_files import InputFormat
from ..utils.data.listing import some
from ..utils.data.samples import Samples
from ..utils.data.scenario import Layout
from ..utils.data.task_samples import Scenario, union
from ..utils.data.transform import Transform
from ..utils.errors import InputError, StaleRunError
from ..utils.files import Paths, user_path
from ..utils.logs import log
from ..utils.options import parse
from ..utils.seeding import private_randomness
from .config import Config
from .config.plugins import load_plugins, loaded_twins, untrusted
from .config.resolution import resolve
from .config.settings import Machine
from .store.code.running import running_code
from .store.code.version import describe_changes, is_patch
from .store.folder import RunFolder
from .training.device.setup import choose_device, configured
from .training.plan import earlier_layout, new_learner
from .training.run_data import load_data

#: The ways to turn features into a class, and the prefix of their figures in the results.
CLASSIFIERS = {"head": "", "nearest-mean": "nme_"}
_OTHER_IMAGES = "To score other images, use: evaluate RUN --on FOLDER"
Picture = str | Path | Image.Image


def load(
    run: str | Path,
    task: int | None = None,
    *,
    device: str = "cpu",
    data_path: str | Path | None = None,
    plugin: Paths = (),
    trust_plugins: bool = False,
    allow_stale: bool = False,
) -> "TrainedRun":
    """Open a run as it was after `task`, by default its last finished one.

    The folder's own copies of plugins run only with `trust_plugins`. A run whose code has changed
    since it was trained opens only with `allow_stale`.
    """
    load_plugins(plugin)
    folder = RunFolder(user_path(run))
    if not folder.started:
        inside = sorted(str(file.parent) for file in folder.path.glob("*/run.json"))
        hint = f" Name one seed's folder: {', '.join(inside[:3])}" if inside else ""
        raise InputError(f"{folder.path} is not a run folder: it has no run.json.{hint}")
    config = _stored_config(folder, data_path, trust_plugins)
    stored, current = folder.code_version(), running_code(config)
    # The folder's copies of the user's code have other names.
    unpaired = {name for name in stored.code.keys() ^ current.code.keys() if not is_patch(name)}
    changed = [name for name in stored.changed_in(current) if name not in unpaired]
    for change in describe_changes(changed):
        stale = f"Since {folder.path} was trained, {change}, so its model may answer differently."
        if not allow_stale and set(changed) - stored.incomparable():
            raise StaleRunError(f"{stale} Undo the change, or pass --allow-stale to use it anyway.")
        log.warning(stale)
    place = choose_device(parse(Machine, {"device": device}).device)
    return TrainedRun(folder, config, folder.layout(), place, 0).after(task)


def _stored_config(folder: RunFolder, data_path: str | Path | None, trust_plugins: bool) -> Config:
    values = folder.config_values()
    if data_path and "data_path" not in values:
        raise InputError(
            f"--data-path is for your own images after they have moved, but {folder.path} "
            f"was trained on {values['dataset']}, which --data-dir finds. {_OTHER_IMAGES}"
        )
    values |= {"data_path": str(data_path)} if data_path else {}
    if values.get("pretrained_hash") and not Path(values["pretrained"]).exists():
        beside = folder.path / Path(values["pretrained"]).name
        values |= {"pretrained": str(beside)} if beside.exists() else {}
    copies = sorted(str(file) for file in (folder.path / "plugins").glob("*.py"))
    try:
        # The user may have loaded the same code already, by --plugin or in a notebook.
        return resolve(values | {"plugins": loaded_twins(copies)})
    except InputError:
        if not copies:
            raise
        if not trust_plugins:
            raise untrusted(folder.path, ", ".join(copies)) from None
        return resolve(values | {"plugins": copies})


@dataclass(frozen=True)
class TrainedRun:
    """A run as it was after one of its tasks."""

    folder: RunFolder
    config: Config
    layout: Layout
    device: torch.device
    task: int

    @property
    def tasks(self) -> list[int]:
        """The tasks whose weights are saved."""
        saved = self.folder.checkpoints().task_path
        return [task.index for task in self.layout.tasks if saved(task.index).exists()]

    def after(self, task: int | None) -> "TrainedRun":
        """Return the same run after another task."""
        if not (saved := self.tasks) or task not in (None, *saved):
            wanted = "any task" if task is None else f"task {task}"
            raise InputError(f"{self.folder.path} has no checkpoint of {wanted}. It has: {saved}.")
        if task is None and saved[-1] < len(self.layout.tasks) - 1:
            log.warning(
                f"{self.folder.path} has no later checkpoint than that of task {saved[-1]}."
            )
        return replace(self, task=saved[-1] if task is None else task)

    @cached_property
    def learner(self) -> Learner:
        """The learner in eval mode, without gradients."""
        checkpoints, layout = self.folder.checkpoints(), self.layout
        state, _ = checkpoints.load(checkpoints.task_path(self.task))
        learner = new_learner(self.config, layout.input_format, layout, pretrained=False)
        with private_randomness(self.device):
            tasks = layout.tasks[: self.task + 1]
            restore_learner(learner, tasks, state.get("average", state), self.device)
        return learner.eval().requires_grad_(False)

    @property
    def network(self) -> Network:
        return self.learner.network

    @property
    def class_names(self) -> list[str]:
        """The classes so far, in the order of the network's logits."""
        return self.layout.class_names[: self.layout.tasks[self.task].total]

    @property
    def results(self) -> dict[str, Any]:
        """The content of results.json, or what an unfinished run has measured so far."""
        return self.folder.figures() or {}

    @property
    def input_format(self) -> InputFormat:
        """How new image files are read: upright, even if the run's data set is read as stored."""
        return replace(self.layout.input_format, as_stored=False)

    @property
    def transform(self) -> Transform:
        """From framed uint8 pixels (n, height, width, channels) to the network's input."""
        return Transform(self.layout.mean, self.layout.std).to(self.device)

    def preprocess(self, images: Picture | Iterable[Picture]) -> Tensor:
        """Turn image files or Pillow images into the network's input, as testing does."""
        listed = [images] if isinstance(images, Picture) else images
        files = (i if isinstance(i, Image.Image) else str(user_path(i)) for i in listed)
        pixels = np.stack([self.input_format.read(file)[0] for file in files])
        return self.transform(torch.from_numpy(pixels).to(self.device))

    def samples(
        self, split: Literal["train", "test"] = "test", data_dir: str | Path = "data"
    ) -> Samples:
        """Return the run's own images of the tasks so far."""
        if split not in ("train", "test"):
            raise InputError(f"split: must be train or test, not {split!r}.")
        return union(getattr(self.scenario(data_dir), split)[: self.task + 1])

    def scenario(self, data_dir: str | Path = "data") -> Scenario:
        """Load the images that the run was trained and tested on."""
        if "data_path" in self.config.values():
            self._check_classes(user_path(data_dir))
        data = load_data(self.config, user_path(data_dir))
        if data.fingerprint != self.folder.read("run.json")["data"]:
            raise StaleRunError(
                f"The data has changed since {self.folder.path} was trained. {_OTHER_IMAGES}"
            )
        return Scenario(data, self.config.dataset, self.device, self.config.machine.num_workers)

    def arithmetic(self, threads: int | None = None) -> AbstractContextManager[None]:
        """Set the `precision` and `deterministic` that the run was tested under."""
        settings, machine = self.config.settings, self.config.machine
        return configured(self.device, settings.precision, threads, machine.deterministic)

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


def check_classifier(name: str, learner: Learner) -> None:
    if name not in CLASSIFIERS:
        raise InputError(f"classifier: must be {' or '.join(CLASSIFIERS)}, not {name!r}.")
    if name != "head" and learner.class_means is None:
        raise InputError(
            f"{type(learner).__name__} keeps no exemplars, so it has no class means. "
            "Use --classifier head."
        )
