"""Going on from a finished run with more images, without its own training images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..models import ExemplarLearner, Learner
from ..models.core.state import learner_state, possible_rows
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
from ..utils.errors import InputError, StaleRunError
from ..utils.files import digest
from ..utils.logs import log
from .config import Config, resolve
from .store.folder import RunFolder
from .store.memory import Memory, image_hashes
from .store.progress import Progress
from .training.plan import earlier_layout, extended_tasks


def save_memory(path: Path, config: Config, learner: Learner, data: ScenarioData) -> None:
    """Store the images that the learner refers to, and the test images unless they have a name."""
    lists = learner.exemplars if isinstance(learner, ExemplarLearner) else []
    rows, labels = [row for part in lists for row in part.tolist()], data.train.labels
    state = learner_state(learner)
    if config.optimizer.options.average_decay is not None:  # The twin has attributes of its own.
        checkpoints = RunFolder(path.parent).checkpoints()
        state, _ = checkpoints.load(checkpoints.task_path(learner.task.index))
    # Rows cannot be told from other whole numbers, so none is rewritten: their images keep them.
    others = _other_numbers(config, state)
    candidates = set().union(*others.values()) - set(rows)
    rows += sorted(row for row in candidates if 0 <= row < len(labels) and labels[row] >= 0)
    trained_on = (
        set(_earlier_memory(config).trained_on or ()) if config.machine.continues else set()
    )
    if config.dataset.users_own:
        trained_on.update(image_hashes(data.train.images, np.flatnonzero(labels >= 0)))
    images = data.test.images
    from_files = isinstance(images, ImageFiles) and isinstance(images.files[0], str)
    Memory(
        data.train[np.array(rows, np.int64)],
        [len(part) for part in lists],
        data.test if config.dataset.users_own or from_files else None,
        (rows, len(labels)) if others else None,
        sorted(trained_on),
    ).save(path)


def _other_numbers(config: Config, state: dict[str, Any]) -> dict[str, set[int]]:
    """Return what may be training rows in a checkpoint's state, apart from the exemplars."""
    found: dict[str, set[int]] = {}
    for each in filter(None, [state, state.get("average")]):
        for name, numbers in possible_rows(config.learner, each).items():
            if name != "exemplars" or not issubclass(config.learner, ExemplarLearner):
                found.setdefault(name, set()).update(numbers)
    return found


def _parent(config: Config) -> RunFolder:
    return RunFolder(Path(str(config.machine.continues)))


def _parents_config(config: Config) -> Config:
    return resolve(_parent(config).config_values() | {"plugins": []})


def _earlier_memory(config: Config) -> Memory:
    return Memory.load(_parent(config).path / "memory.pt", earlier_layout(config).framing)


def load_extension(config: Config, data_dir: Path) -> ScenarioData:
    """Put the earlier run's kept training images and its test images before the added ones."""
    old, memory = earlier_layout(config), _earlier_memory(config)
    if config.learner.reads_old_data:
        whole = _all_earlier_data(config, data_dir)
        old_train, old_test = whole.train, whole.test
    else:
        old_train, old_test = memory.training_rows(), _old_test(config, memory, old, data_dir)
    added = _added_data(config, old, isinstance(old_train.images, ImageFiles), data_dir)
    train, test = added.train, added.test
    if added.layout.tasks[len(old.tasks)].revisited:
        if memory.trained_on is None and not config.learner.reads_old_data:
            log.warning(
                "Release 0.1 kept no list of the images that %s was trained on. If some are among "
                "this folder's test images, the accuracy will be too high.",
                _parent(config).path,
            )
        known = np.unique(train.labels[train.labels < old.tasks[-1].total])
        trained, tested = (
            image_hashes(part.images, np.flatnonzero(np.isin(part.labels, known)))
            for part in (old_train, old_test)
        )
        train, test = _without_repeats(
            added, old, {*trained, *(memory.trained_on or ())}, {*tested}
        )
    combined = digest(
        [
            _parent(config).read("run.json")["data"],
            added.fingerprint,
            fingerprint([], Split(old_test.images, old_test.labels)),
        ]
    )
    return ScenarioData(
        added.layout, join([old_train, train]), join([old_test, test]), None, combined
    )


def _added_data(config: Config, old: Layout, streamed: bool, data_dir: Path) -> ScenarioData:
    """Read the extension's folder, with the labels and tasks that its images have in the run."""
    if not isinstance(config.dataset, Folder):
        raise InputError('dataset: an extension reads its images from a "folder".')

    class Framed(Folder):
        """The new images, brought to the size and channels that the network knows."""

        def shape(self, root: Path) -> Shape:
            found, size = super().shape(root), old.framing
            return found._replace(channels=size.channels, height=size.height, width=size.width)

        def framing(self, root: Path) -> Framing:
            return old.framing

    dataset = Framed.model_validate(config.dataset.model_dump() | {"stream": streamed})
    any_tasks = config.split.model_copy(update={"init_cls": 0, "increment": 1, "task_sizes": None})
    data = load_scenario(dataset, any_tasks, config.seed, data_dir, continued=True)
    classes = zip(data.layout.class_names, data.layout.class_order, strict=True)
    new = {name: number for name, number in classes if name not in old.class_names}
    layout = replace(
        old,
        tasks=extended_tasks(config, old, data_dir),
        class_order=old.class_order + [max(old.class_order) + 1 + c for c in new.values()],
        class_names=old.class_names + list(new),
    )
    labels = np.array([layout.class_names.index(name) for name in data.layout.class_names])
    ends = [task.total for task in layout.tasks[len(old.tasks) :]]
    tasks = len(old.tasks) + np.searchsorted(ends, labels, "right")
    train, test = (
        Assigned(part.images, labels[part.labels], tasks[part.labels])
        for part in (data.train, data.test)
    )
    return ScenarioData(layout, train, test, None, data.fingerprint)


def _without_repeats(
    added: ScenarioData, old: Layout, trained: set[int], tested: set[int]
) -> tuple[Assigned, Assigned]:
    """Keep each image that the run has met on its side: a grown folder splits differently."""

    def met(part: Assigned) -> np.ndarray:
        rows = np.flatnonzero(part.labels < old.tasks[-1].total)
        found = np.zeros((2, len(part.labels)), bool)
        hashes = image_hashes(part.images, rows)
        found[:, rows] = [[number in side for number in hashes] for side in (trained, tested)]
        return found

    (trained_again, leaked), (memorised, tested_again) = met(added.train), met(added.test)
    if (trained_again | leaked).all():
        raise InputError("The run already knows all these classes and their training images.")
    first_task, unfit = added.test.tasks == len(old.tasks), memorised | tested_again
    if not (first_task & ~unfit).any():
        if not (first_task & ~memorised).any():
            raise InputError("The run has trained on all the test images here. Add other ones.")
        unfit = memorised
        log.warning("The folder has no new test image, so its old ones count twice in top1.")
    if leaked.any() or unfit.any():
        log.warning(
            "Leaving out %d training image(s) that the run tests on, and %d test image(s) that it "
            "has trained on or already tests on.",
            leaked.sum(),
            unfit.sum(),
        )
    return added.train[np.flatnonzero(~leaked)], added.test[np.flatnonzero(~unfit)]


def _all_earlier_data(config: Config, data_dir: Path) -> ScenarioData:
    earlier, parent = _parents_config(config), _parent(config)
    needs = f"{config.settings.model_name} trains on the images of {parent.path} again"
    try:
        if earlier.machine.continues:
            data = load_extension(earlier, data_dir)
        else:
            data = load_scenario(earlier.dataset, earlier.split, earlier.seed, data_dir)
    except InputError as error:
        raise InputError(f"{needs}, so they must be where they were. {error}") from None
    if data.fingerprint != parent.read("run.json")["data"]:
        raise StaleRunError(f"{needs}, but they have changed.")
    return data


def _old_test(config: Config, memory: Memory, layout: Layout, data_dir: Path) -> Assigned:
    if (test := memory.test) is None:
        earlier = _parents_config(config)
        earlier.dataset.download(data_dir)
        images = load_split(earlier.dataset, data_dir, "test")
        return assign_test(earlier.dataset, earlier.split, images, layout)
    if isinstance(test.images, ImageFiles):
        # The others are held whole in memory.pt, so they cannot have changed.
        paths = [file for file in test.images.files if isinstance(file, str)]
        checked = read_images(paths, layout.framing, False, data_dir / "cache")
        assert isinstance(checked, ImageFiles)
        return replace(test, images=replace(checked, files=test.images.files))
    return test


def inherited_state(config: Config) -> tuple[dict[str, Any], Progress]:
    """Return the earlier run's last checkpoint, with rows that fit `load_extension`."""
    checkpoints, memory = _parent(config).checkpoints(), _earlier_memory(config)
    state, progress = checkpoints.load(
        checkpoints.task_path(earlier_layout(config).tasks[-1].index)
    )
    if memory.numbering or config.learner.reads_old_data:
        return state, progress
    if others := _other_numbers(config, state):
        log.warning(
            "Release 0.1 stored no images for the numbers in %s. If they are training rows, they "
            "now point at other images: train %s again with --fresh, and extend that.",
            ", ".join(others),
            _parent(config).path,
        )
    if sizes := memory.list_sizes:
        for each in filter(None, [state, state.get("average")]):
            each["attributes"]["exemplars"] = list(torch.arange(sum(sizes)).split(sizes))
    return state, progress
