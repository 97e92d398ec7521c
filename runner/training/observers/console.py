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

_SECONDS_BETWEEN_LINES = 10


class Console(Observer):
    """A bar for the whole run on a terminal, and otherwise a plain line now and then."""

    def __init__(self, config: Config, plan: list[PlannedPhase], view: View, quiet: bool) -> None:
        self._options, self._passes = config.optimizer.options, config.optimizer.rule.passes
        self._plan, self._tasks = list(plan), len(view.scenario.layout.tasks)
        self._inherited = sum(phase["task"] < plan[0].task for phase in view.progress.phases)
        self._index, self._work_before = 0, 0.0
        self._start: tuple[float, float] | None = None
        self._last_line = time.monotonic()
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        self._bar = tqdm(total=1, bar_format=layout, leave=False, disable=quiet or None)

    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        self._index = len(view.progress.phases) - self._inherited
        self._plan[self._index] = plan
        self._work_before = sum(self._work(p, p.steps) for p in self._plan[: self._index])
        self._total = sum(self._work(p, p.steps) for p in self._plan)
        self._title = f"Task {plan.task} ({plan.task + 1}/{self._tasks}) {plan.name}"
        self._start = self._start or (time.monotonic(), self._work_done(view))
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
            self._bar.update(self._work_done(view) / self._total - self._bar.n)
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

    def _work_done(self, view: View) -> float:
        return self._work_before + self._work(self._plan[self._index], view.progress.current.step)

    def _work(self, plan: PlannedPhase, steps: int) -> float:
        # Without the backbone, a step is nearly free.
        return plan.passes_before(steps, self._passes).cost * (0.002 if plan.on_features else 1)

    def _time_left(self, view: View) -> str:
        done = self._work_done(view)
        if self._start is None or done <= self._start[1]:
            return ""
        pace = (time.monotonic() - self._start[0]) / (done - self._start[1])
        return f"{tqdm.format_interval(pace * (self._total - done))} left in the run"
