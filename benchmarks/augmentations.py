"""Time CIFAR's strong augmentation beside the usual torchvision pipeline, image by image."""

import time
from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from flad.utils.data.samples import Source
from flad.utils.data.transform import Transform

BATCH, BATCHES = 128, 100
IMAGES = np.random.default_rng(0).integers(256, size=(BATCH * BATCHES, 32, 32, 3), dtype=np.uint8)


def textbook() -> Iterable[object]:
    pipeline = transforms.Compose(
        [
            transforms.RandomCrop(32, 4),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(brightness=63 / 255),
            transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10, fill=128),
            transforms.ToTensor(),
            transforms.RandomErasing(1, (0.25, 0.25), (1, 1)),
            transforms.Normalize([0.5], [0.25]),
        ]
    )
    for batch in np.split(IMAGES, BATCHES):
        yield torch.stack([pipeline(Image.fromarray(image)) for image in batch])


def ours(workers: int) -> Iterable[object]:
    transform = Transform([0.5], [0.25], 4, True, 63 / 255, ["autoaugment", "cutout"])
    source = Source(IMAGES, np.zeros(len(IMAGES)), transform, torch.device("cpu"), workers)
    return source.select(np.arange(len(IMAGES))).training_batches(BATCH)


def milliseconds(batches: Iterable[object]) -> float:
    """Return this process's own time for a batch, once the first has come."""
    stamps = [time.process_time() for _ in batches]
    return 1000 * (stamps[-1] - stamps[0]) / (len(stamps) - 1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"A batch of {BATCH}, torchvision's pipeline: {milliseconds(textbook()):.1f} ms")
    print(f"Ours, without workers: {milliseconds(ours(0)):.1f} ms")
    print(f"Ours, in the training process beside a worker: {milliseconds(ours(1)):.1f} ms")
