"""Checking every file of a data set once, and caching the result."""

import hashlib
import io
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..errors import FladError, InputError
from ..files import digest, write_atomically
from ..logs import log, warn_of_input
from .image_files import ImageFiles, InputFormat, quiet_pillow
from .listing import some

_CHUNK = 256
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Decoded:
    """Images that are known to be readable, and what was seen in each."""

    images: np.ndarray | ImageFiles
    #: Each image's lowest and highest value as stored, or NaN if it has only 8 bits.
    extremes: np.ndarray
    #: Its darkest and brightest level after decoding.
    levels: np.ndarray
    #: Whether it has colours of 16 bits, of which Pillow keeps the top 8.
    truncated: np.ndarray

    def part(self, rows: np.ndarray) -> np.ndarray | ImageFiles:
        images = self.images[rows]
        if isinstance(images, ImageFiles):
            return replace(images, checksum=pixel_checksum(image_hashes(images), hashed=True))
        return images


def read_images(
    paths: list[str], input_format: InputFormat, in_memory: bool, cache_folder: Path
) -> Decoded:
    """Return the pixels, or else files known to be readable. Corrupt files are all named."""
    place = digest([os.path.abspath(paths[0]), astuple(input_format), in_memory])
    cache = cache_folder / f"{place}.npz"
    signature = digest([file_stamp(path) for path in paths])
    if (found := _read_cache(cache, signature)) is None:
        found, buffer = _decode(paths, input_format, in_memory), io.BytesIO()
        arrays: dict[str, Any] = found | {"signature": signature}
        np.savez(buffer, **arrays)
        try:
            write_atomically(cache, buffer.getbuffer())
        except FladError:
            log.warning("Cannot write the cache %s: the next run decodes the images again.", cache)
    if several := [paths[row] for row in np.flatnonzero(found["more_frames"])]:
        warn_of_input(f"Only the first frame or page is used of {some(several, 3)}.")
    content, seen = found["content"], (found["extremes"], found["levels"], found["truncated"])
    if in_memory:
        return Decoded(content, *seen)
    return Decoded(
        ImageFiles(paths, input_format, pixel_checksum(content, hashed=True), content), *seen
    )


def _image_hash(pixels: np.ndarray) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(np.ascontiguousarray(pixels).data).digest(), np.uint8)


def image_hashes(images: np.ndarray | ImageFiles) -> np.ndarray:
    """Return 32 bytes for each image, which are equal where the network sees equal pixels."""
    if isinstance(images, ImageFiles):
        assert images.hashes is not None
        return images.hashes
    return np.array([_image_hash(image) for image in images], np.uint8).reshape(-1, 32)


def pixel_checksum(images: np.ndarray, hashed: bool = False) -> str:
    """Hash the images' hashes, which gives one answer whether or not they all fit in memory."""
    return hashlib.sha256((images if hashed else image_hashes(images)).tobytes()).hexdigest()[:16]


def file_stamp(path: str) -> tuple[str, int, int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        raise InputError(f"{path}: not a readable image ({error.strerror})") from None
    # The change time also moves when a tool rewrites a file and restores its date.
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read_cache(cache: Path, signature: str) -> Arrays | None:
    try:
        with cache.open("rb") as file, np.load(file) as stored:
            return dict(stored) if stored["signature"] == signature else None
    except Exception:  # However a cache is damaged, the images are decoded again.
        return None


def _decode(paths: list[str], input_format: InputFormat, in_memory: bool) -> Arrays:
    shape = (input_format.height, input_format.width, input_format.channels) if in_memory else (32,)
    count = len(paths)
    found: Arrays = {
        "content": np.empty((count, *shape), np.uint8),
        "extremes": np.empty((count, 2)),
        "levels": np.empty((count, 2), int),
        "truncated": np.empty(count, bool),
        "more_frames": np.empty(count, bool),
    }
    problems = []

    def decode_chunk(start: int) -> None:
        for row, path in enumerate(paths[start : start + _CHUNK], start):
            try:
                pixels, info = input_format.read(path)
            except InputError as error:
                problems.append(str(error))
                continue
            info["content"] = pixels if in_memory else _image_hash(pixels)
            for key, value in (info | {"levels": (pixels.min(), pixels.max())}).items():
                found[key][row] = value

    starts = range(0, count, _CHUNK)
    with quiet_pillow(), ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        chunks = pool.map(decode_chunk, starts)
        shown: Any = {"leave": False, "disable": None, "unit_scale": _CHUNK}
        list(tqdm(chunks, "Reading images", len(starts), **shown))
    if problems:
        listed = "\n  ".join(sorted(problems)[:20])
        raise InputError(f"{len(problems)} image(s) cannot be used. Mend or remove:\n  {listed}")
    return found
