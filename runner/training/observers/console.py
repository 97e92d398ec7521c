"""Progress bars and log lines."""

import logging
import time
from typing import Any

from tqdm import tqdm

from ....models.core.phase import Phase
from ....utils.logs import log
from ...config import Config
from ..plan import PlannedPhase
from . import Observer, View
from .pace import Pace

_SECONDS_BETWEEN_LINES = 10


class Console(Observer):
    """A bar for the whole run on a terminal, and otherwise a plain line now and then."""

    def __init__(self, config: Config, pace: Pace, quiet: bool) -> None:
        self._options, self._pace = config.optimizer.options, pace
        self._last_line = time.monotonic()
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        self._bar = tqdm(total=1, bar_format=layout, leave=False, disable=quiet or None)

    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        tasks = len(view.scenario.layout.tasks)
        self._title = f"Task {plan.task} ({plan.task + 1}/{tasks}) {plan.name}"
        sharp, epochs = len(plan.sharp_epochs), plan.schedule.epochs
        bounds = {plan.schedule.first_step(epoch, plan.images) for epoch in range(epochs + 1)}
        whole = {plan.sharp_steps.start, plan.sharp_steps.stop} <= bounds and epochs <= plan.steps
        in_steps = "steps", len(plan.sharp_steps), plan.steps
        unit, sharp, total = ("epochs", sharp, epochs) if whole else in_steps
        parts = [(sharp, self._options.name), (total - sharp, self._options.base)]
        ordered = parts if plan.sharp_steps.start == 0 else parts[::-1]
        stages = ", then ".join(f"{count} of {name}" for count, name in ordered if count)
        log.info("%s: %d images; %s: %s", self._title, plan.images, unit, stages)
        self._bar.set_description_str(self._title)

    def wants_step(self, view: View) -> bool:
        if not self._bar.disable and time.time() - self._bar.last_print_t > 0.2:
            self._bar.set_postfix_str(self._time_left(view), refresh=False)
            self._bar.update(self._pace.share_done(view) - self._bar.n)
        return False

    def epoch_finished(self, view: View, phase: Phase, epoch: int, loss: float) -> None:
        due = self._bar.disable and time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        if due:
            self._last_line = time.monotonic()
        line = f"{self._title}, epoch {epoch}/{phase.schedule.epochs}: loss {loss:.4f}"
        if terms := view.progress.current.last_terms:
            line += f" ({', '.join(f'{name} {value:.4f}' for name, value in terms.items())})"
        log.log(logging.INFO if due else logging.DEBUG, "%s, %s", line, self._time_left(view))

    def task_finished(self, view: View, record: dict[str, Any]) -> None:
        keys = (key for key in record if key.endswith("top1") and "balanced" not in key)
        shown = {key: record[key] for key in keys if record[key] is not None}
        figures = ", ".join(f"{key} {value:.2f}" for key, value in shown.items())
        log.info("Task %d: %s", view.learner.task.index, figures)
        sizes = (f"{key} {size:,}" for key, size in record["sizes"].items() if size is not None)
        log.info("Sizes after task %d: %s", view.learner.task.index, ", ".join(sizes))

    def close(self) -> None:
        self._bar.close()

    def _time_left(self, view: View) -> str:
        seconds = self._pace.seconds_left(view)
        return "" if seconds is None else f"{tqdm.format_interval(seconds)} left in the run"
