"""MNIST (LeCun, Cortes and Burges) and scikit-learn's 8×8 digits (Alpaydin and Kaynak)."""

import gzip
import zlib
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..dataset import Part, Resizable, Shape, SourceFile, Split, register_dataset
from .download import Remote, download

_SITE = "https://ossci-datasets.s3.amazonaws.com/mnist"
_FILES = {
    "train": (
        Remote(f"{_SITE}/train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        Remote(f"{_SITE}/train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"),
    ),
    "test": (
        Remote(f"{_SITE}/t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
        Remote(f"{_SITE}/t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
    ),
}


def _file(root: Path, remote: Remote) -> Path:
    """Return the unpacked file if there is one, and otherwise the archive."""
    packed = root / "MNIST/raw" / remote.name
    return packed.with_suffix("") if packed.with_suffix("").exists() else packed


def _read_idx(path: Path) -> np.ndarray:
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if raw[:3] != b"\0\0\x08":
            raise ValueError("wrong header")
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape).copy()
    except (OSError, EOFError, IndexError, ValueError, zlib.error) as error:
        raise InputError(
            f"{path} is not a readable MNIST file ({error}). Delete it to have it downloaded."
        ) from None


@register_dataset("mnist")
class MNIST(Resizable):
    """MNIST, without augmentation."""

    defaults = {"mean": [0.1307], "std": [0.3081]}

    def shape(self, root: Path) -> Shape:
        return Shape(10, 1, 28, 28, 60_000)

    def download(self, root: Path) -> None:
        for remote in (*_FILES["train"], *_FILES["test"]):
            if _file(root, remote).suffix == ".gz":
                download(remote, root / "MNIST/raw")

    def source_files(self, root: Path) -> list[SourceFile]:
        return [SourceFile(_file(root, remote)) for remote in (*_FILES["train"], *_FILES["test"])]

    def load(self, root: Path, part: Part) -> Split:
        images, labels = (_read_idx(_file(root, remote)) for remote in _FILES[part])
        return Split(images[..., None], labels)


@cache
def _digits() -> tuple[np.ndarray, np.ndarray]:
    """Read the file that `load_digits` reads. Importing scikit-learn for it takes a second."""
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(file), delimiter=",")
    return table[:, :-1], table[:, -1].astype(int)


@register_dataset("digits")
class Digits(Resizable):
    """scikit-learn's 1,797 digits of 8×8 pixels. Every fifth of a class is for testing."""

    def shape(self, root: Path) -> Shape:
        return Shape(10, 1, 8, 8, 1442)

    def load(self, root: Path, part: Part) -> Split:
        rows, labels = _digits()
        for_testing = np.zeros(len(labels), bool)
        for digit in range(10):
            for_testing[np.flatnonzero(labels == digit)[4::5]] = True
        chosen = for_testing == (part == "test")
        images = np.rint(rows[chosen] * (255 / 16)).astype(np.uint8)
        return Split(images.reshape(-1, 8, 8, 1), labels[chosen])
