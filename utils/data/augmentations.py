"""Augmentations of single images, and the random streams that they draw from."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError
from ..registry import Registry
from ..seeding import derive_seed, private_randomness

#: From a Pillow image to one of the same size and mode, as a torchvision transform is. It may draw
#: from the global streams of torch, NumPy and `random`.
Augmentation = Callable[[Image.Image], Image.Image]

AUGMENTATIONS: Registry[Augmentation] = Registry("augmentations")
register_augmentation = AUGMENTATIONS.register
_GREY = 128


@register_augmentation("autoaugment")
def autoaugment(image: Image.Image) -> Image.Image:
    """One of the 25 pairs of operations in AutoAugment's CIFAR-10 policy (Cubuk et al., 2019)."""
    return _from_torchvision()["autoaugment"](image)


@register_augmentation("randaugment")
def randaugment(image: Image.Image) -> Image.Image:
    """Two of RandAugment's 14 operations, at magnitude 9 of 30 (Cubuk et al., 2020)."""
    return _from_torchvision()["randaugment"](image)


@register_augmentation("cutout")
def cutout(image: Image.Image) -> Image.Image:
    """A black square of half the image's side, around any pixel (DeVries and Taylor, 2017)."""
    # torchvision's RandomErasing is another distribution: its hole never crosses the border.
    x, y = (random.randrange(side) for side in image.size)
    reach = min(image.size) // 4
    image.paste(0, (x - reach, y - reach, x + reach, y + reach))
    return image


@cache
def _from_torchvision() -> dict[str, Augmentation]:
    from torchvision import transforms  # It takes seconds to load, and most runs can do without.

    policy = transforms.AutoAugmentPolicy.CIFAR10
    policies = {
        "autoaugment": transforms.AutoAugment(policy, fill=_GREY),
        "randaugment": transforms.RandAugment(fill=_GREY),
    }
    for each in policies.values():  # Most of a call would go into rebuilding this table.
        each._augmentation_space = cache(each._augmentation_space)
    return {name: each.forward for name, each in policies.items()}


def augmentation_names(names: Iterable[str]) -> list[str]:
    """Return the names as they are registered, refusing unknown and repeated ones."""
    found = [AUGMENTATIONS.resolve(name) for name in names]
    for name in found:
        if found.count(name) > 1:
            raise InputError(f"augmentations: {name!r} appears twice.")
    return found


def augment(pixels: Tensor, draws: Tensor, names: Sequence[str]) -> Tensor:
    """Put uint8 pixels (n, height, width, channels) through the named augmentations, in order.

    Each draws from a stream named by itself and the image's `draws`. So an image's result depends
    neither on the rest of its batch, nor on how much another augmentation has drawn.
    """
    batch = pixels.cpu().numpy().copy()
    with _private_streams():
        for values, drawn in zip(batch, draws.tolist(), strict=True):
            plane = values[..., 0] if values.shape[2] == 1 else values
            image = Image.fromarray(plane)
            for name in names:
                seed = derive_seed("augmentation", name, str(drawn))
                for seed_stream in _STREAMS.get(AUGMENTATIONS[name], _ALL_STREAMS):
                    seed_stream(seed)
                image = _applied(name, image)
            plane[:] = np.asarray(image)
    return torch.from_numpy(batch).to(pixels.device)


def _applied(name: str, image: Image.Image) -> Image.Image:
    result = AUGMENTATIONS[name](image)
    if result is not image and (found := _description(result)) != _description(image):
        raise InputError(f"augmentations: {name} must return {_description(image)}, not {found}.")
    return result


def _description(value: object) -> str:
    if isinstance(value, Image.Image):
        return f"a Pillow image of {value.width}×{value.height} in mode {value.mode}"
    return f"a {type(value).__name__}"


def _seed_numpy(seed: int) -> None:
    np.random.seed(seed >> 31)  # It takes 32 bits, and with the low ones it would repeat torch.


_ALL_STREAMS: list[Callable[[int], object]] = [
    torch.default_generator.manual_seed,
    random.seed,
    _seed_numpy,
]
#: Seeding takes as long as some augmentations do, so ours get only the stream that they draw from.
_STREAMS: dict[Augmentation, list[Callable[[int], object]]] = {
    autoaugment: [torch.default_generator.manual_seed],
    randaugment: [torch.default_generator.manual_seed],
    cutout: [random.seed],
}


@contextmanager
def _private_streams() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with private_randomness(torch.device("cpu")):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
