"""Training a phase once for all the runs of a sweep that would repeat it."""

import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from ...utils.errors import InputError
from ...utils.files import digest
from ..config import Config, without
from ..store.checkpoints import load_file, save_file
from .plan import PlannedPhase
from .signals import StopRequest

log = logging.getLogger("flad")


def phase_keys(config: Config, plan: list[PlannedPhase]) -> list[str]:
    """Name each phase by all that leads up to its end. Equal names mean equal training."""
    optimizer, keys = config.optimizer, []
    experiment = without(config.identity(), "optimizer", "prefix")
    history: list[Any] = [config.seed, config.train_seed]
    for phase in plan:
        rule = without(optimizer.changed(), "apply_to", "transition", "order")
        sharp = (
            [rule, list(phase.sharp_epochs)] if phase.sharp_epochs else optimizer.base_settings()
        )
        history.append([asdict(phase.schedule), sharp])
        learners = ("model_name", "recipe", *type(config.options).model_fields)
        keys.append(
            digest(
                [without(experiment, *learners) if phase.ordinary_start else experiment, history]
            )
        )
    return keys


def _checksum(tensors: Iterable[Tensor]) -> str:
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


@dataclass(frozen=True)
class Sharing:
    """Where a sweep keeps phases, and which of them more than one run needs."""

    folder: Path
    wanted: Collection[str]


class SharedPhases:
    """One run's access to that folder. `contexts` holds each phase's code, data and hardware."""

    def __init__(
        self, sharing: Sharing, keys: list[str], contexts: list[Any], stop: StopRequest
    ) -> None:
        self._sharing, self._keys, self._contexts, self._stop = sharing, keys, contexts, stop

    def train_or_load(
        self, index: int, model: nn.Module, rows: Tensor, train: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """Bring `model` to the end of the plan's phase `index`, and return the phase's record."""
        key = self._keys[index]
        start = _checksum([rows, *model.state_dict().values()])
        path = self._sharing.folder / f"{digest([key, self._contexts[index], start])}.pt"
        if key not in self._sharing.wanted and not path.exists():
            return train()
        with self._exclusive(path):
            try:
                stored = load_file(path, "phase")
            except InputError:  # missing or damaged
                record = train()
                save_file(path, "phase", {"model": model.state_dict(), "record": record})
                return record
        model.load_state_dict(stored["model"])
        log.info("Took phase %s from another run of the sweep.", stored["record"]["name"])
        return dict(stored["record"], shared=True)

    @contextmanager
    def _exclusive(self, path: Path) -> Iterator[None]:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock"))
        while not lock.is_locked:
            try:
                lock.acquire(timeout=1)
            except Timeout:
                self._stop.check()
        try:
            yield
        finally:
            lock.release()
