"""A run's images on its device, task by task."""

import numpy as np
import torch

from .dataset import Dataset
from .samples import Samples, Source
from .scenario import LabelledImages, ScenarioData
from .transform import Transform


class Scenario:
    """The training, test and validation samples of each task."""

    def __init__(
        self, content: ScenarioData, dataset: Dataset, device: torch.device, workers: int | None = 0
    ) -> None:
        self.content, self.layout, self.has_domains = content, content.layout, dataset.has_domains
        input_format, padding = self.layout.input_format, dataset.crop_padding
        self.transform = Transform(
            self.layout.mean,
            self.layout.std,
            min(input_format.height, input_format.width) // 8 if padding is None else padding,
            dataset.flip,
            dataset.brightness,
            dataset.augmentations,
        )

        def by_task(part: LabelledImages) -> list[Samples]:
            source = Source(part.images, part.labels, self.transform, device, workers)
            return [source.select(np.flatnonzero(part.tasks == t.index)) for t in self.layout.tasks]

        self.train, self.test = by_task(content.train), by_task(content.test)
        self.validation = by_task(content.validation) if content.validation else None


def union(parts: list[Samples]) -> Samples:
    return sum(parts[1:], parts[0])
