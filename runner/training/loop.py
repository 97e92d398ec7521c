"""The training loop: tasks and their phases. It names no learner and no rule."""

import time
from dataclasses import replace
from typing import Any

from ...analysis.metrics import hits, percent
from ...models import Phase, TaskData
from ...models.core.state import begin_task, structure
from ...optimizers import NoSecondDerivative
from ...utils.data import Samples
from ...utils.data.scenario import union
from ...utils.errors import InputError
from ...utils.logs import log
from ...utils.modes import kept_modes
from ...utils.team import team
from ..store.progress import PhaseProgress
from .agreement import keep_alike
from .averaged import share_memory
from .context import RunContext
from .curvature import require_hessian_products
from .descent import Descent
from .evaluation import evaluate, scores_from
from .feed import Feed, vector_samples
from .plan import PlannedPhase
from .record import phase_record


class Trainer(RunContext):
    """Takes a learner from wherever `progress` stands to the end of the last task."""

    def train(self) -> None:
        progress, learner = self.progress, self.learner
        require_hessian_products(self.config, self.plan, self.scenario.layout.framing, self.device)
        for task in self.scenario.layout.tasks[progress.task :]:
            for each in () if progress.within_task else self.learners:
                self.seed("grow")
                begin_task(each, task, self.device)
                keep_alike(each)
            train = self.scenario.train[: task.index + 1]
            data, modules = TaskData(train[-1], union(train)), structure(learner)
            declared = zip(*(each.phases() for each in self.learners), strict=True)
            for phase, *averaged in list(declared)[progress.phase :]:
                try:
                    (self._fit if phase.compute else self._run_phase)(phase, data, *averaged)
                except NoSecondDerivative as error:
                    raise InputError(f"Phase {phase.name} has no Hessian: {error}.") from None
            for each in self.learners:
                self.call("after", each.after_task, data)
                self.call("remember", each.remember, data)
            if self.average:
                self.call("remember", share_memory, self.average, learner, data)
            if structure(learner) != modules:
                raise InputError(
                    f"{type(learner).__name__} changed its modules outside before_task, "
                    "so its checkpoints could not be opened."
                )
            self._finish_task()

    def _fit(self, phase: Phase, data: TaskData, averaged: Phase | None = None) -> None:
        """Run a phase that takes no step."""
        _, plan = self._planned(phase, len(data.new))
        log.info("Task %d %s: %d images", plan.task, plan.name, plan.images)
        started, worked = self.synchronised_time(), time.process_time()
        for each in filter(None, [phase, averaged]):
            self.call("fit", each.compute, data)
        current = self.progress.current
        current.seconds = self.synchronised_time() - started
        current.processor_seconds = sum(team().gather(time.process_time() - worked))
        self._finish_phase(phase_record(plan, current), phase, averaged)

    def _planned(self, phase: Phase, images: int) -> tuple[int, PlannedPhase]:
        progress = self.progress
        index = next(i for i, p in enumerate(self.plan) if p.task == progress.task) + progress.phase
        plan = replace(self.plan[index], images=images)
        if not images or plan.name != phase.name:
            raise InputError(
                f"Phase {phase.name} of task {plan.task} has no images, or was not planned."
            )
        return index, plan

    def _samples(self, phase: Phase, data: TaskData, averaged: Phase | None) -> Samples:
        current = self.progress.current
        if phase.features:
            if averaged:
                self.call("samples", averaged.features, data)
            return vector_samples(*self.call("samples", phase.features, data))
        if current.rows is None:
            samples = self.call("samples", phase.samples or self.learner.training_samples, data)
            current.rows = team().from_first(samples.rows)
            if self.average and averaged:
                self.call("samples", averaged.samples or self.average.training_samples, data)
        return data.select(current.rows)

    def _run_phase(self, phase: Phase, data: TaskData, averaged: Phase | None = None) -> None:
        progress, samples = self.progress, self._samples(phase, data, averaged)
        index, plan = self._planned(phase, len(samples))
        phase = replace(phase, schedule=plan.schedule)
        averaged = replace(averaged, schedule=plan.schedule) if averaged else None
        self.notify(lambda observer: observer.phase_started(self.view, averaged or phase, plan))

        def redraw(epoch: int) -> Samples:
            with kept_modes(self.learner):
                return vector_samples(*self.call(f"samples {epoch}", phase.features, data))

        def train() -> dict[str, Any]:
            balanced = self.config.settings.sampler == "balanced"
            feed = Feed(
                phase, samples, data, self.name(), balanced, redraw if phase.redraw else None
            )
            return Descent(self, feed, plan, averaged).train()

        if self.shared:
            phase.enter(self.learner)  # A phase that is loaded leaves the same gradient flags.
            record = self.shared.train_or_load(index, phase.model, samples.rows, train)
        else:
            record = train()
        if record["shared"]:
            progress.run_steps += plan.steps
            progress.task_steps += plan.steps
        self._finish_phase(record, phase, averaged)

    def _finish_phase(self, record: dict[str, Any], phase: Phase, averaged: Phase | None) -> None:
        progress = self.progress
        for after in filter(None, [phase.after, averaged.after if averaged else None]):
            self.call("after phase", after)
        progress.phases.append(record)
        progress.phase, progress.current = progress.phase + 1, PhaseProgress()

    def _finish_task(self) -> None:
        progress, seen = self.progress, self.progress.task + 1
        learner, tests = self.view.learner, self.scenario.test[:seen]
        logits, features = self.features.infer(learner, tests)
        record = evaluate(learner, tests, scores_from(learner, logits, features), features)
        if self.scenario.validation:
            held_out = self.scenario.validation[:seen]
            logits, _ = self.features.infer(learner, held_out)
            record["val_top1"] = percent(hits(logits, union(held_out).labels.to(logits.device)))
        everything = union(self.scenario.train[:seen])
        record["kept_images"] = len(everything if learner.reads_old_data else learner.kept_rows())
        progress.tasks.append(record)
        self.notify(lambda observer: observer.task_finished(self.view, record))
        progress.task, progress.phase, progress.task_steps = seen, 0, 0
        self.save(None)
