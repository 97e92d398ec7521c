"""Naming the classes of images with a trained run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..models.core.network import unit_rows
from ..utils.data.image_files import ImageFiles
from ..utils.data.listing import find_images
from ..utils.errors import InputError
from ..utils.files import Paths, user_paths
from .load import TrainedRun, check_classifier, load

_BATCH = 64
#: Squared distances between unit vectors differ so little that their plain softmax is nearly flat.
_TEMPERATURE = 0.1


class NearestMean(nn.Module):
    """From features f to the logits −‖f/‖f‖ − μ_c‖²/τ, up to a constant per image."""

    centre: Tensor
    offsets: Tensor

    def __init__(self, class_means: Tensor) -> None:
        super().__init__()
        # Measured from their centre, close means stay apart in single precision.
        self.register_buffer("centre", class_means.mean(0))
        self.register_buffer("offsets", class_means - self.centre)

    def forward(self, features: Tensor) -> Tensor:
        products = (unit_rows(features) - self.centre) @ self.offsets.T
        return (2 * products - self.offsets.square().sum(1)) / _TEMPERATURE


class Classifier(nn.Module):
    """From uint8 pixels (n, height, width, channels) to class probabilities."""

    def __init__(self, run: TrainedRun, classifier: str = "head") -> None:
        super().__init__()
        check_classifier(classifier, run.learner)
        self.transform, self.network = run.transform, run.network
        means = None if classifier == "head" else run.learner.class_means
        self.nearest_mean = None if means is None else NearestMean(means)

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.network(self.transform(pixels))
        logits = self.nearest_mean(output.features) if self.nearest_mean else output.logits
        return logits.softmax(1)


def predict(
    run: str | Path,
    images: Paths,
    *,
    classifier: str = "head",
    top: int | None = 5,
    task: int | None = None,
    device: str = "auto",
    plugin: Paths = (),
    trust_plugins: bool = False,
) -> list[dict[str, Any]]:
    """Classify image files, or all the images in folders, by the "head" or the "nearest-mean".

    Each answer has `image`, `class` and `probability`. Its `probabilities` are those of the `top`
    likeliest classes, highest first, or of all if `top` is None.
    """
    trained = load(run, task, device=device, plugin=plugin, trust_plugins=trust_plugins)
    return list(answers(trained, images, classifier, top))


def answers(
    run: TrainedRun, images: Paths, classifier: str, top: int | None
) -> Iterator[dict[str, Any]]:
    """Yield the answers of `predict` one by one, holding no more than a batch of them."""
    if top is not None and top < 1:
        raise InputError(f"top: must be at least 1, not {top}.")
    files, model, known = _image_files(images), Classifier(run, classifier), run.class_names
    source = ImageFiles(files, run.layout.framing)
    for start in range(0, len(files), _BATCH):
        rows = range(start, min(start + _BATCH, len(files)))
        with run.arithmetic(), torch.no_grad():
            batch = model(torch.from_numpy(source.decode(rows)).to(run.device))
        values, classes = (
            part[:, :top].tolist() for part in batch.sort(descending=True, stable=True)
        )
        for row, probabilities, numbers in zip(rows, values, classes, strict=True):
            names = [known[number] for number in numbers]
            yield {
                "image": files[row],
                "class": names[0],
                "probability": probabilities[0],
                "probabilities": dict(zip(names, probabilities, strict=True)),
            }


def _image_files(images: Paths) -> list[str]:
    files = []
    for path in user_paths(images):
        found = find_images(path) if path.is_dir() else [str(path)]
        if not found or not path.exists():
            raise InputError(f"{path} {'holds no images' if path.exists() else 'does not exist'}.")
        files += found
    return files
