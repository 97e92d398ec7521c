"""Going on from a finished run with new classes, without its training images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..models import ExemplarLearner, Learner
from ..utils.data import Shape, Split
from ..utils.data.decoding import read_images
from ..utils.data.image_files import Framing, ImageFiles
from ..utils.data.scenario import (
    Assigned,
    Layout,
    ScenarioData,
    assign_test,
    fingerprint,
    join,
    load_scenario,
    load_split,
)
from ..utils.data.sets.folder import Folder
from ..utils.errors import InputError
from ..utils.files import digest
from .config import Config, resolve
from .store.checkpoints import load_file, save_file
from .store.folder import RunFolder
from .store.progress import Progress


def save_memory(path: Path, config: Config, learner: Learner, data: ScenarioData) -> None:
    """Store the exemplars' images, and the test images unless they can be loaded by name."""
    lists = learner.exemplars if isinstance(learner, ExemplarLearner) else []
    rows = torch.cat(lists).cpu().numpy() if lists else np.zeros(0, np.int64)
    exemplars = data.train[rows]
    if isinstance(exemplars.images, ImageFiles):
        files = [Path(f).read_bytes() if isinstance(f, str) else f for f in exemplars.images.files]
        exemplars = replace(exemplars, images=replace(exemplars.images, files=files))
    content = {"exemplars": _pack(exemplars), "list_sizes": [len(rows) for rows in lists]}
    if config.dataset.users_own or isinstance(data.test.images, ImageFiles):
        content["test"] = _pack(data.test)
    save_file(path, "memory", content)


def _pack(part: Assigned) -> dict[str, Any]:
    images: Any = part.images
    if isinstance(images, ImageFiles):
        images = [
            f if isinstance(f, str) else torch.frombuffer(bytearray(f), dtype=torch.uint8)
            for f in images.files
        ]
    else:
        images = torch.tensor(images)
    return {
        "images": images,
        "labels": torch.tensor(part.labels),
        "tasks": torch.tensor(part.tasks),
    }


def _unpack(stored: dict[str, Any], layout: Layout) -> Assigned:
    images = stored["images"]
    if isinstance(images, list):
        files = [file if isinstance(file, str) else file.numpy().tobytes() for file in images]
        images = ImageFiles(files, layout.framing)
    else:
        images = images.numpy()
    return Assigned(images, stored["labels"].numpy(), stored["tasks"].numpy())


def load_extension(config: Config, data_dir: Path) -> ScenarioData:
    """Put the earlier run's exemplars and test images before the new classes."""
    parent = RunFolder(Path(str(config.machine.continues)))
    record, memory = parent.read("run.json"), load_file(parent.path / "memory.pt", "memory")
    old = Layout.from_json(record["layout"])
    exemplars = _unpack(memory["exemplars"], old)
    streamed = isinstance(exemplars.images, ImageFiles)
    if not isinstance(config.dataset, Folder):
        raise InputError('dataset: an extension reads its new classes from a "folder".')

    class Framed(Folder):
        """The new images, brought to the size and channels that the network knows."""

        def shape(self, root: Path) -> Shape:
            found, size = super().shape(root), old.framing
            return found._replace(channels=size.channels, height=size.height, width=size.width)

        def framing(self, root: Path) -> Framing:
            return old.framing

    dataset = Framed.model_validate(config.dataset.model_dump() | {"stream": streamed})
    if repeated := sorted(set(dataset.class_names(data_dir)) & set(old.class_names)):
        raise InputError(f"The run already knows these classes: {', '.join(repeated)}.")
    new = load_scenario(dataset, config.split, config.seed, data_dir)
    known, first = old.tasks[-1].total, len(old.tasks)
    layout = replace(
        old,
        tasks=old.tasks_followed_by(new.layout.tasks),
        class_order=old.class_order
        + [max(old.class_order) + 1 + c for c in new.layout.class_order],
        class_names=old.class_names + new.layout.class_names,
    )

    def after(earlier: Assigned, part: Assigned) -> Assigned:
        return join([earlier, Assigned(part.images, part.labels + known, part.tasks + first)])

    old_test = _old_test(parent, memory, old, data_dir)
    combined = digest(
        [record["data"], new.fingerprint, fingerprint([], Split(old_test.images, old_test.labels))]
    )
    return ScenarioData(
        layout, after(exemplars, new.train), after(old_test, new.test), None, combined
    )


def _old_test(
    parent: RunFolder, memory: dict[str, Any], layout: Layout, data_dir: Path
) -> Assigned:
    if "test" not in memory:
        config = resolve(parent.config_values() | {"plugins": []})
        config.dataset.download(data_dir)
        return assign_test(
            config.dataset, config.split, load_split(config.dataset, data_dir, "test"), layout
        )
    test = _unpack(memory["test"], layout)
    if isinstance(test.images, ImageFiles):
        paths = [str(file) for file in test.images.files]
        return replace(test, images=read_images(paths, layout.framing, False, data_dir / "cache"))
    return test


def inherited_state(config: Config) -> tuple[dict[str, Any], Progress]:
    """Return the earlier run's last checkpoint, with its exemplars as the first training rows."""
    parent = RunFolder(Path(str(config.machine.continues)))
    checkpoints, tasks = parent.checkpoints(), parent.read("run.json")["layout"]["tasks"]
    state, progress = checkpoints.load(checkpoints.task_path(len(tasks) - 1))
    if sizes := load_file(parent.path / "memory.pt", "memory")["list_sizes"]:
        for each in filter(None, [state, state.get("average")]):
            each["attributes"]["exemplars"] = list(torch.arange(sum(sizes)).split(sizes))
    return state, progress
