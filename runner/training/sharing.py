"""Training a phase once for all the runs of a sweep that would repeat it."""

import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from ...utils.errors import InputError
from ...utils.files import digest
from ..config import Config, without
from ..store.checkpoints import load_file, save_file
from ..store.fingerprints import Stamp, format_1_fingerprint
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


def phase_contexts(
    config: Config, plan: list[PlannedPhase], data: str, environment: dict[str, Any]
) -> tuple[list[Any], list[Any]]:
    """Describe each phase's code, data and hardware, as this release does and as 0.1 did."""

    @cache
    def describe(learner: bool, rule: bool) -> tuple[Any, Any]:
        def under(version: str | None) -> dict[str, Any]:
            return environment | {"versions": environment["versions"] | {"flad": version}}

        # By content, so that moving a plugin changes nothing.
        stamp = Stamp.of(config, learner, rule)
        code = {k: v for k, v in stamp.code.items() if k not in stamp.sources and v != "1"}
        files = sorted(stamp.code[name] for name in stamp.sources)
        former = format_1_fingerprint(config, learner, rule)
        return [code, files, data, under(None)], former and [former, data, under("0.1.0")]

    ruled = accumulate((bool(phase.sharp_epochs) for phase in plan), max)
    pairs = [describe(not p.ordinary_start, rule) for p, rule in zip(plan, ruled, strict=True)]
    return [now for now, _ in pairs], [former for _, former in pairs]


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
    """One run's access to that folder. `contexts` holds each phase's code, data and hardware.

    `former` holds the same as an earlier release described it, whose phases are used too.
    """

    def __init__(
        self,
        sharing: Sharing,
        keys: list[str],
        contexts: list[Any],
        stop: StopRequest,
        former: Sequence[Any] = (),
    ) -> None:
        self._former = former
        self._sharing, self._keys, self._contexts, self._stop = sharing, keys, contexts, stop

    def train_or_load(
        self, index: int, model: nn.Module, rows: Tensor, train: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """Bring `model` to the end of the plan's phase `index`, and return the phase's record."""
        key = self._keys[index]
        start = _checksum([rows, *model.state_dict().values()])
        contexts = [self._contexts[index], *self._former[index : index + 1]]
        paths = [self._sharing.folder / f"{digest([key, c, start])}.pt" for c in contexts]
        path = next(filter(Path.exists, paths), paths[0])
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
