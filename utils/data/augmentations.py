"""Augmentations of single images, by name."""

import random
from collections.abc import Callable, Iterable
from functools import cache
from types import ModuleType

from PIL import Image

from ..errors import InputError
from ..registry import Registry

#: From a Pillow image to one of the same size and mode, as a torchvision transform is. It may draw
#: from the global streams of torch, NumPy and `random`.
Augmentation = Callable[[Image.Image], Image.Image]

AUGMENTATIONS: Registry[Augmentation] = Registry("augmentations")
register_augmentation = AUGMENTATIONS.register


@cache
def _policies() -> ModuleType:
    from . import policies  # torchvision takes seconds to load, and most runs can do without.

    return policies


@register_augmentation("autoaugment")
def autoaugment(image: Image.Image) -> Image.Image:
    """One of the 25 pairs of operations in AutoAugment's CIFAR-10 policy (Cubuk et al., 2019)."""
    return _policies().cifar_policy(image)


@register_augmentation("randaugment")
def randaugment(image: Image.Image) -> Image.Image:
    """Two of RandAugment's 14 operations, at magnitude 9 of 30 (Cubuk et al., 2020)."""
    return _policies().two_random_operations(image)


@register_augmentation("cutout")
def cutout(image: Image.Image) -> Image.Image:
    """A black square of half the image's side, around any pixel (DeVries and Taylor, 2017)."""
    # torchvision's RandomErasing is another distribution: its hole never crosses the border.
    x, y = (random.randrange(side) for side in image.size)
    reach = min(image.size) // 4
    image.paste(0, (x - reach, y - reach, x + reach, y + reach))
    return image


def augmentation_names(names: Iterable[str]) -> list[str]:
    """Return the names as they are registered, refusing unknown and repeated ones."""
    found = [AUGMENTATIONS.resolve(name) for name in names]
    for name in found:
        if found.count(name) > 1:
            raise InputError(f"augmentations: {name!r} appears twice.")
    return found
