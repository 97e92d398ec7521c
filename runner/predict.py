"""Naming the classes of images with a trained run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.data.image_files import ImageFiles
from ..utils.data.listing import find_images
from ..utils.errors import InputError
from ..utils.files import Paths, user_paths
from .load import TrainedRun, check_classifier, load
from .training.evaluation import nearest_mean_scores

_BATCH = 64
#: Squared distances between unit vectors differ so little that their plain softmax is nearly flat.
_TEMPERATURE = 0.1


class Classifier(nn.Module):
    """From uint8 pixels (n, height, width, channels) to class probabilities."""

    means: Tensor | None

    def __init__(self, run: TrainedRun, classifier: str = "head") -> None:
        super().__init__()
        check_classifier(classifier, run.learner)
        self.transform, self.network = run.transform, run.network
        self.register_buffer("means", None if classifier == "head" else run.learner.class_means)

    def forward(self, pixels: Tensor) -> Tensor:
        logits, features, _ = self.network(self.transform(pixels))
        if self.means is not None:
            logits = nearest_mean_scores(features, self.means) / _TEMPERATURE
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
    allow_stale: bool = False,
) -> list[dict[str, Any]]:
    """Classify image files, or all the images in folders, by the "head" or the "nearest-mean".

    Each answer has `image`, `class` and `probability`. Its `probabilities` are those of the `top`
    likeliest classes, highest first, or of all if `top` is None.
    """
    trained = load(
        run,
        task,
        device=device,
        plugin=plugin,
        trust_plugins=trust_plugins,
        allow_stale=allow_stale,
    )
    return list(answers(trained, images, classifier, top))


def answers(
    run: TrainedRun, images: Paths, classifier: str, top: int | None
) -> Iterator[dict[str, Any]]:
    """Yield the answers of `predict` one by one, holding no more than a batch of them."""
    if top is not None and top < 1:
        raise InputError(f"top: must be at least 1, not {top}.")
    files, model, known = _image_files(images), Classifier(run, classifier), run.class_names
    source = ImageFiles(files, run.input_format)
    for start in range(0, len(files), _BATCH):
        rows = range(start, min(start + _BATCH, len(files)))
        with run.arithmetic(), torch.no_grad():
            batch = model(torch.from_numpy(source.decode(rows)).to(run.device))
        values, classes = (t[:, :top].tolist() for t in batch.sort(descending=True, stable=True))
        for row, probabilities, numbers in zip(rows, values, classes, strict=True):
            names = [known[number] for number in numbers]
            best = {"image": files[row], "class": names[0], "probability": probabilities[0]}
            yield best | {"probabilities": dict(zip(names, probabilities, strict=True))}


def _image_files(images: Paths) -> list[str]:
    files = []
    for path in user_paths(images):
        found = find_images(path) if path.is_dir() else [str(path)]
        if not found or not path.exists():
            raise InputError(f"{path} {'holds no images' if path.exists() else 'does not exist'}.")
        files += found
    return files
