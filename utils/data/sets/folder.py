"""Data sets with one folder of images per class."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import AfterValidator, Field

from ...errors import InputError
from ...files import user_path
from ..dataset import Dataset, Part, Shape, Split, register_dataset
from ..decoding import read_images
from ..image_files import find_images, plain_name, visible_entries
from ..tasks import hold_out

MAX_BYTES_IN_MEMORY = 4 << 30
Listing = dict[Part, dict[str, list[str]]]  # split → class → files
DataPath = Annotated[str, AfterValidator(lambda text: str(user_path(text).absolute()))]


def _subfolders(folder: Path) -> dict[str, Path]:
    return {plain_name(e.name): Path(e.path) for e in visible_entries(folder) if e.is_dir()}


def list_classes(folder: Path) -> dict[str, list[str]]:
    classes = {name: find_images(path) for name, path in sorted(_subfolders(folder).items())}
    if not classes:
        raise InputError(f"{folder} must hold one folder of images per class.")
    if empty := [name for name, files in classes.items() if not files]:
        raise InputError(f"These classes in {folder} have no images: {', '.join(empty)}.")
    return classes


def list_splits(folder: Path) -> Listing | None:
    """List train/ with test/ or val/, or return None if the folder is not laid out that way."""
    named = {name.lower(): path for name, path in _subfolders(folder).items()}
    test = next((named[n] for n in ("test", "val", "valid", "validation") if n in named), None)
    if "train" not in named or not _subfolders(named["train"]):
        return None  # "train" may be a class, as in CIFAR-100.
    if "val" in named and test and not _subfolders(test):
        test = named["val"]  # ImageNet's test folder has no labels.
    if test is None:
        raise InputError(
            f"{folder} has train/ but no test/ or val/. To split it by test_fraction, "
            f"set data_path to {named['train']}."
        )
    listing: Listing = {"train": list_classes(named["train"]), "test": list_classes(test)}
    if lonely := sorted(listing["train"].keys() ^ listing["test"].keys()):
        raise InputError(
            f"These classes are in only one of {named['train']} and {test}: {', '.join(lonely)}."
        )
    return listing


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
            return listing
        listing = {"train": {}, "test": {}}
        for name, files in list_classes(folder).items():
            for file, for_testing in zip(files, self.test_rows(name, len(files)), strict=True):
                listing["test" if for_testing else "train"].setdefault(name, []).append(file)
        return listing

    def listing(self, root: Path) -> Listing:
        return self._listing

    def shape(self, root: Path) -> Shape:
        train = self._listing["train"]
        return Shape(len(train), 3, self.image_size, self.image_size, sum(map(len, train.values())))

    def fits_memory(self, root: Path) -> bool:
        if self.stream != "auto":
            return not self.stream
        images = sum(len(files) for split in self._listing.values() for files in split.values())
        return images * 3 * self.image_size**2 <= MAX_BYTES_IN_MEMORY
