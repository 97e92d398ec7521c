"""Applying named augmentations to a batch, with random streams of their own."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError
from ..seeding import derive_seed, private_randomness
from .augmentations import AUGMENTATIONS, Augmentation, autoaugment, cutout, randaugment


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
