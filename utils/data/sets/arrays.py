"""The user's images as a NumPy archive."""

import zipfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...logs import warn_of_input
from ..dataset import Part, Shape, Split, register_dataset
from ..image_files import to_8_bits
from ..listing import some
from ..lost_detail import FEW_LEVELS, range_advice
from .folder import OwnData

MAX_UNPACKED_BYTES = 32 << 30
_LAYOUTS = (("x_train", "y_train", "x_test", "y_test"), ("x", "y"))


@register_dataset("npz")
class Arrays(OwnData):
    """An .npz file with x_train, y_train, x_test and y_test, or with x and y."""

    @cached_property
    def _content(self) -> tuple[list[str], dict[Part, Split]]:
        arrays, ends = _read_archive(Path(self.data_path)), self.pixel_range or ()
        if "x_train" in arrays:
            self.note_given_split()
            train, test = _checked(arrays, "_train", ends), _checked(arrays, "_test", ends)
        else:
            images, labels = _checked(arrays, "", ends)
            chosen = np.zeros(len(labels), bool)
            for label in np.unique(labels):
                rows = np.flatnonzero(labels == label)
                chosen[rows] = self.test_rows(str(label), len(rows))
            train, test = (images[~chosen], labels[~chosen]), (images[chosen], labels[chosen])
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
    """Read the arrays of one of the two layouts, and no other member."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError("it unpacks to more than 32 GiB")
            members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
            used = next((names for names in _LAYOUTS if members.keys() >= {*names}), None)
            arrays = {name: _read_array(archive, members[name]) for name in used or ()}
    except Exception as error:  # A damaged archive can raise anything.
        raise InputError(f"Cannot read {path} as an .npz file: {error}") from None
    if used is None:
        raise InputError(
            f"{path} must hold x_train, y_train, x_test and y_test, or x and y. "
            f"It holds: {', '.join(members)}."
        )
    if others := [name for name in members if name not in used]:
        warn_of_input(f"Skipping these members of {path}: {some(others)}.")
    return arrays


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        if not member.read(6).startswith(np.lib.format.MAGIC_PREFIX):
            raise ValueError(f"{name} is not an array.")
        member.seek(0)
        try:
            array = np.lib.format.read_array(member, allow_pickle=False)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise ValueError(
                f"{name} holds Python objects, which can run code when read (allow_pickle). Save "
                "labels as y.astype(str), and images of one size as np.stack(x)."
            ) from None
        # Only at a member's end is its checksum compared.
        if member.read(1):
            raise ValueError(f"{name} is damaged.")
    return array


def _checked(
    arrays: dict[str, np.ndarray], suffix: str, pixel_range: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    images = _pixels(arrays[f"x{suffix}"], f"x{suffix}", pixel_range)
    return images, _labels(arrays[f"y{suffix}"], f"y{suffix}", len(images))


def _pixels(images: np.ndarray, name: str, pixel_range: Sequence[float]) -> np.ndarray:
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size:
        raise InputError(f"{name} must hold images of 1 or 3 channels, not {images.shape}.")
    white = {"f": 1, "b": 1, "u": 255, "i": 255}.get(images.dtype.kind)
    if white is None or not np.isfinite([images.min(), images.max()]).all():
        raise InputError(f"{name} must hold finite numbers.")
    if pixel_range:
        pixels = np.stack([to_8_bits(image, pixel_range, white) for image in images])
    elif images.min() >= 0 and images.max() <= white:
        pixels = np.rint(images * 255.0) if white == 1 else images
    else:
        raise InputError(
            f"{name} must hold integers from 0 to 255 or floats from 0 to 1. {range_advice(images)}"
        )
    if (pixel_range or white == 1) and pixels.max() - pixels.min() < FEW_LEVELS:
        warn_of_input(
            f"{name} decodes to fewer than {FEW_LEVELS} of the 256 grey levels. "
            f"{range_advice(images)}"
        )
    return np.ascontiguousarray(pixels, np.uint8)


def _labels(labels: np.ndarray, name: str, count: int) -> np.ndarray:
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(f"{name} must hold one label per image, not shape {labels.shape}.")
    kind = labels.dtype.kind
    if kind == "f" and ((labels == labels.round()) & (abs(labels) < np.float64(2**53))).all():
        labels = labels.astype(np.int64)
    elif kind == "S":
        labels = np.char.decode(labels, "utf-8", "backslashreplace")
    elif kind in "fcV":
        raise InputError(f"{name} must hold whole numbers or names.")
    return labels.ravel()
