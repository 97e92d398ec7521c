"""Set the README's own-images command beside two baselines, on six folders of real images.

The baselines are scikit-learn's, on the run's own features. The preset's defaults were chosen on
other classes of CIFAR-100 and Tiny-ImageNet, and on other images of MNIST.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import normalize

import flad
from flad.utils.data import DATASETS, Split

ADDED_CLASSES, ADDED_PHOTOS, TESTED = 2, 5, 100


def as_it_is(pixels: np.ndarray, stem: Path) -> None:
    Image.fromarray(pixels).save(stem.with_suffix(".png"))


def as_photo(pixels: np.ndarray, stem: Path) -> None:
    Image.fromarray(pixels).resize((1600, 1200)).save(stem.with_suffix(".JPG"))


def as_black_ink(pixels: np.ndarray, stem: Path) -> None:
    Image.fromarray(np.concatenate([0 * pixels, pixels], 2)).save(stem.with_suffix(".png"))


class Case(NamedTuple):
    dataset: str
    first_class: int
    sizes: list[int]
    save: Callable[[np.ndarray, Path], None] = as_it_is


CASES = {
    "5 images a class": Case("cifar100", 30, [5] * 10),
    "50 images a class": Case("tinyimagenet", 18, [50] * 4),
    "500 images a class": Case("cifar100", 42, [500] * 4),
    "Very uneven classes": Case("cifar100", 86, [300, 100, 40, 20, 10, 5, 5]),
    "Large photos": Case("cifar100", 12, [30] * 6, as_photo),
    "Digits with transparency": Case("mnist", 0, [30] * 8, as_black_ink),
}


def write_folders(case: Case, data_dir: Path, root: Path) -> None:
    """Write `photos`, and `more` with further classes."""
    dataset = DATASETS[case.dataset].model_validate({})
    dataset.download(data_dir)
    parts = [dataset.load(data_dir, "train"), dataset.load(data_dir, "test")]
    train, test = parts
    if case.dataset == "mnist":  # All classes were seen, so this takes the middle of the test set.
        train = test = Split(test.images[middle := np.arange(2000, 8000)], test.labels[middle])
    for number, size in enumerate(case.sizes + [ADDED_PHOTOS] * ADDED_CLASSES):
        label, top = case.first_class + number, "photos" if number < len(case.sizes) else "more"
        for name, part, taken in (
            ("train", train, slice(size)),
            ("test", test, slice(-TESTED, None)),
        ):
            (folder := root / top / name / f"class_{label}").mkdir(parents=True)
            images = part.images[np.flatnonzero(part.labels == label)[taken]]
            pixels = images if isinstance(images, np.ndarray) else images.decode(range(len(images)))
            for index, image in enumerate(pixels):
                case.save(image, folder / str(index))


def baselines(train: np.ndarray, labels: np.ndarray, test: np.ndarray) -> list[np.ndarray]:
    """Return the answers of the nearest class mean, and of a logistic regression."""
    means = np.stack([train[labels == label].mean(0) for label in np.unique(labels)])
    fit = GridSearchCV(
        LogisticRegression(class_weight="balanced", max_iter=500), {"C": np.logspace(-1, 4, 6)}
    )
    fit.fit(normalize(train), labels)
    return [(test @ normalize(means).T).argmax(1), fit.predict(normalize(test))]


def measure(root: Path) -> list[float]:
    """Return our accuracy and the baselines', before and after the extension."""
    keys = {"data_path": str(root / "photos"), "num_workers": 0}
    cache, output = root / "data", root / "runs"
    first = flad.run(
        "exps/pretrained/own_images.json", keys, output=output, data_dir=cache, quiet=True
    )
    second = flad.extend(first["folder"], root / "more", data_dir=cache, quiet=True)
    run, parts = flad.load(second["folder"]), []
    for name in ("train", "test"):
        files = sorted(root.glob(f"*/{name}/*/*"))
        batches = (run.preprocess(files[start : start + 32]) for start in range(0, len(files), 32))
        features = np.concatenate([run.network(images).features.numpy() for images in batches])
        parts.append((features, np.array([run.class_names.index(f.parent.name) for f in files])))
    found = []
    for results in (first, second):
        known = len(results["class_names"])
        (train, labels), (test, truth) = ((x[y < known], y[y < known]) for x, y in parts)
        found += [
            results["acc"],
            *(100 * np.mean(a == truth) for a in baselines(train, labels, test)),
        ]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default="data")
    data_dir = parser.parse_args().data_dir
    columns = ["Ours", "Class means", "Regression"]
    print("| Folder |", " | ".join(columns + [f"Extended: {c.lower()}" for c in columns]), "|")
    print("|---" * 7 + "|")
    for title, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_folders(case, data_dir, Path(folder))
            figures = " | ".join(f"{value:.1f}" for value in measure(Path(folder)))
        print(f"| {title} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
