"""Naming the classes of images with a trained run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..models import Learner
from ..utils.data.image_files import ImageFiles, find_images
from ..utils.data.transform import Transform
from ..utils.errors import InputError
from ..utils.files import Paths, user_paths
from .trained import TrainedRun, named_device, open_run

_BATCH = 64


class Classifier(nn.Module):
    """From uint8 pixels (n, height, width, channels) to class probabilities."""

    def __init__(self, run: TrainedRun, learner: Learner) -> None:
        super().__init__()
        self.transform = Transform(run.layout.mean, run.layout.std).to(learner.device)
        self.network, self.names = learner.network, run.layout.class_names[: learner.task.total]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(self.transform(pixels)).logits.softmax(1)


def predict(
    run: str | Path,
    images: Paths,
    *,
    task: int | None = None,
    device: str = "auto",
    plugins: Sequence[str] = (),
    trust_plugins: bool = False,
) -> list[dict[str, Any]]:
    """Classify image files, or all the images in folders.

    Each answer has `image`, `class`, `probability`, and `probabilities` from highest to lowest.
    """
    trained, files = open_run(run, plugins, trust_plugins), []
    for path in user_paths(images):
        found = find_images(path) if path.is_dir() else [str(path)]
        if not found or not path.exists():
            raise InputError(f"{path} {'holds no images' if path.exists() else 'does not exist'}.")
        files += found
    learner = trained.learner(task, named_device(device))
    classifier, source = Classifier(trained, learner), ImageFiles(files, trained.layout.framing)
    answers = []
    for start in range(0, len(files), _BATCH):
        rows = range(start, min(start + _BATCH, len(files)))
        with torch.no_grad():
            batch = classifier(torch.from_numpy(source.decode(rows)).to(learner.device))
        for row, probabilities in zip(rows, batch.tolist(), strict=True):
            ranked = sorted(zip(classifier.names, probabilities, strict=True), key=lambda p: -p[1])
            best = {"image": files[row], "class": ranked[0][0], "probability": ranked[0][1]}
            answers.append(best | {"probabilities": dict(ranked)})
    return answers
