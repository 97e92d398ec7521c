"""Finding and decoding image files."""

import io
import math
import os
import random
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import InputError

MAX_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".bmp",
        ".gif",
        ".tif",
        ".tiff",
        ".webp",
        ".ppm",
        ".pgm",
    ]
)
# Skipping these as stray files would silently train on part of the user's images.
_UNSUPPORTED = frozenset(
    [".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".dng", ".cr2", ".nef"]
)
File = str | bytes  # a path, or the file's content


def plain_name(name: str) -> str:
    """Return one spelling of accented names: macOS stores é as two characters."""
    return unicodedata.normalize("NFC", name)


def visible_entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """List a folder by name, without what operating systems and editors leave behind."""
    try:
        entries = [e for e in os.scandir(folder) if not e.name.startswith((".", "__MACOSX", "@ea"))]
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None
    # By stem first, so that the case or kind of an extension does not change the order.
    return sorted(entries, key=lambda entry: os.path.splitext(plain_name(entry.name)))


def find_images(folder: Path | str, _parents: tuple[str, ...] = ()) -> list[str]:
    """Return the images in and below `folder`, in a fixed order."""
    real, found = os.path.realpath(folder), []
    if real in _parents:
        raise InputError(f"{folder} is a link to a folder that contains it.")
    for entry in visible_entries(folder):
        suffix = os.path.splitext(entry.name)[1].lower()
        if entry.is_dir():
            found += find_images(entry.path, (*_parents, real))
        elif suffix in SUFFIXES:
            found.append(entry.path)
        elif suffix in _UNSUPPORTED:
            raise InputError(f"{entry.path}: {suffix} images cannot be read. Convert them to PNG.")
    return found


def open_image(file: File) -> Image.Image:
    """Decode an image to upright 8-bit RGB, with black behind any transparency."""
    name = file if isinstance(file, str) else "a stored image"
    try:
        source = file if isinstance(file, str) else io.BytesIO(file)
        with Image.open(source, formats=_FORMATS) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            return _to_rgb(ImageOps.exif_transpose(stored))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{name}: not a readable image ({error})") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips these at 255, which turns them white.
        values = np.asarray(image) / (1.0 if image.mode == "F" else 65535.0)
        if not (values.min() >= 0 and values.max() <= 1):
            raise ValueError("its values are neither 16-bit nor from 0 to 1")
        image = Image.fromarray(np.rint(values * 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("RGB")


@dataclass(frozen=True)
class Framing:
    """How an image of any size becomes height × width.

    The centre is cut out after resizing to cover that size, enlarged by `zoom`. With
    `resized_crop`, training draws a random region instead. With `averaged`, each pixel of a
    shrunken image is the mean of those it covers.
    """

    height: int
    width: int
    channels: int = 3
    zoom: float = 1.0
    resized_crop: bool = False
    averaged: bool = False

    def apply(self, image: Image.Image, draw: float | None = None) -> np.ndarray:
        if self.resized_crop and draw is not None:
            region = image.crop(_random_region(*image.size, random.Random(draw)))
            image = region.resize((self.width, self.height), Image.Resampling.BILINEAR)
        else:
            scale = self.zoom * max(self.width / image.width, self.height / image.height)
            width, height = (int(side * scale + 1e-6) for side in image.size)
            if width * height > MAX_PIXELS:
                raise InputError(f"An image of {image.width}×{image.height} is too elongated.")
            left, top = round((width - self.width) / 2), round((height - self.height) / 2)
            boxes = self.averaged and scale < 1
            image = image.resize(
                (width, height), Image.Resampling.BOX if boxes else Image.Resampling.BILINEAR
            )
            image = image.crop((left, top, left + self.width, top + self.height))
        return (
            np.asarray(image) if self.channels == 3 else np.asarray(image.convert("L"))[..., None]
        )

    def apply_to_pixels(self, images: np.ndarray) -> np.ndarray:
        """Frame uint8 images of shape (n, height, width, channels)."""
        if images.shape[1:3] == (self.height, self.width):
            return images
        framed = np.empty((len(images), self.height, self.width, self.channels), np.uint8)
        for row, pixels in enumerate(images):
            picture = Image.fromarray(pixels[..., 0] if self.channels == 1 else pixels)
            framed[row] = self.apply(picture)
        return framed


def _random_region(width: int, height: int, rng: random.Random) -> tuple[int, int, int, int]:
    """Draw 8 to 100% of the area at an aspect ratio of 3/4 to 4/3 (Szegedy et al., CVPR 2015)."""
    for _ in range(10):
        area, ratio = width * height * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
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
    framing: Framing
    checksum: str = ""

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: np.ndarray) -> "ImageFiles":
        return replace(self, files=[self.files[row] for row in rows])

    def decode(self, rows: Sequence[int], draws: Sequence[float] | None = None) -> np.ndarray:
        images = (open_image(self.files[row]) for row in rows)
        return np.stack(
            [
                self.framing.apply(im, None if draws is None else draws[i])
                for i, im in enumerate(images)
            ]
        )
