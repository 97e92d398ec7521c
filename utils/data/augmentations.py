"""Augmentations of single images, and the random streams that they draw from."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import ModuleType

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


def augment(pixels: Tensor, draws: Tensor, names: Sequence[str]) -> Tensor:
    """Put uint8 pixels (n, height, width, channels) through the named augmentations, in order.

    Each draws from a stream named by itself and the image's `draws`. So an image's result depends
    neither on the rest of its batch, nor on how much another augmentation has drawn.
    """
    batch = pixels.cpu().numpy()
    size, mode = batch.shape[2:0:-1], ("L", "LA", "RGB", "RGBA")[batch.shape[3] - 1]
    streams = {name: _STREAMS.get(AUGMENTATIONS[name], _ALL_STREAMS) for name in names}
    results = bytearray()
    with _private_streams():
        for values, drawn in zip(batch, map(str, draws.tolist()), strict=True):
            image = Image.frombytes(mode, size, values.tobytes())
            for name in names:
                seed = derive_seed("augmentation", name, drawn)
                for seed_stream in streams[name]:
                    seed_stream(seed)
                image = _applied(name, image)
            results += image.tobytes()
    return torch.from_numpy(np.frombuffer(results, np.uint8).reshape(batch.shape)).to(pixels.device)


def _applied(name: str, image: Image.Image) -> Image.Image:
    result = AUGMENTATIONS[name](image)
    if not isinstance(result, Image.Image) or (result.size, result.mode) != (
        image.size,
        image.mode,
    ):
        found = _description(result)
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
