"""`status` notices other data, and reads no image while the files are untouched."""

import os
import pickle
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import coloured_images, tiny, train, write_images

from flad.runner.store import on_disk
from flad.runner.store.runs import find_runs

OWN = {"data_path": "own", "image_size": 8}


def swap(first, second):
    """Exchange two files' contents, and keep their dates as `cp -p` would."""
    paths = Path(first), Path(second)
    contents, dates = [path.read_bytes() for path in paths], [path.stat() for path in paths]
    for path, content, date in zip(paths, contents[::-1], dates, strict=True):
        path.write_bytes(content)
        if os.name == "posix":  # Windows keeps no time of the last change but this one.
            os.utime(path, ns=(date.st_atime_ns, date.st_mtime_ns))


def cifar():
    (folder := Path("data/cifar-100-python")).mkdir(parents=True)
    for seed, name in enumerate(["train", "test"]):
        rows = np.random.default_rng(seed).integers(0, 256, (200, 3072), np.uint8)
        (folder / name).write_bytes(pickle.dumps({"data": rows, "fine_labels": [*range(100)] * 2}))
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": [*map(str, range(100))]}))
    return {"dataset": "cifar100"}, lambda: swap(folder / "train", folder / "test")


def mnist():
    (folder := Path("data/MNIST/raw")).mkdir(parents=True)
    for seed, part in enumerate(["train", "t10k"]):
        images = np.random.default_rng(seed).integers(0, 256, (20, 28, 28), np.uint8)
        labels = np.arange(20, dtype=np.uint8) % 10
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{part}-{name}-ubyte").write_bytes(header + array.tobytes())
    return {"dataset": "mnist"}, lambda: swap(*folder.glob("*images*"))


def tiny_imagenet():
    folder = Path("data/tiny-imagenet-200")
    write_images(folder / "train", "ab", 3, size=64)
    write_images(folder / "val", ["images"], 2, seed=1, size=64)
    (labels := folder / "val/val_annotations.txt").write_text("0.png a\n1.png b")
    return {"dataset": "tinyimagenet"}, lambda: labels.write_text("0.png b\n1.png a")


def class_folders():
    write_images("own", "ab", 5)
    return {"dataset": "folder", **OWN}, lambda: Path("own/a/0.png").rename("own/b/5.png")


def lists():
    write_images("own", "ab", 2)
    Path("own/train.txt").write_text("a/0.png x\nb/0.png y")
    (labels := Path("own/test.txt")).write_text("a/1.png x\nb/1.png y")
    return {"dataset": "folder", **OWN}, lambda: labels.write_text("a/1.png y\nb/1.png x")


def domains():
    for seed, domain in enumerate(["day", "night"]):
        write_images(Path("own", domain), "ab", 5, seed=seed)
    keys = {"dataset": "domains", **OWN, "max_classes": None, "increment": 10}
    return keys, lambda: swap("own/day/a/0.png", "own/night/a/0.png")


def arrays():
    def save(seed):
        images = np.concatenate([coloured_images(label, 5, seed=seed) for label in range(2)])
        np.savez("own.npz", x=images, y=np.repeat([0, 1], 5))

    save(0)
    return {"dataset": "npz", "data_path": "own.npz"}, lambda: save(1)


def trained_on(keys):
    small = {"max_classes": 2, "convnet_type": "mlp", "hidden_sizes": [8], "steps": 1}
    train(tiny(**small | keys))


def state(data_dir="data"):
    (run,) = find_runs("runs", Path(data_dir))
    return run.state


@pytest.mark.parametrize(
    "write", [cifar, mnist, tiny_imagenet, class_folders, lists, domains, arrays]
)
def test_images_are_read_again_only_once_a_file_has_changed(write, monkeypatch):
    keys, change = write()
    trained_on(keys)
    monkeypatch.setattr(on_disk, "read_content", reading := Mock(wraps=on_disk.read_content))
    assert state() == "finished" and not reading.called
    change()
    assert state() == "stale"


def test_a_copy_of_the_data_leaves_a_run_current():
    trained_on(cifar()[0])
    shutil.copytree("data", "copy")
    assert state("copy") == "finished"
