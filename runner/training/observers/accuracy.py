"""Test accuracy during training."""

import csv
import io
from functools import partial
from pathlib import Path
from typing import Any

from ....analysis.figures import gap_figure
from ....analysis.stability import Point, switches, worst_case
from ....models.core.phase import Phase
from ....utils.data.task_samples import union
from ....utils.files import write_atomically
from ....utils.logs import log
from ....utils.plotting import save_figure
from ...config.settings import StepEvaluation
from ..evaluation import accuracy
from . import Observer, View


class EpochAccuracy(Observer):
    """Accuracy on all tasks so far, every n epochs."""

    def __init__(self, every: int) -> None:
        self._every = every

    def epoch_finished(self, view: View, phase: Phase, epoch: int, loss: float) -> None:
        if epoch % self._every == 0:
            task = view.learner.task.index
            top1 = accuracy(view.learner.network, union(view.scenario.test[: task + 1]))
            step = view.progress.run_steps
            place = {"task": task, "phase": phase.name, "epoch": epoch, "step": step}
            view.records("epoch_accuracy").append(place | {"top1": top1})
            log.debug("Test accuracy after epoch %d: %.2f", epoch, top1)

    def results(self, view: View) -> dict[str, Any]:
        return {"epoch_accuracy": view.records("epoch_accuracy")}


class StepAccuracy(Observer):
    """Each task's accuracy before steps and after each task: the stability gap's curves."""

    def __init__(self, options: StepEvaluation, seed: int, folder: Path | None) -> None:
        self._options, self._seed, self._folder = options, seed, folder

    def wants_step(self, view: View) -> bool:
        step = view.progress.task_steps
        return step < self._options.dense_steps or step % self._options.every == 0

    def before_step(self, view: View) -> None:
        self._measure(view, final=False)

    def task_finished(self, view: View, record: dict[str, Any]) -> None:
        self._measure(view, final=True)
        if not self._folder:  # Another process writes.
            return
        text = io.StringIO()
        rows = [(*row[:-1], int(row[-1])) for row in view.records("curves")]
        csv.writer(text, lineterminator="\n").writerows([Point._fields, *rows])
        write_atomically(self._folder / "curves.csv", text.getvalue())

    def results(self, view: View) -> dict[str, Any]:
        points = [Point(*row) for row in view.records("curves")]
        if self._folder:
            save_figure(partial(gap_figure, {"": [points]}), self._folder / "stability.png")
        min_acc, wc_acc = worst_case(points)
        return {"stability": switches(points), "min_acc": min_acc, "wc_acc": wc_acc}

    def _measure(self, view: View, final: bool) -> None:
        options, step, task = self._options, view.progress.run_steps, view.learner.task.index
        draw = (step, task) if options.resample else ()
        for tested in range(task + 1 if options.tasks == "seen" else 1):
            name: list[int | str] = [self._seed, "curve", tested, *draw]
            samples = view.scenario.test[tested].subset(options.samples, *name)
            if samples:
                top1 = accuracy(view.learner.network, samples)
                view.records("curves").append((step, task, tested, top1, final))
