"""Domain-incremental data sets whose tasks show the same images with their pixels moved."""

from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import Field

from ..dataset import Dataset, Domain, register_dataset
from .mnist import MNIST, Digits

_UNNORMALISED = {"mean": [0.0], "std": [1.0]}


def _move_pixels(images: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Give each pixel the value at its flat position `origin`, or black where that is −1."""
    moved = images.reshape(len(images), len(origin), -1).take(origin, axis=1)
    moved[:, origin < 0] = 0
    return moved.reshape(images.shape)


class Rotated(Dataset):
    has_domains = True

    angles: list[float] = Field(
        [0.0, 160.0, 80.0],
        min_length=1,
        description="Anticlockwise rotation of each task, degrees.",
    )

    def domains(self, root: Path) -> list[Domain]:
        return [Domain(f"{angle:g}°", range(self.shape(root).classes)) for angle in self.angles]

    def in_domain(self, images: np.ndarray, domain: int) -> np.ndarray:
        # Nearest-neighbour rotation only moves pixels, so one image of positions stands for all.
        height, width = images.shape[1:3]
        positions = Image.fromarray(np.arange(height * width, dtype=np.int32).reshape(-1, width))
        rotated = positions.rotate(self.angles[domain], Image.Resampling.NEAREST, fillcolor=-1)
        return _move_pixels(images, np.asarray(rotated).ravel())


@register_dataset("rotated_mnist")
class RotatedMNIST(Rotated, MNIST):
    """MNIST at one angle per task, with pixels from 0 to 1."""

    defaults = _UNNORMALISED


@register_dataset("rotated_digits")
class RotatedDigits(Rotated, Digits):
    """The offline digits at one angle per task, with pixels from 0 to 1."""

    defaults = _UNNORMALISED


@register_dataset("permuted_mnist")
class PermutedMNIST(MNIST):
    """MNIST as it is in the first task, then with one fixed shuffle of the pixels per task."""

    defaults = _UNNORMALISED
    has_domains = True

    permutations: int = Field(3, ge=1, le=200, description="The number of tasks.")
    permutation_seed: int = Field(0, ge=0, lt=2**32, description="Seed of the shuffles.")

    def domains(self, root: Path) -> list[Domain]:
        return [Domain(f"shuffle {number}", range(10)) for number in range(self.permutations)]

    def in_domain(self, images: np.ndarray, domain: int) -> np.ndarray:
        if domain == 0:
            return images
        random = np.random.RandomState([self.permutation_seed, domain])
        return _move_pixels(images, random.permutation(images.shape[1] * images.shape[2]))
