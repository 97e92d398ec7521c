"""Flatness and weight snapshots during training."""

from pathlib import Path
from typing import Any

from ....analysis.learners import choose_samples, learner_objective, measure, own_phase
from ....analysis.options import TrackingOptions
from ....models.core.phase import Phase
from ....utils.errors import InputError
from ....utils.logs import log
from ...store.files import save_file
from ..plan import PlannedPhase
from . import Observer, View


class Flatness(Observer):
    """Measures the reported network at each task's end, and optionally every n epochs."""

    def __init__(self, options: TrackingOptions, smoothing: float) -> None:
        self._options, self._smoothing = options, smoothing

    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        choose_samples(view.learner, view.scenario, self._options)  # Refuses before any training.

    def epoch_finished(self, view: View, phase: Phase, epoch: int, loss: float) -> None:
        if self._options.every and epoch % self._options.every == 0:
            self._measure(view, phase.name, epoch)

    def task_finished(self, view: View, record: dict[str, Any]) -> None:
        self._measure(view, None, None)

    def results(self, view: View) -> dict[str, Any]:
        return {"flatness": view.records("flatness")}

    def _measure(self, view: View, phase: str | None, epoch: int | None) -> None:
        samples = choose_samples(view.learner, view.scenario, self._options)
        if samples is None or (self._options.loss == "learner" and not own_phase(view.learner)):
            return
        try:
            chosen = view.learner, view.scenario, samples, self._options, self._smoothing
            found, _ = measure(learner_objective(*chosen)[0], self._options)
        except (InputError, ValueError) as error:
            log.warning("Flatness was not measured here: %s", error)
            return
        place = {"task": view.learner.task.index, "phase": phase, "epoch": epoch}
        view.records("flatness").append(place | {"step": view.progress.run_steps} | found)


class Snapshots(Observer):
    """Keeps the network's parameters at the start of each task and every n epochs."""

    def __init__(self, every: int, folder: Path) -> None:
        self._every, self._folder = every, folder

    def wants_step(self, view: View) -> bool:
        return view.progress.task_steps == 0

    def before_step(self, view: View) -> None:
        weights = {name: p.detach() for name, p in view.learner.network.named_parameters()}
        name = f"task-{view.learner.task.index}-step-{view.progress.task_steps:09d}.pt"
        save_file(self._folder / name, "snapshot", {"parameters": weights})

    def epoch_finished(self, view: View, phase: Phase, epoch: int, loss: float) -> None:
        if epoch % self._every == 0 and phase.model is view.learner.network:
            self.before_step(view)
