"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009)."""

import pickle
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ...errors import InputError
from ..dataset import Part, Resizable, Shape, SourceFile, Split, register_dataset
from .download import Remote, download_folder

_SITE = "https://www.cs.toronto.edu/~kriz"


def _latin1_bytes(text: str, encoding: str) -> bytes:
    return text.encode("latin-1")


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and plain data, and refuses every other callable."""

    def find_class(self, module: str, name: str) -> Any:
        array = np.empty(0)
        allowed = {
            ("numpy.core.multiarray", "_reconstruct"): array.__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): array.__reduce_ex__(5)[0],
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("_codecs", "encode"): _latin1_bytes,  # how protocol 2 spells bytes
        }
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in allowed:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return allowed[key]


def read_pickle(path: Path, *keys: str) -> list[Any]:
    """Return entries of a CIFAR file written by Python 2 or 3, without running any code in it."""
    try:
        with path.open("rb") as file:
            content = _ArrayUnpickler(file, encoding="latin1").load()
        entries = {_text(key): value for key, value in content.items()}
        return [entries[key] for key in keys]
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(
            f"{path} is not a readable CIFAR file ({error}). "
            f"Replace it, or delete {path.parent} to have it downloaded."
        ) from None


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value


@register_dataset("cifar10")
class CIFAR10(Resizable):
    """CIFAR-10, with PyCIL's augmentation."""

    defaults = {
        "mean": [0.4914, 0.4822, 0.4465],
        "std": [0.2023, 0.1994, 0.2010],
        "crop_padding": 4,
        "flip": True,
        "brightness": 63 / 255,
    }
    remote: ClassVar = Remote(f"{_SITE}/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a")
    folder: ClassVar = "cifar-10-batches-py"
    files: ClassVar = {"train": [f"data_batch_{k}" for k in range(1, 6)], "test": ["test_batch"]}
    names: ClassVar = ("batches.meta", "label_names")
    label_key: ClassVar = "labels"

    def shape(self, root: Path) -> Shape:
        return Shape(10, 3, 32, 32, 50_000)

    def download(self, root: Path) -> None:
        download_folder(self.remote, root / self.folder)

    def class_names(self, root: Path) -> list[str]:
        file, key = self.names
        return [_text(name) for name in read_pickle(root / self.folder / file, key)[0]]

    def source_files(self, root: Path) -> list[SourceFile]:
        names = [self.names[0], *self.files["train"], *self.files["test"]]
        return [SourceFile(root / self.folder / name) for name in names]

    def load(self, root: Path, part: Part) -> Split:
        paths = [root / self.folder / name for name in self.files[part]]
        rows, labels = zip(*(read_pickle(p, "data", self.label_key) for p in paths), strict=True)
        if any(np.shape(block)[1:] != (3072,) for block in rows):
            raise InputError(f"{paths[0].parent} does not hold rows of 32×32 colour images.")
        images = np.concatenate(rows).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return Split(np.ascontiguousarray(images), np.concatenate(labels))


@register_dataset("cifar100")
class CIFAR100(CIFAR10):
    """CIFAR-100, with PyCIL's augmentation."""

    defaults = {"mean": [0.5071, 0.4867, 0.4408], "std": [0.2675, 0.2565, 0.2761]}
    remote: ClassVar = Remote(
        f"{_SITE}/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"
    )
    folder: ClassVar = "cifar-100-python"
    files: ClassVar = {"train": ["train"], "test": ["test"]}
    names: ClassVar = ("meta", "fine_label_names")
    label_key: ClassVar = "fine_labels"

    def shape(self, root: Path) -> Shape:
        return Shape(100, 3, 32, 32, 50_000)


@register_dataset("cifar10_aa")
class AutoAugmentedCIFAR10(CIFAR10):
    """CIFAR-10, with AutoAugment and Cutout as well."""

    defaults = {"augmentations": ["autoaugment", "cutout"]}


@register_dataset("cifar100_aa")
class AutoAugmentedCIFAR100(CIFAR100):
    """CIFAR-100, with AutoAugment and Cutout as well."""

    defaults = AutoAugmentedCIFAR10.defaults
