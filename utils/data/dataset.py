"""What a data set declares, and the table of data sets."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, Field, PositiveFloat

from ..errors import InputError
from ..options import Options
from ..registry import Registry
from .augmentations import augmentation_names
from .image_files import ImageFiles, InputFormat

Part = Literal["train", "test"]


class Shape(NamedTuple):
    """What is known of a data set before its images are read."""

    classes: int
    channels: int
    height: int
    width: int
    train_size: int


class Split(NamedTuple):
    """Images, as uint8 (n, height, width, channels) or as files, and their class numbers."""

    images: np.ndarray | ImageFiles
    labels: np.ndarray


class Content(NamedTuple):
    """Both splits, and the format that they were read with."""

    input_format: InputFormat
    train: Split
    test: Split
    #: The domain of each training image and of each test image, if domains have their own images.
    origins: tuple[np.ndarray, np.ndarray] | None = None


class SourceFile(NamedTuple):
    path: str | Path
    #: What a list or a folder says of it, such as its split and class.
    labels: tuple[Any, ...] = ()


class Domain(NamedTuple):
    """One task of a domain-incremental data set, and the numbers of the classes that it teaches."""

    name: str
    classes: Collection[int]


def _known_augmentations(names: list[str]) -> list[str]:
    try:
        return augmentation_names(names)
    except InputError as error:  # Whoever parses the options names the key.
        raise ValueError(str(error).removeprefix("augmentations: ")) from None


class Dataset(Options):
    """A source of labelled images. Its fields are config keys; `root` is the data folder."""

    #: Whether the images are the user's, so that a later `extend` may not find them again.
    users_own: ClassVar[bool] = False
    #: Whether its tasks are `domains`, in place of groups of classes.
    has_domains: ClassVar[bool] = False
    #: Its own defaults for the keys that divide it into tasks.
    task_defaults: ClassVar[dict[str, Any]] = {}

    mean: list[float] | None = Field(
        None, description="Channel means on a 0 to 1 scale; null computes them."
    )
    std: list[PositiveFloat] | None = Field(
        None, description="Channel deviations on a 0 to 1 scale; null computes them."
    )
    crop_padding: int | None = Field(
        0, ge=0, le=512, description="Black border for the random crop; null is 1/8 of the side."
    )
    flip: bool = Field(False, description="Mirror half of the training images.")
    brightness: float = Field(0.0, ge=0, le=1, description="Scale brightness by up to ± this.")
    augmentations: Annotated[list[str], AfterValidator(_known_augmentations)] = Field(
        [], description="Applied next, in order: autoaugment, randaugment, cutout or a plugin's."
    )

    def shape(self, root: Path) -> Shape:
        raise NotImplementedError

    def load(self, root: Path, part: Part) -> Split:
        raise NotImplementedError

    def read(self, root: Path) -> Content:
        """Load both splits. One of them may depend on the other, as a drawn split does."""
        return Content(self.input_format(root), self.load(root, "train"), self.load(root, "test"))

    def source_files(self, root: Path) -> list[SourceFile]:
        """List all files that its content comes from, or none if they are not known."""
        return []

    def identities(self, images: np.ndarray | ImageFiles) -> list[bytes] | None:
        """Name each image so that copies have one name, if a drawn split must not part them."""
        return None

    def class_names(self, root: Path) -> list[str]:
        return [str(number) for number in range(self.shape(root).classes)]

    def input_format(self, root: Path) -> InputFormat:
        """How an image file is brought to this data set's size."""
        shape = self.shape(root)
        return InputFormat(shape.height, shape.width, shape.channels)

    def download(self, root: Path) -> None:
        """Fetch whatever `load` would miss."""

    def require_data(self, root: Path) -> None:
        """Raise the error that a run would get for files that it cannot download."""

    def missing_classes(self, root: Path) -> int:
        """Count the classes of the published data set that this copy of it lacks."""
        return 0

    def domains(self, root: Path) -> list[Domain]:
        raise NotImplementedError

    @property
    def has_fixed_test_set(self) -> bool:
        """Whether it tests on domains that no task teaches."""
        return False

    def in_domain(self, images: np.ndarray, domain: int) -> np.ndarray:
        """Return the images as task `domain` shows them, where all domains share their images."""
        raise NotImplementedError


class Resizable(Dataset):
    """A data set whose images the network can see at another size than they have."""

    image_size: int | None = Field(
        None, ge=4, le=2048, description="Side of the square the model sees; null is the set's own."
    )

    def input_format(self, root: Path) -> InputFormat:
        native, side = super().input_format(root), self.image_size
        return InputFormat(side, side, native.channels, averaged=True) if side else native


DATASETS: Registry[type[Dataset]] = Registry("dataset")
register_dataset = DATASETS.register
