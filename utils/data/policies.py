"""torchvision's AutoAugment and RandAugment, with the same draws and pixels in half the time.

Pillow builds a table of tones for each image in a Python loop. Here it is cached, or NumPy's work.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from PIL import Image, ImageChops, ImageOps
from torchvision.transforms import AutoAugment, AutoAugmentPolicy, RandAugment, autoaugment

_GREY = 128
_TONES = np.arange(256, dtype=np.uint8)
_CIFAR = AutoAugment(AutoAugmentPolicy.CIFAR10)

two_random_operations = RandAugment(fill=_GREY)
two_random_operations._augmentation_space = cache(two_random_operations._augmentation_space)


@cache
def _autocontrast_table(low: int, high: int) -> np.ndarray:
    """Ask Pillow for the table of a band with these extremes, as its versions round differently."""
    tones = Image.fromarray(_TONES.clip(low, high)[None])
    return np.asarray(ImageOps.autocontrast(tones))[0]


def _stretched(band: np.ndarray) -> np.ndarray:
    return _autocontrast_table(int(band.min()), int(band.max())).take(band)


def _equalised(band: np.ndarray) -> np.ndarray:
    counts = np.bincount(band)
    if not (step := (len(band) - int(counts[-1])) // 255):
        return band
    return np.minimum((counts.cumsum() - counts + step // 2) // step, 255).take(band)


_BY_BAND: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "AutoContrast": lambda band, _: _stretched(band),
    "Equalize": lambda band, _: _equalised(band),
    "Solarize": lambda band, threshold: np.where(band < threshold, band, 255 - band),
}


def _operate(image: Image.Image, operation: str, magnitude: float) -> Image.Image:
    if operation == "Invert":
        return ImageChops.invert(image)
    if operation not in _BY_BAND:
        return autoaugment._apply_op(image, operation, magnitude, _CIFAR.interpolation, _GREY)
    pixels = np.frombuffer(bytearray(image.tobytes()), np.uint8)
    for band in pixels.reshape(-1, len(image.mode)).T:
        band[:] = _BY_BAND[operation](band, magnitude)
    return Image.frombytes(image.mode, image.size, pixels.tobytes())


@cache
def _steps(number: int, width: int, height: int) -> list[tuple[str, float, float, bool]]:
    """Return a pair's operations, each with its probability, magnitude and whether it is signed."""
    space, steps = _CIFAR._augmentation_space(10, (height, width)), []
    for operation, probability, level in _CIFAR.policies[number]:
        levels, signed = space[operation]
        magnitude = 0.0 if level is None else float(levels[level])
        steps.append((operation, float(np.float32(probability)), magnitude, signed))
    return steps


def cifar_policy(image: Image.Image) -> Image.Image:
    number, chances, signs = _CIFAR.get_params(len(_CIFAR.policies))
    steps = zip(_steps(number, *image.size), chances.tolist(), signs.tolist(), strict=True)
    for (operation, probability, magnitude, signed), chance, sign in steps:
        if chance <= probability:
            image = _operate(image, operation, -magnitude if signed and not sign else magnitude)
    return image
