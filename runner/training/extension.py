"""Going on from a finished run with more images, without its own training images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...utils.data import Shape, Split
from ...utils.data.decoding import read_images
from ...utils.data.image_files import ImageFiles, InputFormat
from ...utils.data.scenario import (
    LabelledImages,
    Layout,
    ScenarioData,
    assign_test,
    fingerprint,
    join,
    load_scenario,
    read_content,
)
from ...utils.data.sets.folder import Folder
from ...utils.errors import FladError, InputError, StaleRunError
from ...utils.files import digest
from ...utils.logs import log, warn_of_input
from ..config import Config
from ..config.resolution import resolve
from ..store.folder import RunFolder
from ..store.memory import Memory, StoredTestSet, image_hashes
from ..store.progress import Progress
from .plan import earlier_layout, extended_tasks, new_learner
from .run_data import load_data

_NO_ROWS = np.zeros(0, np.int64)


def training_hashes(config: Config, folder: RunFolder, data_dir: Path) -> set[int] | None:
    """Return the `image_hashes` of all that a run has trained on, if those are at hand."""
    if (memory := folder.path / "memory.pt").exists():
        input_format = folder.layout().input_format
        cached = Memory.load(memory, input_format).test_set_in(data_dir / "cache", input_format)
        if cached and cached.trained_on:
            return set(cached.trained_on)
    try:
        if not config.machine.continues:
            read_content(config.dataset, data_dir)  # Nothing is downloaded for this.
        data = load_data(config, data_dir)
    except FladError:
        return None
    if data.fingerprint != folder.read("run.json")["data"]:
        return None
    return set(StoredTestSet.of_data(data).trained_on or ())


def _earlier_test_set(config: Config, data_dir: Path) -> StoredTestSet | None:
    """Look in the data's cache, and then where the earlier run's images were."""
    input_format = earlier_layout(config).input_format
    if found := _earlier_memory(config).test_set_in(data_dir / "cache", input_format):
        return found
    try:
        return StoredTestSet.of_data(_all_earlier_data(config, data_dir))
    except FladError:
        return None


def _parent(config: Config) -> RunFolder:
    return RunFolder(Path(str(config.machine.continues)))


def _parents_config(config: Config) -> Config:
    return resolve(_parent(config).config_values() | {"plugins": []})


def _earlier_memory(config: Config) -> Memory:
    return Memory.load(_parent(config).path / "memory.pt", earlier_layout(config).input_format)


def _reads_old_data(config: Config) -> bool:
    return new_learner(config, earlier_layout(config).input_format, pretrained=False).reads_old_data


def load_extension(config: Config, data_dir: Path) -> ScenarioData:
    """Put the earlier run's kept training images and its test images before the added ones."""
    old, memory = earlier_layout(config), _earlier_memory(config)
    test_set = _earlier_test_set(config, data_dir)
    if _reads_old_data(config):
        whole = _all_earlier_data(config, data_dir)
        old_train, old_test = whole.train, whole.test
    else:
        old_train = memory.training_rows()
        old_test = _old_test(config, test_set, data_dir) if test_set else old_train[_NO_ROWS]
    added = _added_data(config, old, isinstance(old_train.images, ImageFiles), data_dir)
    train, test = added.train, added.test
    if added.layout.tasks[len(old.tasks)].revisited:
        _require_known_sides(config, test_set)
        known = np.unique(train.labels[train.labels < old.tasks[-1].total])
        trained, tested = (
            {*image_hashes(part.images, np.flatnonzero(np.isin(part.labels, known)))}
            for part in (old_train, old_test)
        )
        trained.update((test_set and test_set.trained_on) or ())
        train, test = _without_repeats(config, added, old, trained, tested)
    test_images = fingerprint([], Split(old_test.images, old_test.labels))
    combined = digest([_parent(config).read("run.json")["data"], added.fingerprint, test_images])
    train, test, facts = join([old_train, train]), join([old_test, test]), dict(added.facts)
    if untested := added.layout.tasks[-1].total - len(np.unique(test.labels)):
        facts["untested_classes"] = untested
        warn_of_input(
            f"The test images of {untested} earlier classes are neither in {data_dir / 'cache'} "
            "nor where they were, so this run is tested on the other classes only."
        )
    earlier = (test_set and test_set.trained_on) or ()
    return ScenarioData(added.layout, train, test, None, combined, facts, earlier)


def _require_known_sides(config: Config, test_set: StoredTestSet | None) -> None:
    """More images of known classes may include some that the earlier run has trained on."""
    parent = _parent(config).path
    if test_set is None and not getattr(config.dataset, "has_test_split", False):
        raise InputError(
            f"The list of the images that {parent} was trained on is not at hand, so a drawn split "
            "might test on them. Pass the --data-dir that it was trained with, or lay the folder "
            "out as train/CLASS/* and test/CLASS/*."
        )
    if test_set and test_set.trained_on is None and not _reads_old_data(config):
        log.warning(
            "There is no list of the images that %s was trained on. If some are among "
            "this folder's test images, the accuracy will be too high.",
            parent,
        )


def _added_data(config: Config, old: Layout, streamed: bool, data_dir: Path) -> ScenarioData:
    """Read the extension's folder, with the labels and tasks that its images have in the run."""
    if not isinstance(config.dataset, Folder):
        raise InputError('dataset: an extension reads its images from a "folder".')

    class Framed(Folder):
        """The new images, brought to the size and channels that the network knows."""

        def shape(self, root: Path) -> Shape:
            found, size = super().shape(root), old.input_format
            return found._replace(channels=size.channels, height=size.height, width=size.width)

        def input_format(self, root: Path) -> InputFormat:
            return old.input_format

    if config.dataset.pixel_range not in ("auto", None, list(old.input_format.pixel_range)):
        raise InputError("pixel_range: an extension reads images as the run before it did.")
    keys = config.dataset.model_dump() | {"stream": streamed, "pixel_range": None}
    dataset = Framed.model_validate(keys)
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
        LabelledImages(part.images, labels[part.labels], tasks[part.labels])
        for part in (data.train, data.test)
    )
    return ScenarioData(layout, train, test, None, data.fingerprint, data.facts)


def _without_repeats(
    config: Config, added: ScenarioData, old: Layout, trained: set[int], tested: set[int]
) -> tuple[LabelledImages, LabelledImages]:
    """Keep each image that the run has met on its side: a grown folder splits differently."""

    def met(part: LabelledImages) -> np.ndarray:
        rows = np.flatnonzero(part.labels < old.tasks[-1].total)
        found = np.zeros((2, len(part.labels)), bool)
        hashes = image_hashes(part.images, rows)
        found[:, rows] = [[number in side for number in hashes] for side in (trained, tested)]
        return found

    (trained_again, leaked), (memorised, tested_again) = met(added.train), met(added.test)
    if (trained_again | leaked).all():
        raise InputError("The run already knows all these classes and their training images.")
    first_task, unfit = added.test.tasks == len(old.tasks), memorised | tested_again
    if getattr(config.dataset, "copies", "") == "anywhere" and not (first_task & ~unfit).any():
        unfit = memorised  # The old test images serve the new task too.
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
    needs = f"{config.settings.model_name} reads the images of {parent.path} again"
    try:
        data = load_data(earlier, data_dir)
    except InputError as error:
        raise InputError(f"{needs}, so they must be where they were. {error}") from None
    if data.fingerprint != parent.read("run.json")["data"]:
        raise StaleRunError(f"{needs}, but they have changed.")
    return data


def _old_test(config: Config, test_set: StoredTestSet, data_dir: Path) -> LabelledImages:
    layout = earlier_layout(config)
    if (test := test_set.test) is None:
        earlier = _parents_config(config)
        earlier.dataset.download(data_dir)
        images = read_content(earlier.dataset, data_dir).test
        return assign_test(earlier.dataset, earlier.split, images, layout)
    if isinstance(test.images, ImageFiles):
        # The others are held whole, so they cannot have changed.
        paths = [file for file in test.images.files if isinstance(file, str)]
        checked = read_images(paths, layout.input_format, False, data_dir / "cache").images
        assert isinstance(checked, ImageFiles)
        return replace(test, images=replace(checked, files=test.images.files, hashes=None))
    return test


def inherited_state(config: Config) -> tuple[dict[str, Any], Progress]:
    """Return the earlier run's last checkpoint, with rows that fit `load_data`."""
    checkpoints, memory = _parent(config).checkpoints(), _earlier_memory(config)
    last = earlier_layout(config).tasks[-1].index
    state, progress = checkpoints.load(checkpoints.task_path(last))
    if memory.numbering or _reads_old_data(config):
        return state, progress
    if sizes := memory.list_sizes:
        for each in filter(None, [state, state.get("average")]):
            each["attributes"]["exemplars"] = list(torch.arange(sum(sizes)).split(sizes))
    return state, progress
