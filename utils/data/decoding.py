"""Checking every file of a data set once, and caching the result."""

import hashlib
import io
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..errors import FladError, InputError
from ..files import digest, write_atomically
from ..logs import warn_of_input
from .image_files import Framing, ImageFiles, quiet_pillow
from .lost_detail import Trace, decoding_warnings

log = logging.getLogger("flad")
_CHUNK = 256
Decoded = tuple[np.ndarray, list[str]]  # each image's pixels or only their hash, and warnings


def read_images(
    paths: list[str], framing: Framing, in_memory: bool, cache_folder: Path
) -> np.ndarray | ImageFiles:
    """Return the pixels, or else files known to be readable. Corrupt files are all named."""
    place = digest([os.path.abspath(paths[0]), astuple(framing), in_memory])
    cache, signature = cache_folder / f"{place}.npz", digest([_stamp(path) for path in paths])
    if (decoded := _read_cache(cache, signature)) is None:
        decoded = _decode(paths, framing, in_memory)
        buffer = io.BytesIO()
        np.savez(
            buffer, signature=signature, content=decoded[0], warnings=np.array(decoded[1], str)
        )
        try:
            write_atomically(cache, buffer.getbuffer())
        except FladError:
            log.warning("Cannot write the cache %s: the next run decodes the images again.", cache)
    content, warnings = decoded
    for warning in warnings:
        warn_of_input(warning)
    return (
        content if in_memory else ImageFiles(paths, framing, pixel_checksum(content, hashed=True))
    )


def _image_hash(pixels: np.ndarray) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(np.ascontiguousarray(pixels).data).digest(), np.uint8)


def pixel_checksum(images: np.ndarray, hashed: bool = False) -> str:
    """Hash the images' hashes, which gives one answer whether or not they all fit in memory."""
    rows = images if hashed else np.stack([_image_hash(image) for image in images])
    return hashlib.sha256(rows.tobytes()).hexdigest()[:16]


def _stamp(path: str) -> tuple[str, int, int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        raise InputError(f"{path}: not a readable image ({error.strerror})") from None
    # The change time also moves when a tool rewrites a file and restores its date.
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read_cache(cache: Path, signature: str) -> Decoded | None:
    try:
        with cache.open("rb") as file, np.load(file) as stored:
            if stored["signature"] != signature:
                return None
            return stored["content"], stored["warnings"].tolist()
    except Exception:  # However a cache is damaged, the images are decoded again.
        return None


def _decode(paths: list[str], framing: Framing, in_memory: bool) -> Decoded:
    shape = (framing.height, framing.width, framing.channels) if in_memory else (32,)
    content, problems = np.empty((len(paths), *shape), np.uint8), []
    traces: dict[int, Trace] = {}

    def decode_chunk(start: int) -> None:
        for row, path in enumerate(paths[start : start + _CHUNK], start):
            try:
                pixels, info = framing.read(path)
                content[row] = pixels if in_memory else _image_hash(pixels)
                traces[row] = Trace.of(pixels, info)
            except InputError as error:
                problems.append(str(error))

    starts = range(0, len(paths), _CHUNK)
    with quiet_pillow(), ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        chunks = pool.map(decode_chunk, starts)
        list(
            tqdm(
                chunks, "Reading images", len(starts), leave=False, disable=None, unit_scale=_CHUNK
            )
        )
    if problems:
        listed = "\n  ".join(sorted(problems)[:20])
        raise InputError(f"{len(problems)} image(s) cannot be used. Mend or remove:\n  {listed}")
    return content, decoding_warnings(paths, [traces[row] for row in range(len(paths))])
