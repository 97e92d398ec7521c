"""A data set laid out as the tasks of one run."""

import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..files import digest
from ..logs import warn_of_input
from ..registry import is_built_in
from .dataset import Content, Dataset, Part, Shape, Split
from .decoding import file_stamp, image_hashes, pixel_checksum
from .image_files import ImageFiles, InputFormat
from .listing import some
from .tasks import Task, TaskOptions, held_out, thinned, with_noisy_labels

STATISTICS_IMAGES = 5000
Origins = np.ndarray | None  # the domain of each image


@dataclass(frozen=True)
class Layout:
    """All that a trained model needs to know of its data. Classes are in the order of arrival."""

    tasks: list[Task]
    class_order: list[int]
    class_names: list[str]
    input_format: InputFormat
    mean: list[float]
    std: list[float]

    def __post_init__(self) -> None:
        names = self.class_names
        named = [replace(t, names=tuple(names[label] for label in t.labels)) for t in self.tasks]
        object.__setattr__(self, "tasks", named)

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        return {"framing" if key == "input_format" else key: value for key, value in stored.items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Layout":
        tasks = [Task(**task) for task in stored["tasks"]]
        input_format = InputFormat(**stored["framing"])
        input_format = replace(input_format, pixel_range=tuple(input_format.pixel_range))
        classes = stored["class_order"], stored["class_names"]
        return cls(tasks, *classes, input_format, stored["mean"], stored["std"])


@dataclass(frozen=True)
class LabelledImages:
    """Images with their labels in the run, and the task each belongs to (−1 for none)."""

    images: np.ndarray | ImageFiles
    labels: np.ndarray
    tasks: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "LabelledImages":
        return LabelledImages(self.images[rows], self.labels[rows], self.tasks[rows])


def join(parts: list[LabelledImages]) -> LabelledImages:
    """Put the parts one after another. Files are then all read in the last part's format."""
    images: Any = [part.images for part in parts]
    if isinstance(images[0], ImageFiles):
        files = [file for part in images for file in part.files]
        images = ImageFiles(files, images[-1].input_format, images[0].checksum)
    else:
        images = np.concatenate(images)
    labels, tasks = zip(*((part.labels, part.tasks) for part in parts), strict=True)
    return LabelledImages(images, np.concatenate(labels), np.concatenate(tasks))


@dataclass(frozen=True)
class ScenarioData:
    """A run's images, before they go to a device."""

    layout: Layout
    train: LabelledImages
    test: LabelledImages
    validation: LabelledImages | None
    fingerprint: str
    #: What results.json should say of these images.
    facts: Mapping[str, Any] = field(default_factory=dict)
    #: In an extension, the hashes of the images that the runs before it trained on.
    trained_on_earlier: Collection[int] = ()
    #: The `data_stamp` from just before the images were read.
    stamp: str | None = None


def read_content(dataset: Dataset, root: Path) -> Content:
    """Load both splits, and check that they are what the data set declared."""
    content, shape = dataset.read(root), dataset.shape(root)
    train, test = _checked(content.train, shape, "train"), _checked(content.test, shape, "test")
    return content._replace(train=train, test=test)


def _checked(split: Split, shape: Shape, part: Part) -> Split:
    images, labels = split
    expected = (len(labels), shape.height, shape.width, shape.channels)
    if isinstance(images, np.ndarray) and (images.dtype != np.uint8 or images.shape != expected):
        raise InputError(
            f"The {part} images must be uint8 of shape {expected}, "
            f"not {images.dtype} of shape {images.shape}."
        )
    labels = np.asarray(labels, np.int64)
    if not len(labels) or labels.min() < 0 or labels.max() >= shape.classes:
        raise InputError(f"The {part} labels must run from 0 to {shape.classes - 1}.")
    return Split(images, labels)


def fingerprint(names: list[str], *splits: Split) -> str:
    """Hash a data set's content, wherever and however it is stored."""
    checksums = [
        s.images.checksum if isinstance(s.images, ImageFiles) else pixel_checksum(s.images)
        for s in splits
    ]
    return digest([names, checksums, [split.labels.tolist() for split in splits]])


def content_fingerprint(names: list[str], content: Content) -> str:
    images = fingerprint(names, content.train, content.test)
    return digest([images, *(o.tolist() for o in content.origins)]) if content.origins else images


def data_stamp(dataset: Dataset, root: Path) -> str | None:
    """Hash the names, sizes and dates of its files. While that stays, so does the fingerprint."""
    # A subclass of the user's may read other files than those that it inherits the list of.
    files = dataset.source_files(root) if is_built_in(type(dataset)) else []
    try:
        stamps = [(file_stamp(os.path.abspath(path)), labels) for path, labels in files]
    except InputError:  # Reading a missing file gives the better message.
        return None
    return digest(stamps) if stamps else None


def load_scenario(
    dataset: Dataset, options: TaskOptions, seed: int, root: Path, continued: bool = False
) -> ScenarioData:
    """Read a data set, order its classes by `seed`, and divide it into tasks.

    In a `continued` run, none of these tasks is the first.
    """
    dataset.download(root)
    names, facts = dataset.class_names(root), dict[str, Any]()
    if dataset.has_domains:
        tasks, order = options.by_domain(names, domains := dataset.domains(root))
        facts["domain_names"] = [domain.name for domain in domains]
    else:
        tasks, order = options.tasks(len(names)), options.order(names, seed)
    stamp = data_stamp(dataset, root)
    content = read_content(dataset, root)
    data_fingerprint = content_fingerprint(names, content)
    if dataset.users_own:
        content, facts["test_copies_left_out"] = _without_leaks(content, names)
    train, (origins, test_origins) = content.train, content.origins or (None, None)
    mean, std = _normalisation(dataset, train)
    layout = Layout(tasks, order, [names[c] for c in order], content.input_format, mean, std)
    assign = partial(_assign, dataset, train, origins, layout)
    kept = _first_of_each_class(train, origins, layout, options.train_per_class)
    if options.label_noise:
        kept = with_noisy_labels(kept, options.label_noise, seed)
    # After the noise, which would flood the rare classes with wrong images of the common ones.
    kept = _long_tailed_or_few_shot(kept, options, 0 if continued else tasks[0].total, seed)
    if options.shots:
        facts["shots"] = options.shots
    validation = None
    if options.val_fraction:
        seeds = [(seed, label) for label in range(len(kept))]
        held = held_out(kept, options.val_fraction, seeds, dataset.identities(train.images))
        if any(marks.all() or not marks.any() for marks in held):
            raise InputError("val_fraction: every class needs at least two training images.")
        pairs = list(zip(kept, held, strict=True))
        validation = assign([rows[marks] for rows, marks in pairs])
        kept = [rows[~marks] for rows, marks in pairs]
    parts = assign(kept), assign_test(dataset, options, content.test, layout, test_origins)
    return ScenarioData(layout, *parts, validation, data_fingerprint, facts, stamp=stamp)


def _without_leaks(content: Content, names: list[str]) -> tuple[Content, int]:
    """Leave out the test images that are training images too, and count them."""
    images, labels = content.test
    trained = {row.tobytes() for row in image_hashes(content.train.images)}
    unseen = np.flatnonzero([row.tobytes() not in trained for row in image_hashes(images)])
    if not (count := len(labels) - len(unseen)):
        return content, 0
    if untested := [names[label] for label in np.setdiff1d(labels, labels[unseen])]:
        raise InputError(f"All test images of {some(untested)} are training images too.")
    warn_of_input(f"Leaving out {count:,} of {len(labels):,} test images: they are trained on.")
    origins = content.origins and (content.origins[0], content.origins[1][unseen])
    return content._replace(test=Split(images[unseen], labels[unseen]), origins=origins), count


def _long_tailed_or_few_shot(
    classes: list[np.ndarray], options: TaskOptions, full_classes: int, seed: int
) -> list[np.ndarray]:
    sizes = [len(rows) for rows in classes]
    if options.shots and max(sizes[full_classes:], default=0) < options.shots:
        warn_of_input("shots has no effect, because no class after the first task has so many.")
    limits = options.image_limits(sum(sizes) / len(sizes), len(sizes), full_classes, seed)
    return thinned(classes, limits, seed)


def assign_test(
    dataset: Dataset, options: TaskOptions, test: Split, layout: Layout, origins: Origins = None
) -> LabelledImages:
    rows = _first_of_each_class(test, origins, layout, options.test_per_class)
    return _assign(dataset, test, origins, layout, rows)


def _first_of_each_class(
    split: Split, origins: Origins, layout: Layout, limit: int | None
) -> list[np.ndarray]:
    """Return each class's rows. The limit counts in each domain."""

    def first(rows: np.ndarray) -> np.ndarray:
        if origins is None or not len(rows):
            return rows[:limit]
        return np.concatenate([rows[origins[rows] == d][:limit] for d in np.unique(origins[rows])])

    rows = [first(np.flatnonzero(split.labels == number)) for number in layout.class_order]
    if missing := [name for name, r in zip(layout.class_names, rows, strict=True) if not len(r)]:
        raise InputError(f"These classes lack training or test images: {', '.join(missing)}.")
    return rows


def _assign(
    dataset: Dataset, split: Split, origins: Origins, layout: Layout, rows: list[np.ndarray]
) -> LabelledImages:
    images, tasks = split.images[chosen := np.concatenate(rows)], layout.tasks
    if layout.input_format.averaged and isinstance(images, np.ndarray):
        images = layout.input_format.apply_to_pixels(images)
    labels = np.repeat(np.arange(len(rows)), [len(class_rows) for class_rows in rows])
    arrivals = np.searchsorted([task.total for task in tasks], labels, "right")
    if not dataset.has_domains:
        return LabelledImages(images, labels, arrivals)
    if origins is not None:  # No image is asked for before its class has come.
        return LabelledImages(images, labels, np.maximum(arrivals, origins[chosen]))
    assert isinstance(images, np.ndarray)
    domains = ((dataset.in_domain(images, task.index), task.index) for task in tasks)
    return join([LabelledImages(shown, labels, labels * 0 + index) for shown, index in domains])


def _normalisation(dataset: Dataset, train: Split) -> tuple[list[float], list[float]]:
    """Return the given mean and deviation, or those of evenly spaced training images."""
    if dataset.mean and dataset.std:
        return dataset.mean, dataset.std
    images = train.images
    rows = np.arange(0, len(images), -(-len(images) // STATISTICS_IMAGES))
    count, moments = 0, np.zeros((2, 1))
    for part in np.array_split(rows, -(-len(rows) // 64)):
        pixels = images.decode(part.tolist()) if isinstance(images, ImageFiles) else images[part]
        values = pixels.reshape(-1, pixels.shape[3]) / 255
        count, moments = count + len(values), moments + np.stack([values, values**2]).sum(1)
    mean, square = moments / count
    std = np.sqrt(np.maximum(square - mean**2, 1e-6))
    return dataset.mean or mean.round(4).tolist(), dataset.std or std.round(4).tolist()
