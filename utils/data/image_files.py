"""Decoding image files, and bringing them to one size."""

import io
import math
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..errors import InputError

MAX_PIXELS = 150_000_000
#: Pillow reads more, but some of those by starting other programs.
_WANTED = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
FORMATS = tuple(kind for kind in _WANTED if kind in Image.registered_extensions().values())
File = str | bytes  # a path, or the file's content


@contextmanager
def quiet_pillow() -> Iterator[None]:
    """Hide Pillow's warnings: of sizes, which MAX_PIXELS bounds, and of metadata that is not used.

    Python's filters are shared, so whoever decodes in threads puts this around them all.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def as_file(pixels: np.ndarray) -> bytes:
    """Return uint8 pixels (height, width, 3) as the content of a PPM file."""
    return b"P6 %d %d 255\n" % (pixels.shape[1], pixels.shape[0]) + pixels.tobytes()


def open_image(file: File | Image.Image, input_format: "InputFormat") -> Image.Image:
    """Decode an image to upright 8-bit RGB.

    Its `info` says what was lost: "more_frames", "truncated" colours of 16 bits, and for greys of
    over 8 bits the "extremes" of their values.
    """
    try:
        with quiet_pillow(), _opened(file) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            truncated = stored.mode.startswith("RGB") and ";16" in str(getattr(stored, "tile", ""))
            image, extremes = (
                stored if input_format.as_stored else _upright(stored),
                (np.nan, np.nan),
            )
            if image.mode.startswith("I") or image.mode == "F":
                # Pillow's own conversion clips these at 255, which turns them white.
                values, white = np.asarray(image), 1.0 if image.mode == "F" else 65535.0
                low, high = extremes = float(values.min()), float(values.max())
                own = (low, high if high > low else low + 1) if input_format.stretch else ()
                image = Image.fromarray(to_8_bits(values, input_format.pixel_range or own, white))
            # A phone's JPEG ("MPO") has a preview or a depth map as its second frame.
            more_frames = stored.format != "MPO" and getattr(stored, "is_animated", False)
            if image.has_transparency_data and not input_format.as_stored:
                ground = Image.new("RGBA", image.size, (*[input_format.background] * 3, 255))
                image = Image.alpha_composite(ground, image.convert("RGBA"))
            image = image.convert("RGB")
            image.info = {"extremes": extremes, "more_frames": more_frames, "truncated": truncated}
            return image
    except MemoryError:
        raise
    except Exception as error:  # A damaged file can make a decoder raise anything.
        raise InputError(f"{_name(file)}: not a readable image ({error})") from None


def _opened(file: File | Image.Image) -> Image.Image:
    if isinstance(file, Image.Image):
        return file.copy()
    return Image.open(file if isinstance(file, str) else io.BytesIO(file), formats=FORMATS)


def _name(file: File | Image.Image) -> str:
    return file if isinstance(file, str) else "a stored image"


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    if isinstance(xmp := image.info.get("xmp"), bytes):
        # Pillow 11.2.1 fails on any that is not UTF-8, as one of ImageNet's is.
        image.info["xmp"] = xmp.decode("ascii", "ignore").encode()
    image.getexif()
    # Pillow keeps the tags that it has read. Given these, it would also write them out again,
    # which fails on any tag that a camera stored as the wrong type.
    for key in ("exif", "Raw profile type exif"):
        image.info.pop(key, None)
    return ImageOps.exif_transpose(image)


def to_8_bits(values: np.ndarray, pixel_range: Sequence[float], white: float) -> np.ndarray:
    """Map `pixel_range` to 0 to 255 and clip the rest. Without it, map 0 to `white` or refuse."""
    low, high = values.min(), values.max()
    if not np.isfinite([low, high]).all():
        raise ValueError("some of its values are not finite")
    if not pixel_range and not 0 <= low <= high <= white:
        raise ValueError(
            f"its values run from {low:g} to {high:g}, not from 0 to {white:g}. "
            "Set pixel_range to the values of black and white"
        )
    black, white = pixel_range or (0.0, white)
    return np.rint(((values - float(black)) / (white - black)).clip(0, 1) * 255).astype(np.uint8)


@dataclass(frozen=True)
class InputFormat:
    """How an image of any size becomes height × width.

    The centre is cut out after resizing to cover that size, enlarged by `zoom`. With
    `resized_crop`, training draws a random region instead, of at least the share `least_area`. With
    `averaged`, each pixel of a shrunken image is the mean of those it covers. Resizing is otherwise
    bilinear, or for the centre `bicubic`.
    """

    height: int
    width: int
    channels: int = 3
    zoom: float = 1.0
    resized_crop: bool = False
    averaged: bool = False
    #: The values of black and white in an image of over 8 bits.
    pixel_range: tuple[float, ...] = ()
    least_area: float = 0.08
    bicubic: bool = False
    #: Whether to ignore the EXIF orientation and transparency, as torchvision's loader does.
    as_stored: bool = False
    #: The grey level behind transparent parts.
    background: int = 0
    #: Without a `pixel_range`, whether each image's own extremes are black and white.
    stretch: bool = False

    def read(
        self, file: File | Image.Image, draw: float | None = None
    ) -> tuple[np.ndarray, dict[Any, Any]]:
        """Return a file's framed pixels, and the `info` of `open_image`."""
        image = open_image(file, self)
        try:
            with quiet_pillow():
                return self.apply(image, draw), image.info
        except InputError as error:
            raise InputError(f"{_name(file)}: {error}") from None

    def apply(self, image: Image.Image, draw: float | None = None) -> np.ndarray:
        if self.resized_crop and draw is not None:
            region = image.crop(_random_region(*image.size, self.least_area, random.Random(draw)))
            image = region.resize((self.width, self.height), Image.Resampling.BILINEAR)
        else:
            scale = self.zoom * max(self.width / image.width, self.height / image.height)
            width, height = (int(side * scale + 1e-6) for side in image.size)
            if width * height > MAX_PIXELS:
                raise InputError(f"An image of {image.width}×{image.height} is too elongated.")
            left, top = round((width - self.width) / 2), round((height - self.height) / 2)
            smooth = Image.Resampling.BICUBIC if self.bicubic else Image.Resampling.BILINEAR
            boxes = self.averaged and scale < 1
            image = image.resize((width, height), Image.Resampling.BOX if boxes else smooth)
            image = image.crop((left, top, left + self.width, top + self.height))
        return np.atleast_3d(np.asarray(image if self.channels == 3 else image.convert("L")))

    def apply_to_pixels(self, images: np.ndarray) -> np.ndarray:
        """Frame uint8 images of shape (n, height, width, channels)."""
        if images.shape[1:3] == (self.height, self.width):
            return images
        framed = np.empty((len(images), self.height, self.width, self.channels), np.uint8)
        for row, pixels in enumerate(images):
            picture = Image.fromarray(pixels[..., 0] if self.channels == 1 else pixels)
            framed[row] = self.apply(picture)
        return framed


def _random_region(
    width: int, height: int, least_area: float, rng: random.Random
) -> tuple[int, int, int, int]:
    """Draw a share of the area at an aspect ratio of 3/4 to 4/3 (Szegedy et al., CVPR 2015)."""
    for _ in range(10):
        area, ratio = width * height * rng.uniform(least_area, 1), (4 / 3) ** rng.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = rng.randint(0, width - across), rng.randint(0, height - down)
            return left, top, left + across, top + down
    across, down = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


@dataclass(frozen=True)
class ImageFiles:
    """Images that are decoded each time they are used. `checksum` covers their content."""

    files: Sequence[File]
    input_format: InputFormat
    checksum: str = ""
    #: A hash of each image's pixels, if they have all been decoded once.
    hashes: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: np.ndarray) -> "ImageFiles":
        hashes = None if self.hashes is None else self.hashes[rows]
        return replace(self, files=[self.files[row] for row in rows], hashes=hashes)

    def decode(self, rows: Sequence[int], draws: Sequence[float] | None = None) -> np.ndarray:
        drawn = [None] * len(rows) if draws is None else draws
        pairs = zip(rows, drawn, strict=True)
        return np.stack([self.input_format.read(self.files[row], draw)[0] for row, draw in pairs])
