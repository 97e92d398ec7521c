"""Training a phase once for all the runs of a sweep that would repeat it."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor, nn

from ...models import Learner, Schedule
from ...models.core.state import learner_state
from ...optimizers import Rule
from ...utils.errors import InputError
from ...utils.files import digest
from ...utils.hashing import checksum
from ...utils.team import ALONE, team, working_in
from ..config import Config, without
from ..store.checkpoints import Checkpoints, UnreadableFileError, load_file, save_file
from ..store.fingerprints import Stamp, format_1_fingerprint
from ..store.progress import PhaseProgress, Progress
from .agreement import copied_from_first, keep_alike, take_state
from .plan import PlannedPhase
from .signals import Interrupted, StopRequest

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
        history.append([_described(phase.schedule), sharp])
        learners = ("model_name", "recipe", *type(config.options).model_fields)
        keys.append(
            digest(
                [without(experiment, *learners) if phase.ordinary_start else experiment, history]
            )
        )
    return keys


def _described(schedule: Schedule) -> dict[str, Any]:
    """Leave out what release 0.1 lacked while it is unused, so that its phases keep their names."""
    fields = asdict(schedule)
    unused = [name for name in ("min_lr", "drop_last", "warmup") if not fields[name]]
    kind = {} if type(schedule) is Schedule else {"kind": type(schedule).__qualname__}
    return without(fields, *unused) | kind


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
        # 0.1 stored the phase's model alone, and a user's learner may change more than that.
        former = None if learner and files else format_1_fingerprint(config, learner, rule)
        return [code, files, data, under(None)], former and [former, data, under("0.1.0")]

    ruled = accumulate((bool(phase.sharp_epochs) for phase in plan), max)
    pairs = [describe(not p.ordinary_start, rule) for p, rule in zip(plan, ruled, strict=True)]
    return [now for now, _ in pairs], [former for _, former in pairs]


@dataclass(frozen=True)
class Sharing:
    """Where a sweep keeps phases, and which of them more than one run needs."""

    folder: Path
    wanted: Collection[str]


@dataclass(frozen=True)
class RunState:
    """The parts of a run, beside a phase's model, that sharing reads and sets."""

    learner: Learner
    progress: Progress
    plan: list[PlannedPhase]
    rule: Rule
    checkpoints: Checkpoints


class SharedPhases:
    """One run's access to that folder. `contexts` holds each phase's code, data and hardware.

    `former` holds the same as an earlier release described it, whose phases are used too. The run
    that trains a phase also leaves its checkpoints there, so that any other can carry on.
    """

    def __init__(
        self,
        sharing: Sharing,
        keys: list[str],
        contexts: list[Any],
        stop: StopRequest,
        former: Sequence[Any] = (),
        run: RunState | None = None,
    ) -> None:
        self._former, self._run = former, run
        self._sharing, self._keys, self._contexts, self._stop = sharing, keys, contexts, stop

    def train_or_load(
        self, index: int, model: nn.Module, rows: Tensor, train: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """Bring the run to the end of the plan's phase `index`, and return the phase's record."""
        run, path = self._run, self._path(index, model, rows)
        if path is None or not (self._keys[index] in self._sharing.wanted or path.exists()):
            return train()
        with self._exclusive(path):
            if not (stored := _read(path)):
                record = self._carry_on(path.with_suffix(".unfinished"), index, model, train)
                save_file(path, "phase", self._state(index, model) | {"record": record})
                for leftover in path.parent.glob(f".{path.stem}.*.partial"):
                    leftover.unlink()
                path.with_suffix(".unfinished").unlink(missing_ok=True)
                return record
        self._restore(stored, model)
        if run:
            _move(run.progress, PhaseProgress())
        log.info("Took phase %s from another run of the sweep.", stored["record"]["name"])
        return dict(stored["record"], shared=True)

    def _path(self, index: int, model: nn.Module, rows: Tensor) -> Path | None:
        """Name the phase's file, unless the run is within it and does not know how it began."""

        def named(context: Any, start: str) -> Path:
            return self._sharing.folder / f"{digest([self._keys[index], context, start])}.pt"

        current = self._run.progress.current if self._run else PhaseProgress()
        if current.step:
            return named(self._contexts[index], current.start) if current.start else None
        start = current.start = checksum([rows, *model.state_dict().values()])
        if learner := self._whole_learner(index):
            current.start = checksum([start, learner_state(learner)])
        paths = [named(self._contexts[index], current.start)]
        paths += [named(context, start) for context in self._former[index : index + 1] if context]
        return next(filter(Path.exists, paths), paths[0])

    def _whole_learner(self, index: int) -> Learner | None:
        """A phase's own functions may read and change anything that the learner holds."""
        run = self._run
        return run.learner if run and not run.plan[index].ordinary_start else None

    def _state(self, index: int, model: nn.Module) -> dict[str, Any]:
        learner = self._whole_learner(index)
        return {"learner": learner_state(learner)} if learner else {"model": model.state_dict()}

    def _restore(self, stored: dict[str, Any], model: nn.Module) -> None:
        if "model" in stored:
            model.load_state_dict(stored["model"])
        elif self._run:
            take_state(self._run.learner, stored["learner"])

    def _carry_on(
        self, path: Path, index: int, model: nn.Module, train: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """Train from the furthest point that any run has reached."""
        if not (run := self._run):
            return train()
        stored = _read(path)
        if stored and stored["current"]["step"] > run.progress.current.step:
            self._restore(stored, model)
            # Runs under different rules share the phases that use neither.
            own = {"type": type(run.rule).__name__, "options": run.rule.model_dump(mode="json")}
            stored["current"]["optimizer"]["rule"] |= own
            _move(run.progress, PhaseProgress(**stored["current"]))
            log.info("Carrying on from another run's step %d.", run.progress.current.step)

        def leave_checkpoint() -> None:
            current = vars(run.progress.current)
            save_file(path, "phase", self._state(index, model) | {"current": current})

        run.checkpoints.listeners.append(leave_checkpoint)
        try:
            return train()
        finally:
            run.checkpoints.listeners.remove(leave_checkpoint)

    @contextmanager
    def _exclusive(self, path: Path) -> Iterator[None]:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock"))
        while not lock.is_locked:
            try:
                lock.acquire(timeout=1)
            except Timeout:
                if self._stop.number:
                    if (run := self._run) and run.progress.within_task:
                        run.checkpoints.save(run.learner, run.progress)
                    self._stop.check()
        try:
            yield
        finally:
            lock.release()


@dataclass(frozen=True)
class TeamPhases:
    """Shared phases for several processes. Only the first has `shared`, and the others follow."""

    shared: SharedPhases | None
    learner: Learner
    progress: Progress

    def train_or_load(
        self, index: int, model: nn.Module, rows: Tensor, train: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        if not self.shared:
            while (outcome := self._catch_up()) is None:
                train()
            if isinstance(outcome, int):
                raise Interrupted(outcome)
            return outcome
        members, trained = team(), False

        def train_together() -> dict[str, Any]:
            nonlocal trained
            with working_in(members):
                trained = True
                self._catch_up()
                return train()

        try:
            with working_in(ALONE):
                record = self.shared.train_or_load(index, model, rows, train_together)
        except Interrupted as stop:
            if not trained:  # It was waiting for another run.
                self._catch_up(stop.number)
            raise
        return self._catch_up(record)

    def _catch_up(self, outcome: dict[str, Any] | int | None = None) -> Any:
        """Bring all to where the first stands, and pass on its record, its signal or nothing."""
        keep_alike(self.learner)
        outcome, progress = copied_from_first((outcome, self.progress.to_data()))
        if not self.shared:
            vars(self.progress).update(vars(Progress.from_data(progress)))
        return outcome


def _read(path: Path) -> dict[str, Any] | None:
    try:
        return load_file(path, "phase")
    except UnreadableFileError:
        raise
    except InputError:  # missing or damaged
        return None


def _move(progress: Progress, to: PhaseProgress) -> None:
    steps = to.step - progress.current.step
    progress.run_steps, progress.task_steps = (
        progress.run_steps + steps,
        progress.task_steps + steps,
    )
    progress.current = to
