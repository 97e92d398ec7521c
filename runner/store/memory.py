"""memory.pt: the images that a finished run hands on to its extensions."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...utils.data.image_files import File, ImageFiles, InputFormat
from ...utils.data.scenario import LabelledImages, ScenarioData
from ...utils.errors import FladError, InputError
from ...utils.hashing import checksum
from ...utils.logs import log
from .files import load_file, save_file


@dataclass(frozen=True)
class StoredTestSet:
    """What an extension needs to test the earlier classes. It stays out of the run's folder."""

    #: The test images, unless they can be loaded by the data set's name.
    test: LabelledImages | None
    #: The `image_hashes` of the user's images that were trained on. None in format 1.
    trained_on: list[int] | None

    def save(self, cache: Path) -> str:
        """Write it into the data's cache, and return its name there."""
        tests = {"test": _pack(self.test)} if self.test else {}
        content = {"trained_on": self.trained_on} | tests
        name = f"tests-{checksum([content])[:16]}.pt"
        try:
            save_file(cache / name, "memory", content)
        except FladError:
            log.warning("Cannot write to %s, so extend will need this run's images.", cache)
        return name

    @classmethod
    def of_data(cls, data: ScenarioData) -> "StoredTestSet":
        hashes = image_hashes(data.train.images, np.flatnonzero(data.train.labels >= 0))
        return cls(data.test, sorted({*hashes, *data.trained_on_earlier}))

    @classmethod
    def of(cls, stored: dict[str, Any], input_format: InputFormat) -> "StoredTestSet":
        test = _unpack(stored["test"], input_format) if "test" in stored else None
        return cls(test, stored.get("trained_on"))


@dataclass(frozen=True)
class Memory:
    #: The training images that the learner still refers to, its exemplars first.
    kept: LabelledImages
    #: The length of each list of exemplars.
    list_sizes: list[int]
    #: The row of each kept image, and the number of rows in all. Older files may lack it.
    numbering: tuple[list[int], int] | None
    #: Its name in the data's cache, or None for a published data set. Older files hold it whole.
    test_set: str | StoredTestSet | None

    def save(self, path: Path) -> None:
        kept = self.kept
        if isinstance(kept.images, ImageFiles):
            files = [_content(file) for file in kept.images.files]
            kept = replace(kept, images=replace(kept.images, files=files))
        stored: dict[str, Any] = {"exemplars": _pack(kept), "list_sizes": self.list_sizes}
        stored |= {"numbering": self.numbering, "examination": self.test_set}
        save_file(path, "memory", stored)

    @classmethod
    def load(cls, path: Path, input_format: InputFormat) -> "Memory":
        stored = load_file(path, "memory")
        return cls(
            _unpack(stored["exemplars"], input_format),
            stored["list_sizes"],
            stored.get("numbering"),
            stored["examination"]
            if "examination" in stored
            else StoredTestSet.of(stored, input_format),
        )

    def test_set_in(self, cache: Path, input_format: InputFormat) -> StoredTestSet | None:
        if not isinstance(self.test_set, str):
            return self.test_set or StoredTestSet(None, [])
        try:
            return StoredTestSet.of(
                load_file(cache / Path(self.test_set).name, "memory"), input_format
            )
        except InputError:
            return None

    def training_rows(self) -> LabelledImages:
        """Return the kept images, under `numbering` at their old rows. Gaps have the label −1."""
        if self.numbering is None:
            return self.kept
        (rows, count), kept = self.numbering, self.kept
        labels, tasks = np.full((2, count), -1)
        labels[rows], tasks[rows] = kept.labels, kept.tasks
        if isinstance(kept.images, ImageFiles):
            files = dict(zip(rows, kept.images.files, strict=True))
            spread = replace(kept.images, files=[files.get(row, b"") for row in range(count)])
            return LabelledImages(spread, labels, tasks)
        images = np.zeros((count, *kept.images.shape[1:]), np.uint8)
        images[rows] = kept.images
        return LabelledImages(images, labels, tasks)


def image_hashes(images: np.ndarray | ImageFiles, rows: np.ndarray) -> list[int]:
    """Return a number for each of these rows' images, by which a copy of it is recognised."""
    contents = (
        _content(images.files[row]) if isinstance(images, ImageFiles) else images[row].tobytes()
        for row in rows
    )
    return [int.from_bytes(hashlib.sha256(content).digest()[:8]) for content in contents]


def _content(file: File) -> bytes:
    return Path(file).read_bytes() if isinstance(file, str) else file


def _pack(part: LabelledImages) -> dict[str, Any]:
    images: Any = part.images
    if isinstance(images, ImageFiles):
        images = [
            f if isinstance(f, str) else torch.frombuffer(bytearray(f), dtype=torch.uint8)
            for f in images.files
        ]
    else:
        images = torch.tensor(images)
    labels, tasks = torch.tensor(part.labels), torch.tensor(part.tasks)
    return {"images": images, "labels": labels, "tasks": tasks}


def _unpack(stored: dict[str, Any], input_format: InputFormat) -> LabelledImages:
    images = stored["images"]
    if isinstance(images, list):
        files = [file if isinstance(file, str) else file.numpy().tobytes() for file in images]
        images = ImageFiles(files, input_format)
    else:
        images = images.numpy()
    return LabelledImages(images, stored["labels"].numpy(), stored["tasks"].numpy())
