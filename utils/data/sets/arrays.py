"""The user's images as a NumPy archive."""

import zipfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...logs import warn_of_input
from ..dataset import Content, Shape, SourceFile, Split, register_dataset
from ..image_files import InputFormat, to_8_bits
from ..listing import some
from .own import FEW_LEVELS, OwnData, found_range

MAX_UNPACKED_BYTES = 32 << 30
_SPLITS = ("x_train", "y_train", "x_test", "y_test")
#: Each layout's members, with the names that they have here. MedMNIST has the second.
_LAYOUTS = (
    dict(zip(_SPLITS, _SPLITS, strict=True)),
    dict(zip(("train_images", "train_labels", "test_images", "test_labels"), _SPLITS, strict=True)),
    {"x": "x", "y": "y"},
)


@register_dataset("npz")
class Arrays(OwnData):
    """An .npz file with x_train, y_train, x_test and y_test, or with x and y."""

    @cached_property
    def _content(self) -> tuple[list[str], Content]:
        arrays = _read_archive(Path(self.data_path))
        suffixes = ("_train", "_test") if "x_train" in arrays else ("",)
        parts = [_checked(arrays, suffix) for suffix in suffixes]
        if parts[0][0].shape[1:] != parts[-1][0].shape[1:]:
            raise InputError("x_train and x_test must hold images of one shape.")
        if lonely := sorted(map(str, set(parts[0][1].tolist()) ^ set(parts[-1][1].tolist()))):
            raise InputError(f"These classes are in only one split: {', '.join(lonely)}.")
        classes = np.unique(parts[0][1])
        names = [str(label) for label in classes]
        parts = [(images, classes.searchsorted(labels)) for images, labels in parts]
        if len(parts) == 1:
            ((images, labels),) = parts
            tested = self.drawn_split(images, labels, names)
            parts, suffixes = [(images[rows], labels[rows]) for rows in (~tested, tested)], ("", "")
        else:
            self.note_given_split()
        input_format = self._framing(parts[0][0])
        train, test = (
            Split(_pixels(images, f"x{suffix}", input_format.pixel_range), labels)
            for (images, labels), suffix in zip(parts, suffixes, strict=True)
        )
        return names, Content(input_format, train, test)

    def _framing(self, training: np.ndarray) -> InputFormat:
        _, height, width, channels = training.shape
        input_format = self.ranged(InputFormat(height, width, channels))
        low, high, white = float(training.min()), float(training.max()), _white(training)
        usual = low >= 0 and high <= white and (white == 255 or high - low >= FEW_LEVELS / 255)
        return (
            input_format
            if usual or not input_format.stretch
            else found_range(input_format, low, high)
        )

    def shape(self, root: Path) -> Shape:
        names, (input_format, train, *_) = self._content
        return Shape(
            len(names),
            input_format.channels,
            input_format.height,
            input_format.width,
            len(train.labels),
        )

    def class_names(self, root: Path) -> list[str]:
        return self._content[0]

    def source_files(self, root: Path) -> list[SourceFile]:
        return [SourceFile(self.data_path)]

    def read(self, root: Path) -> Content:
        return self._content[1]


def _read_archive(path: Path) -> dict[str, np.ndarray]:
    """Read the arrays of one of the layouts, and no other member."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError("it unpacks to more than 32 GiB")
            members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
            used = next((names for names in _LAYOUTS if members.keys() >= {*names}), {})
            arrays = {ours: _read_array(archive, members[name]) for name, ours in used.items()}
    except Exception as error:  # A damaged archive can raise anything.
        raise InputError(f"Cannot read {path} as an .npz file: {error}") from None
    if not used:
        raise InputError(
            f"{path} must hold x_train, y_train, x_test and y_test, or x and y. "
            f"It holds: {', '.join(members)}."
        )
    if others := [name for name in members if name not in used]:
        warn_of_input(f"Skipping these members of {path}: {some(others)}.")
    return arrays


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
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


def _checked(arrays: dict[str, np.ndarray], suffix: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the images as (n, height, width, channels), and their labels."""
    images, name = arrays[f"x{suffix}"], f"x{suffix}"
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size:
        raise InputError(f"{name} must hold images of 1 or 3 channels, not {images.shape}.")
    if images.dtype.kind not in "fbui" or not np.isfinite([images.min(), images.max()]).all():
        raise InputError(f"{name} must hold finite numbers.")
    return images, _labels(arrays[f"y{suffix}"], f"y{suffix}", len(images))


def _white(images: np.ndarray) -> int:
    return 1 if images.dtype.kind in "fb" else 255


def _pixels(images: np.ndarray, name: str, pixel_range: Sequence[float]) -> np.ndarray:
    white = _white(images)
    if pixel_range:
        pixels = np.stack([to_8_bits(image, pixel_range, white) for image in images])
    elif images.min() >= 0 and images.max() <= white:
        pixels = np.rint(images * 255.0) if white == 1 else images
    else:
        raise InputError(
            f"{name} has values from {images.min():g} to {images.max():g}, and not from 0 to "
            f"{white}. Set pixel_range to the values of black and white."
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
