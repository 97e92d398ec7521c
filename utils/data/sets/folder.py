"""Data sets with one folder of images per class."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from ...errors import InputError
from ..dataset import Content, Dataset, Part, Resizable, Shape, SourceFile, Split, register_dataset
from ..decoding import Decoded, read_images
from ..image_files import ImageFiles, InputFormat
from ..listing import some
from .layouts import list_classes, list_splits, require_plain_classes
from .lists import Listing, listed_splits
from .own import FEW_LEVELS, DataPath, OwnData, found_range

MAX_BYTES_IN_MEMORY = 4 << 30
_GREYS = {"black": 0, "grey": 128, "white": 255}


def _flat(classes: dict[str, list[str]]) -> tuple[list[str], np.ndarray]:
    paths = [path for files in classes.values() for path in files]
    return paths, np.repeat(np.arange(len(classes)), [*map(len, classes.values())])


def _source_files(listing: Listing) -> list[SourceFile]:
    return [
        SourceFile(path, (part, number, name))
        for part, classes in listing.items()
        for number, (name, paths) in enumerate(classes.items())
        for path in paths
    ]


def given_splits(folder: Path, careful: bool, complete: bool = True) -> Listing | None:
    """Return the split that the folder's lists give, or else its subfolders."""
    listed = listed_splits(folder, complete) if careful else None
    return listed or list_splits(folder, complete, careful)


class ImageFolders(Dataset):
    """Shared by the published data sets that are read from image files."""

    def listing(self, root: Path) -> Listing:
        raise NotImplementedError

    def fits_memory(self, root: Path) -> bool:
        return True

    def class_names(self, root: Path) -> list[str]:
        return list(self.listing(root)["train"])

    def source_files(self, root: Path) -> list[SourceFile]:
        return _source_files(self.listing(root))

    def load(self, root: Path, part: Part) -> Split:
        paths, labels = _flat(self.listing(root)[part])
        decoded = read_images(
            paths, self.input_format(root), self.fits_memory(root), root / "cache"
        )
        return Split(decoded.images, labels)


class LaidOutFolders(Resizable, ImageFolders):
    """A published set of large images that the user puts in place. It is streamed at 224×224."""

    folder: ClassVar[str]
    classes: ClassVar[int]
    #: Roughly, for planning.
    images_per_class: ClassVar[int]
    #: What to do about its absence.
    origin: ClassVar[str]

    data_path: DataPath | None = Field(
        None, description="Holds train/ with test/ or val/; null is its place in the data folder."
    )

    def shape(self, root: Path) -> Shape:
        if (present := self.classes_at_hand(root)) > self.classes:
            raise InputError(f"{self.place(root)} has {present} classes, not {self.classes}.")
        side, classes = self.image_size or 224, present or self.classes
        return Shape(classes, 3, side, side, classes * self.images_per_class)

    def classes_at_hand(self, root: Path) -> int:
        return len(list((self.place(root) / "train").glob("[!._]*/")))

    def missing_classes(self, root: Path) -> int:
        return self.classes - self.shape(root).classes

    def fits_memory(self, root: Path) -> bool:
        return False

    def place(self, root: Path) -> Path:
        return Path(self.data_path) if self.data_path else root / self.folder

    def download(self, root: Path) -> None:
        if not self.place(root).is_dir():
            self.listing(root)

    def require_data(self, root: Path) -> None:
        self.listing(root)

    def listing(self, root: Path) -> Listing:
        folder = self.place(root)
        if (listing := list_splits(folder) if folder.is_dir() else None) is None:
            raise InputError(f"{self.origin.format(folder)}, or set data_path.")
        return listing


@register_dataset("folder")
class Folder(OwnData):
    """The user's images: train/CLASS/* with test/ or val/, lists of them, or just CLASS/*."""

    defaults = {"crop_padding": None}
    former_defaults = {"flip": True, "background": "black", "layout": "folders"}

    image_size: int = Field(
        32, ge=8, le=2048, description="Side of the square the model sees; a timm backbone's own."
    )
    background: Literal["black", "grey", "white"] = Field(
        "grey", description="What shows through the transparent parts of an image."
    )
    layout: Literal["auto", "folders"] = Field(
        "auto", description="folders reads no lists, and accepts classes that look like a mistake."
    )
    stream: bool | Literal["auto"] = Field(
        "auto", description="Decode images as they are used; auto does above 4 GiB of pixels."
    )

    @cached_property
    def _listing(self) -> Listing:
        """Without a split of the user's, all images stand under "train"."""
        folder, careful = Path(self.data_path), self.layout == "auto"
        if listing := given_splits(folder, careful):
            self.note_given_split()
        else:
            listing = {"train": list_classes(folder, look_like_classes=careful)}
        if careful:
            require_plain_classes(listing["train"])
        return listing

    @property
    def has_test_split(self) -> bool:
        return "test" in self._listing

    def class_names(self, root: Path) -> list[str]:
        return list(self._listing["train"])

    def shape(self, root: Path) -> Shape:
        sizes = [*map(len, self._listing["train"].values())]
        share = 1 if self.has_test_split else 1 - self.test_fraction
        count = sum(max(1, min(size - (share < 1), round(size * share))) for size in sizes)
        return Shape(len(sizes), 3, self.image_size, self.image_size, count)

    def input_format(self, root: Path) -> InputFormat:
        return replace(super().input_format(root), background=_GREYS[self.background])

    def source_files(self, root: Path) -> list[SourceFile]:
        return _source_files(self._listing)

    def read(self, root: Path) -> Content:
        parts = [_flat(classes) for classes in self._listing.values()]
        paths = [path for files, _ in parts for path in files]
        labels = np.concatenate([part for _, part in parts])

        def tested(images: np.ndarray | ImageFiles) -> np.ndarray:
            if self.has_test_split:
                return np.arange(len(paths)) >= len(parts[0][0])
            return self.drawn_split(images, labels, self.class_names(root))

        return self.decode(root, paths, labels, tested)[0]

    def decode(
        self, root: Path, paths: list[str], labels: np.ndarray, split: Callable[[Any], np.ndarray]
    ) -> tuple[Content, np.ndarray]:
        """Read the files. `split` gets their images and marks those to test on, as returned."""
        input_format = self.input_format(root)
        small = len(paths) * 3 * self.image_size**2 <= MAX_BYTES_IN_MEMORY
        in_memory = small if self.stream == "auto" else not self.stream
        decoded = read_images(paths, input_format, in_memory, root / "cache")
        tested = split(decoded.images)
        if self.pixel_range == "auto":
            if not np.isnan(extremes := decoded.extremes[~tested]).all():
                input_format = found_range(input_format, np.nanmin(extremes), np.nanmax(extremes))
                decoded = read_images(paths, input_format, in_memory, root / "cache")
            _require_contrast(paths, decoded)
        rows = np.flatnonzero(~tested), np.flatnonzero(tested)
        train, test = (Split(decoded.part(own), labels[own]) for own in rows)
        return Content(input_format, train, test), tested


def _require_contrast(paths: list[str], decoded: Decoded) -> None:
    if decoded.truncated.any() and decoded.levels[decoded.truncated].max() < 2 * FEW_LEVELS:
        raise InputError(
            f"{some(np.array(paths)[decoded.truncated], 1)} have colours of 16 bits, and use few "
            "of them. Pillow reads only the top 8, which would leave them nearly black. Save them "
            'with 8 bits, or give them as arrays with "dataset": "npz".'
        )
    deep = ~np.isnan(decoded.extremes[:, 0])
    faint = deep & (np.ptp(decoded.levels, axis=1) < FEW_LEVELS)
    if 2 * faint.sum() > deep.sum():
        low, high = np.median(decoded.extremes[deep], axis=0)
        raise InputError(
            f"pixel_range: the images' values reach {np.nanmax(decoded.extremes):g}, but most "
            f"stay between {low:g} and {high:g} and would be nearly flat. Give the values of black "
            f'and white, such as "pixel_range": [{low:g}, {high:g}].'
        )
