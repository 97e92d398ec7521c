"""Data sets, and how they become the batches of a task."""

from .augmentations import AUGMENTATIONS, register_augmentation
from .dataset import DATASETS, Dataset, Shape, Split, register_dataset
from .sets import (
    arrays,
    cifar,
    domains,
    folder,
    imagenet,
    mnist,
    moved_pixels,
    pilot,
    published_domains,
)
from .tasks import Task, TaskOptions
