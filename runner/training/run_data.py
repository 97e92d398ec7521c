"""A run's images: loading them, and keeping those that an extension of it would need."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ...models.core.base import Learner
from ...models.core.exemplars import ExemplarLearner
from ...utils.data.scenario import ScenarioData, load_scenario
from ..config import Config
from ..store.memory import Memory, StoredTestSet


def load_data(config: Config, data_dir: Path) -> ScenarioData:
    if config.machine.continues:
        from .extension import load_extension

        return load_extension(config, data_dir)
    return load_scenario(config.dataset, config.split, config.seed, data_dir)


def save_memory(
    path: Path, config: Config, learners: Sequence[Learner], data: ScenarioData, data_dir: Path
) -> None:
    """Store the images that the learners keep, and in the data's cache what tests them."""
    lists = learners[0].exemplars if isinstance(learners[0], ExemplarLearner) else []
    rows = [row for part in lists for row in part.tolist()]
    kept = [torch.as_tensor(each.kept_rows()).flatten().tolist() for each in learners]
    rows += sorted({row for own in kept for row in own} - {*rows})
    extendable = config.dataset.users_own and not config.dataset.has_domains
    Memory(
        data.train[np.array(rows, np.int64)],
        [len(part) for part in lists],
        (rows, len(data.train.labels)),
        StoredTestSet.of_data(data).save(data_dir / "cache") if extendable else None,
    ).save(path)
