"""Data sets with one folder of images per class."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import AfterValidator, Field, field_validator

from ...errors import InputError
from ...files import user_path
from ...logs import warn_of_input
from ...options import changed_values
from ..dataset import Dataset, Part, Shape, Split, register_dataset
from ..decoding import read_images
from ..image_files import Framing
from ..tasks import hold_out
from .layouts import Listing as Listing
from .layouts import list_classes as list_classes
from .layouts import list_splits as list_splits

MAX_BYTES_IN_MEMORY = 4 << 30
DataPath = Annotated[str, AfterValidator(lambda text: str(user_path(text).absolute()))]


class ImageFolders(Dataset):
    """Shared by the data sets that are read from image files."""

    def listing(self, root: Path) -> Listing:
        raise NotImplementedError

    def fits_memory(self, root: Path) -> bool:
        return True

    def class_names(self, root: Path) -> list[str]:
        return list(self.listing(root)["train"])

    def load(self, root: Path, part: Part) -> Split:
        classes = list(self.listing(root)[part].values())
        paths = [path for files in classes for path in files]
        images = read_images(paths, self.framing(root), self.fits_memory(root), root / "cache")
        return Split(images, np.repeat(np.arange(len(classes)), [len(files) for files in classes]))


class OwnData(Dataset):
    """Shared by the data sets that users bring."""

    users_own: ClassVar[bool] = True

    data_path: DataPath = Field(description="The folder or file that holds the images.")
    test_fraction: float = Field(
        0.2, gt=0, lt=1, description="Share of each class for testing, if there is no test split."
    )
    split_seed: int = Field(0, ge=0, lt=2**32, description="Seed of that split.")
    pixel_range: list[float] | None = Field(
        None,
        min_length=2,
        max_length=2,
        description="The values of black and white in arrays, and in images of over 8 bits.",
    )

    @field_validator("pixel_range")
    @classmethod
    def _rises(cls, ends: list[float] | None) -> list[float] | None:
        if ends and ends[0] >= ends[1]:
            raise ValueError("must be [black, white], with black the lower.")
        return ends

    def framing(self, root: Path) -> Framing:
        return replace(super().framing(root), pixel_range=tuple(self.pixel_range or ()))

    def note_given_split(self) -> None:
        """Warn of the keys that would have split data which came with its splits."""
        for key in sorted(changed_values(self).keys() & {"test_fraction", "split_seed"}):
            warn_of_input(f"{key} has no effect, because {self.data_path} has a test split.")

    def test_rows(self, name: str, size: int) -> np.ndarray:
        if size < 2:
            raise InputError(f"The class {name} has one image: too few to train and test on.")
        return hold_out(size, self.test_fraction, self.split_seed)


@register_dataset("folder")
class Folder(OwnData, ImageFolders):
    """The user's images: train/CLASS/* with test/ or val/, or just CLASS/*."""

    defaults = {"crop_padding": None, "flip": True}

    image_size: int = Field(32, ge=8, le=2048, description="Side of the square the model sees.")
    stream: bool | Literal["auto"] = Field(
        "auto", description="Decode images as they are used; auto does above 4 GiB of pixels."
    )

    @cached_property
    def _listing(self) -> Listing:
        folder = Path(self.data_path)
        if (listing := list_splits(folder)) is not None:
            self.note_given_split()
            return listing
        listing = {"train": {}, "test": {}}
        for name, files in list_classes(folder).items():
            for file, for_testing in zip(files, self.test_rows(name, len(files)), strict=True):
                listing["test" if for_testing else "train"].setdefault(name, []).append(file)
        return listing

    def listing(self, root: Path) -> Listing:
        return self._listing

    def load(self, root: Path, part: Part) -> Split:
        if self.pixel_range and tuple(self.pixel_range) != self.framing(root).pixel_range:
            raise InputError("pixel_range: an extension reads images as the run before it did.")
        return super().load(root, part)

    def shape(self, root: Path) -> Shape:
        train = self._listing["train"]
        return Shape(len(train), 3, self.image_size, self.image_size, sum(map(len, train.values())))

    def fits_memory(self, root: Path) -> bool:
        if self.stream != "auto":
            return not self.stream
        images = sum(len(files) for split in self._listing.values() for files in split.values())
        return images * 3 * self.image_size**2 <= MAX_BYTES_IN_MEMORY
