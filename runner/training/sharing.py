"""Training a phase once for all the runs of a sweep that would repeat it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor, nn

from ...models.core.state import learner_state
from ...utils.distributed import SINGLE_PROCESS, process_group, using_group
from ...utils.errors import InputError
from ...utils.files import digest
from ...utils.hashing import checksum
from ...utils.logs import log
from ..config import Config, without
from ..store.code.running import running_code
from ..store.files import UnreadableFileError, load_file, save_file
from ..store.progress import PhaseProgress, Progress
from .context import RunContext
from .distributed.sync import broadcast_tensors, load_learner_state, sync_learner
from .loop import ReadyPhase, Record, train_phase
from .plan import PlannedPhase
from .signals import Interrupted

Train = Callable[[], Record]


def phase_keys(config: Config, plan: list[PlannedPhase]) -> list[str]:
    """Name each phase by all that leads up to its end. Equal names mean equal training.

    A run that records something within its phases must train them all, and gets no names.
    """
    settings, optimizer, keys = config.settings, config.optimizer, []
    tracked = settings.track_flatness and settings.track_flatness.every
    watched = settings.eval_every or settings.step_eval or settings.snapshot_every or tracked
    more_state = optimizer.options.average_decay is not None or optimizer.rule.persistent
    if watched or settings.single_pass or more_state:
        return []
    experiment = without(config.identity(), "optimizer", "prefix")
    any_learner = without(experiment, "model_name", "recipe", *type(config.options).model_fields)
    rule = without(optimizer.changed(), "apply_to", "transition", "order")
    history: list[Any] = [config.seed, config.train_seed]
    for phase in plan:
        sharp, schedule = phase.sharp_steps, phase.schedule
        steps = [rule, sharp.start, sharp.stop] if sharp else optimizer.base_settings()
        training = [type(schedule).__qualname__, asdict(schedule), steps]
        history.append(phase.name if phase.fit else training)
        keys.append(digest([any_learner if phase.ordinary_start else experiment, history]))
    return keys


@dataclass(frozen=True)
class Sharing:
    """Where a sweep keeps phases, and which of them more than one run needs."""

    folder: Path
    wanted: Collection[str]


@dataclass(frozen=True)
class SharedPhases:
    """One run's access to a sweep's phases.

    The run that trains a phase also leaves its checkpoints there, so that any other can carry on.
    """

    sharing: Sharing
    keys: list[str]
    #: The data and the hardware.
    context: Any

    def complete(self, run: RunContext, phase: ReadyPhase) -> Record:
        """Load the phase if a run has trained it, or else train it for the others too."""
        # Any other phase's own functions may read and change all that the learner holds.
        part = phase.model if run.plan[run.position].ordinary_start else None
        path = self._path(run, part, phase.rows)
        if path is None or not (self.keys[run.position] in self.sharing.wanted or path.exists()):
            return phase.train()
        with _exclusive(run, path):
            if not (stored := _read(path)):
                record = _carry_on(run, path.with_suffix(".unfinished"), part, phase.train)
                save_file(path, "phase", _state(run, part) | {"record": record})
                for leftover in path.parent.glob(f".{path.stem}.*.partial"):
                    leftover.unlink()
                path.with_suffix(".unfinished").unlink(missing_ok=True)
                return record
        _restore(run, part, stored)
        run.progress.move_to(stored["record"]["steps"])
        log.info("Took phase %s from another run of the sweep.", stored["record"]["name"])
        return dict(stored["record"], shared=True)

    def _path(self, run: RunContext, part: nn.Module | None, rows: Tensor) -> Path | None:
        """Name the phase's file, unless the run is within it and does not know how it began."""
        current, so_far = run.progress.current, run.plan[: run.position + 1]
        if not current.step:
            current.start = checksum([rows, _state(run, part)])
        code_version = running_code(
            run.config, not part, any(phase.sharp_steps for phase in so_far)
        )
        raised = {name: number for name, number in code_version.revisions.items() if number > 1}
        # The user's code counts by content, so that moving a plugin changes nothing.
        code = raised, code_version.edited, sorted(code_version.code.values())
        name = digest([self.keys[run.position], code, self.context, current.start])
        return self.sharing.folder / f"{name}.pt" if current.start else None


def _state(run: RunContext, part: nn.Module | None) -> dict[str, Any]:
    return {"model": part.state_dict()} if part else {"learner": learner_state(run.learner)}


def _restore(run: RunContext, part: nn.Module | None, stored: dict[str, Any]) -> None:
    if part:
        part.load_state_dict(stored["model"])
    else:
        load_learner_state(run.learner, stored["learner"])


def _carry_on(run: RunContext, path: Path, part: nn.Module | None, train: Train) -> Record:
    """Train from the furthest point that any run has reached."""
    stored, progress, rule = _read(path), run.progress, run.config.optimizer.rule
    if stored and stored["current"]["step"] > progress.current.step:
        _restore(run, part, stored)
        # Runs under different rules share the phases that use neither.
        own = {"type": type(rule).__name__, "options": rule.model_dump(mode="json")}
        stored["current"]["optimizer"]["rule"] |= own
        progress.move_to(stored["current"]["step"])
        progress.current = PhaseProgress(**stored["current"])
        log.info("Carrying on from another run's step %d.", progress.current.step)

    def leave_checkpoint() -> None:
        save_file(path, "phase", _state(run, part) | {"current": vars(progress.current)})

    assert run.checkpoints
    run.checkpoints.listeners.append(leave_checkpoint)
    try:
        return train()
    finally:
        run.checkpoints.listeners.remove(leave_checkpoint)


@contextmanager
def _exclusive(run: RunContext, path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_suffix(".lock"))
    while not lock.is_locked:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            if run.stop.number and run.progress.within_task:
                run.save()
            run.stop.check()
    try:
        yield
    finally:
        lock.release()


def _read(path: Path) -> dict[str, Any] | None:
    try:
        return load_file(path, "phase")
    except UnreadableFileError:
        raise
    except InputError:  # missing or damaged
        return None


@dataclass(frozen=True)
class DistributedSharedPhases:
    """Shared phases for several processes. Only the first has `shared`, and the others follow."""

    shared: SharedPhases | None

    def complete(self, run: RunContext, phase: ReadyPhase) -> Record:
        if not self.shared:
            while (outcome := self._catch_up(run)) is None:
                phase.train()
            if isinstance(outcome, int):
                raise Interrupted(outcome)
            return outcome
        processes, trained = process_group(), False

        def train_together() -> Record:
            nonlocal trained
            with using_group(processes):
                trained = True
                self._catch_up(run)
                return phase.train()

        try:
            with using_group(SINGLE_PROCESS):
                record = self.shared.complete(run, replace(phase, train=train_together))
        except Interrupted as stop:
            if not trained:  # It was waiting for another run.
                self._catch_up(run, stop.number)
            raise
        return self._catch_up(run, record)

    def _catch_up(self, run: RunContext, outcome: Record | int | None = None) -> Any:
        """Bring all to where the first stands, and pass on its record, its signal or nothing."""
        sync_learner(run.learner)
        outcome, progress = broadcast_tensors((outcome, run.progress.to_data()))
        if not self.shared:
            vars(run.progress).update(vars(Progress.from_data(progress)))
        return outcome


def shared_phases(
    run: RunContext, sharing: Sharing | None, context: Any
) -> Callable[[ReadyPhase], Record]:
    """Return the function that completes this run's phases."""
    keys = phase_keys(run.config, run.plan)
    shared = SharedPhases(sharing, keys, context) if sharing and keys and run.checkpoints else None
    if process_group().world_size > 1 and process_group().broadcast(shared is not None):
        return partial(DistributedSharedPhases(shared).complete, run)
    return partial(shared.complete, run) if shared else train_phase
