"""What the data sets that users bring have in common."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import AfterValidator, Field, field_validator

from ...errors import InputError
from ...files import user_path
from ...logs import tell_of_input, warn_of_input
from ...options import changed_values
from ..dataset import Dataset, Part, Split
from ..decoding import image_hashes
from ..image_files import ImageFiles, InputFormat
from ..tasks import held_out

DataPath = Annotated[str, AfterValidator(lambda text: str(user_path(text).absolute()))]
#: Images that span fewer of the 256 grey levels than this have lost most of their contrast.
FEW_LEVELS = 32


class OwnData(Dataset):
    users_own: ClassVar[bool] = True
    former_defaults = {"pixel_range": None, "copies": "anywhere"}

    data_path: DataPath = Field(description="The folder or file that holds the images.")
    test_fraction: float = Field(
        0.2, gt=0, lt=1, description="Share of each class for testing, if there is no test split."
    )
    split_seed: int = Field(0, ge=0, lt=2**32, description="Seed of that split.")
    copies: Literal["together", "anywhere"] = Field(
        "together", description="Whether equal images stay on one side of a split that is drawn."
    )
    pixel_range: (
        Annotated[list[float], Field(min_length=2, max_length=2)] | Literal["auto"] | None
    ) = Field(
        "auto",
        description="The values of black and white in arrays, and in images of over 8 bits. auto "
        "takes them from the training images, and null from the type of their numbers.",
    )

    @field_validator("pixel_range")
    @classmethod
    def _rises(cls, ends: list[float] | str | None) -> list[float] | str | None:
        if isinstance(ends, list) and ends[0] >= ends[1]:
            raise ValueError("must be [black, white], with black the lower.")
        return ends

    def input_format(self, root: Path) -> InputFormat:
        return self.ranged(super().input_format(root))

    def ranged(self, input_format: InputFormat) -> InputFormat:
        given = tuple(self.pixel_range) if isinstance(self.pixel_range, list) else ()
        return replace(input_format, pixel_range=given, stretch=self.pixel_range == "auto")

    def load(self, root: Path, part: Part) -> Split:
        return getattr(self.read(root), part)

    def identities(self, images: np.ndarray | ImageFiles) -> list[bytes] | None:
        return [*map(bytes, image_hashes(images))] if self.copies == "together" else None

    def note_given_split(self) -> None:
        """Warn of the keys that would have split data which came with its splits."""
        for key in sorted(changed_values(self).keys() & {"test_fraction", "split_seed"}):
            warn_of_input(f"{key} has no effect, because {self.data_path} has a test split.")

    def drawn_split(
        self, images: np.ndarray | ImageFiles, labels: np.ndarray, names: Sequence[str]
    ) -> np.ndarray:
        """Mark the test images."""
        classes = [np.flatnonzero(labels == label) for label in range(len(names))]
        seeds = [(self.split_seed,)] * len(names)
        marks = held_out(classes, self.test_fraction, seeds, self.identities(images))
        tested = labels < 0
        for name, rows, held in zip(names, classes, marks, strict=True):
            if held.all() or not held.any():
                raise InputError(
                    f"The class {name} has one image, copies aside: too few to train and test on."
                )
            tested[rows] = held
        tell_of_input(
            f"{self.data_path} has no test split, so {tested.sum():,} of its {len(labels):,} "
            "images are drawn for testing (test_fraction, split_seed)."
        )
        return tested


def found_range(input_format: InputFormat, low: float, high: float) -> InputFormat:
    """Return the format that maps the training images' values to all grey levels."""
    tell_of_input(
        f"Black is {low:g} and white is {high:g}, as in the training images (pixel_range)."
    )
    return replace(input_format, pixel_range=(float(low), float(high if high > low else low + 1)))
