"""The user's images as a NumPy archive."""

import zipfile
from functools import cached_property
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..dataset import Part, Shape, Split, register_dataset
from .folder import OwnData

MAX_UNPACKED_BYTES = 32 << 30


@register_dataset("npz")
class Arrays(OwnData):
    """An .npz file with x_train, y_train, x_test and y_test, or with x and y."""

    @cached_property
    def _content(self) -> tuple[list[str], dict[Part, Split]]:
        arrays = _read_archive(Path(self.data_path))
        if {"x_train", "y_train", "x_test", "y_test"} <= arrays.keys():
            train, test = _checked(arrays, "_train"), _checked(arrays, "_test")
        elif {"x", "y"} <= arrays.keys():
            images, labels = _checked(arrays, "")
            chosen = np.zeros(len(labels), bool)
            for label in np.unique(labels):
                rows = np.flatnonzero(labels == label)
                chosen[rows] = self.test_rows(str(label), len(rows))
            train, test = (images[~chosen], labels[~chosen]), (images[chosen], labels[chosen])
        else:
            raise InputError(
                f"{self.data_path} must hold x_train, y_train, x_test and y_test, or x and y. "
                f"It holds: {', '.join(arrays)}."
            )
        if lonely := sorted(map(str, set(train[1].tolist()) ^ set(test[1].tolist()))):
            raise InputError(f"These classes are in only one split: {', '.join(lonely)}.")
        classes = np.unique(train[1])
        splits: dict[Part, Split] = {
            "train": Split(train[0], classes.searchsorted(train[1])),
            "test": Split(test[0], classes.searchsorted(test[1])),
        }
        return [str(label) for label in classes], splits

    def shape(self, root: Path) -> Shape:
        names, splits = self._content
        count, height, width, channels = np.asarray(splits["train"].images).shape
        return Shape(len(names), channels, height, width, count)

    def class_names(self, root: Path) -> list[str]:
        return self._content[0]

    def load(self, root: Path, part: Part) -> Split:
        return self._content[1][part]


def _read_archive(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError("it unpacks to more than 32 GiB")
        with np.load(path, allow_pickle=False) as stored:
            return {name.lower(): stored[name] for name in stored.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path} as an .npz file: {error}") from None


def _checked(arrays: dict[str, np.ndarray], suffix: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = arrays[f"x{suffix}"], arrays[f"y{suffix}"]
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size:
        raise InputError(f"x{suffix} must hold images of 1 or 3 channels, not {images.shape}.")
    top = {"f": 1, "b": 1, "u": 255, "i": 255}.get(images.dtype.kind)
    if top is None or not (images.min() >= 0 and images.max() <= top):
        raise InputError(f"x{suffix} must hold integers from 0 to 255 or floats from 0 to 1.")
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise InputError(f"y{suffix} must hold one label per image, not shape {labels.shape}.")
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == labels.round())).all():
            raise InputError(f"y{suffix} must hold whole numbers or names.")
        labels = labels.astype(np.int64)
    pixels = np.rint(images * 255.0) if top == 1 else images
    labels = labels.astype(str) if labels.dtype.kind == "S" else labels
    return np.ascontiguousarray(pixels, np.uint8), labels.ravel()
