"""The training loop: tasks, phases and steps. It names no learner and no rule."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...analysis.metrics import hits, percent
from ...models import Learner, Phase, TaskData
from ...models.core.state import begin_task, place_attributes, structure
from ...optimizers import NoSecondDerivative, RuleOptimizer, WeightAverage, refresh_statistics
from ...optimizers.optimizer import Tally
from ...optimizers.peers import Peers
from ...utils.data import Samples
from ...utils.data.samples import RawBatch
from ...utils.data.scenario import Scenario, union
from ...utils.errors import FladError, InputError
from ...utils.logs import log
from ...utils.modes import kept_modes, undisturbed
from ...utils.seeding import seed_globally
from ...utils.team import team
from ..config import Config
from ..store.checkpoints import Checkpoints
from ..store.progress import PhaseProgress, Progress
from .additivity import shares_add_up
from .agreement import keep_alike
from .averaged import share_memory
from .compilation import phase_pixel_passes, should_compile
from .cuda_graph import GraphedStep
from .curvature import require_hessian_products
from .evaluation import evaluate, scores_from
from .feature_cache import FeatureCache
from .feed import Feed, HookedBatch, vector_samples, whole_size
from .observers import Observer, View
from .plan import PlannedPhase
from .record import phase_record
from .sharing import SharedPhases, TeamPhases
from .signals import StopRequest
from .split import Split, share_count
from .split_step import SplitStep
from .step import Step


@dataclass
class Trainer:
    """Takes a learner from wherever `progress` stands to the end of the last task."""

    config: Config
    plan: list[PlannedPhase]
    scenario: Scenario
    learner: Learner
    progress: Progress
    device: torch.device
    #: Of several processes, only the first has them.
    checkpoints: Checkpoints | None
    stop: StopRequest
    observers: Sequence[Observer] = ()
    shared: SharedPhases | TeamPhases | None = None
    #: A twin that grows and is post-processed like the learner, but whose weights only follow the
    #: learner's as a running average. It is the one that is evaluated.
    average: Learner | None = None

    def __post_init__(self) -> None:
        self._learners = [self.learner, *([self.average] if self.average else [])]
        self._view = View(self._learners[-1], self.scenario, self.progress)
        self._clock, self._cache = time.perf_counter(), FeatureCache()

    def train(self) -> None:
        progress, learner = self.progress, self.learner
        require_hessian_products(self.config, self.plan, self.scenario.layout.framing, self.device)
        for task in self.scenario.layout.tasks[progress.task :]:
            for each in () if progress.within_task else self._learners:
                self._seed("grow")
                begin_task(each, task, self.device)
                keep_alike(each)
            train = self.scenario.train[: task.index + 1]
            data, modules = TaskData(train[-1], union(train)), structure(learner)
            declared = zip(*(each.phases() for each in self._learners), strict=True)
            for phase, *averaged in list(declared)[progress.phase :]:
                try:
                    (self._fit if phase.compute else self._run_phase)(phase, data, *averaged)
                except NoSecondDerivative as error:
                    raise InputError(f"Phase {phase.name} has no Hessian: {error}.") from None
            for each in self._learners:
                self._call("after", each.after_task, data)
                self._call("remember", each.remember, data)
            if self.average:
                self._call("remember", share_memory, self.average, learner, data)
            if structure(learner) != modules:
                raise InputError(
                    f"{type(learner).__name__} changed its modules outside before_task, "
                    "so its checkpoints could not be opened."
                )
            self._finish_task()

    def _fit(self, phase: Phase, data: TaskData, averaged: Phase | None = None) -> None:
        """Run a phase that takes no step."""
        _, plan = self._planned(phase, len(data.new))
        started, worked = self._synchronised_time(), time.process_time()
        for each in filter(None, [phase, averaged]):
            self._call("fit", each.compute, data)
        current = self.progress.current
        current.seconds = self._synchronised_time() - started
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
                self._call("samples", averaged.features, data)
            return vector_samples(*self._call("samples", phase.features, data))
        if current.rows is None:
            samples = self._call("samples", phase.samples or self.learner.training_samples, data)
            current.rows = team().from_first(samples.rows)
            if self.average and averaged:
                self._call("samples", averaged.samples or self.average.training_samples, data)
        return data.select(current.rows)

    def _run_phase(self, phase: Phase, data: TaskData, averaged: Phase | None = None) -> None:
        progress, samples = self.progress, self._samples(phase, data, averaged)
        index, plan = self._planned(phase, len(samples))
        phase = replace(phase, schedule=plan.schedule)
        self._observed = replace(averaged or phase, schedule=plan.schedule)
        self._stepping = [phase, *([self._observed] if averaged else [])]
        self._notify(lambda observer: observer.phase_started(self._view, self._observed, plan))

        def redraw(epoch: int) -> Samples:
            with kept_modes(self.learner):
                return vector_samples(*self._call(f"samples {epoch}", phase.features, data))

        def train() -> dict[str, Any]:
            balanced = self.config.settings.sampler == "balanced"
            feed = Feed(
                phase, samples, data, self._name(), balanced, redraw if phase.redraw else None
            )
            return self._train_phase(feed, plan)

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
            self._call("after phase", after)
        progress.phases.append(record)
        progress.phase, progress.current = progress.phase + 1, PhaseProgress()

    def _train_phase(self, feed: Feed, plan: PlannedPhase) -> dict[str, Any]:
        phase, current, choice = feed.phase, self.progress.current, self.config.optimizer
        schedule = phase.schedule
        optimizer = choice.build(phase.model, phase.enter(self.learner), schedule)
        if self.average and choice.options.average_decay is not None:
            self._observed.enter(self.average)
            decay = choice.options.average_decay
            optimizer.average = WeightAverage(self._observed.model, phase.model, decay)
        if team().size > 1:
            optimizer.peers = Peers(team().tensor_group(self.device))
        if current.optimizer:
            # The new groups suit this device; the stored ones may not.
            groups = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict(current.optimizer | {"param_groups": groups})
            if "tally" not in current.optimizer["rule"]:  # Format 1 counted nothing.
                done = map(round, plan.passes_before(current.step, choice.rule.passes))
                optimizer.tally = Tally(plan.sharp_steps_before(current.step), *done)
        pixels = phase_pixel_passes(plan, choice.rule, self.scenario.layout.framing)
        compiled = should_compile(self.config.settings.compile, phase.model, pixels, self.device)
        eager = self._make_step(feed, optimizer, compiled, self._split(feed, plan))
        graphed = self.device.type == "cuda" and self.config.machine.cuda_graph
        step = GraphedStep(eager) if graphed else eager
        batches = feed.steps(current.step)
        for epoch in range(schedule.epochs):
            end = feed.starts[epoch + 1]
            if current.step < end:
                _set_rates(optimizer, schedule.warmed_factor(epoch))
                optimizer.sharp = epoch in plan.sharp_epochs
                optimizer.scale_rho(choice.rho_factor(epoch))
                self._train_epoch(step, batches, end, optimizer)
                if phase.has_hooks:
                    self._keep_alike()
                self._finish_epoch(self._observed, epoch + 1, optimizer)
        displaced = choice.rule.follows_momentum and schedule.epochs - 1 in plan.sharp_epochs
        refreshed = self._refresh_statistics(eager, feed) if displaced else 0
        self.learner.zero_grad(set_to_none=True)
        self._keep_alike()
        return phase_record(plan, current) | {
            "optimizer": choice.options.name if plan.sharp_epochs else choice.options.base,
            "forward_passes": optimizer.tally.gradients + refreshed,
            "backward_passes": optimizer.tally.gradients,
            "hessian_products": optimizer.tally.hessian_products,
            "compiled": compiled,
            "cuda_graph": isinstance(step, GraphedStep) and step.in_use,
        }

    def _split(self, feed: Feed, plan: PlannedPhase) -> Split | None:
        """Say how the phase's batches are cut. In one piece, they are the first process's."""
        members, current = team(), self.progress.current
        if (count := share_count(self.config, members.size)) == 1:
            return None
        if current.additive is None:
            tried = members.first and not plan.whole_batch and shares_add_up(self.learner, feed)
            current.additive = members.from_first(tried)
        if current.additive:
            # BatchNorm cannot normalise a single vector.
            return Split(count, members, smallest=2 if plan.batch_statistics else 1)
        if members.size > 1 or not plan.whole_batch:
            log.warning(
                "The loss of phase %s is not a mean over single images, so one process takes each "
                "batch in one piece. The result is right, but saves neither time nor memory.",
                plan.name,
            )
        return Split(1, members) if members.size > 1 else None

    def _make_step(
        self, feed: Feed, optimizer: RuleOptimizer, compiled: bool, split: Split | None
    ) -> Step:
        current, settings = self.progress.current, self.config.settings
        feed.part = split.own_images if split else None
        spare = feed.spare("fresh", lambda: current.step, current.fresh_batches)

        def fresh() -> RawBatch:
            current.fresh_batches += 1
            return next(spare)

        return (partial(SplitStep, split) if split else Step)(
            feed.phase,
            optimizer,
            feed.transform,
            settings.precision == "bf16",
            compiled,
            fresh,
            self.config.optimizer.options.clip_norm,
            settings.label_smoothing,
        )

    def _refresh_statistics(self, step: Step, feed: Feed) -> int:
        """Fit BatchNorm to the weights in one epoch of forward passes, and return their number."""
        count, passes = math.ceil(len(feed.samples) / step.phase.schedule.batch_size), 0
        for each in map(step.for_phase, self._stepping):
            self._seed("refresh")
            # Full batches, so that each has the same weight in the mean.
            batches = feed.spare("refresh", lambda: feed.starts[-1] - 1, 0, count)
            passes += refresh_statistics(each.phase.model, batches, each.forward)
        return passes

    def _train_epoch(
        self,
        step: Step | GraphedStep,
        batches: Iterator[RawBatch],
        end: int,
        optimizer: RuleOptimizer,
    ) -> None:
        progress, current = self.progress, self.progress.current
        total = torch.tensor(current.loss_sum, dtype=torch.float64, device=self.device)
        terms = {name: total.new_tensor(value) for name, value in current.term_sums.items()}
        started, worked = time.perf_counter(), time.process_time()
        while current.step < end:
            if watching := [o for o in self.observers if o.wants_step(self._view)]:
                paused, rested = self._synchronised_time(), time.process_time()
                self._notify(lambda observer: observer.before_step(self._view), watching)
                started += time.perf_counter() - paused
                worked += time.process_time() - rested
            raw = next(batches)
            self._seed("step", current.step)
            total.add_(step(raw), alpha=(images := whole_size(raw)))
            for name, term in step.terms.items():
                if name not in terms:
                    terms[name] = torch.zeros_like(total)
                terms[name].add_(term.reshape(()), alpha=images)
            if isinstance(raw, HookedBatch):
                self._after_step(raw)
            current.loss_count += images
            current.step += 1
            progress.run_steps += 1
            progress.task_steps += 1
            if self.stop.agreed():
                break
        current.loss_sum = float(total)
        current.term_sums = {name: float(term) for name, term in terms.items()}
        current.seconds += time.perf_counter() - started
        if current.processor_seconds is not None:
            current.processor_seconds += sum(team().gather(time.process_time() - worked))
        if current.step < end and math.isfinite(current.loss_sum):
            self._save(optimizer)

    def _after_step(self, raw: HookedBatch) -> None:
        for phase in self._stepping:
            if phase.after_step:
                self._seed("after step", self.progress.current.step)
                with torch.no_grad(), kept_modes(phase.model):
                    phase.after_step(raw.context)

    def _finish_epoch(self, phase: Phase, epoch: int, optimizer: RuleOptimizer) -> None:
        current = self.progress.current
        loss = current.last_loss = current.loss_sum / current.loss_count
        if not math.isfinite(loss):
            raise FladError(
                f"The loss is not finite in task {self.progress.task}, phase {phase.name}, "
                f"epoch {epoch}. Try a lower learning rate, or a smaller rho or gamma."
            )
        current.last_terms = {
            n: total / current.loss_count for n, total in current.term_sums.items()
        }
        current.loss_sum, current.loss_count, current.term_sums = 0.0, 0, {}
        self._notify(lambda observer: observer.epoch_finished(self._view, phase, epoch, loss))
        if self.stop.agreed() or team().from_first(self.checkpoints and self.checkpoints.due()):
            self._save(optimizer)

    def _finish_task(self) -> None:
        progress, seen = self.progress, self.progress.task + 1
        learner, tests = self._view.learner, self.scenario.test[:seen]
        logits, features = self._cache.infer(learner, tests)
        record = evaluate(learner, tests, scores_from(learner, logits, features), features)
        if self.scenario.validation:
            held_out = self.scenario.validation[:seen]
            logits, _ = self._cache.infer(learner, held_out)
            record["val_top1"] = percent(hits(logits, union(held_out).labels.to(logits.device)))
        progress.tasks.append(record)
        self._notify(lambda observer: observer.task_finished(self._view, record))
        progress.task, progress.phase, progress.task_steps = seen, 0, 0
        self._save(None)

    def _save(self, optimizer: RuleOptimizer | None) -> None:
        """Write a checkpoint, and stop there if a signal has asked to."""
        now = time.perf_counter()
        self.progress.seconds, self._clock = self.progress.seconds + now - self._clock, now
        if self.checkpoints:
            self.progress.current.optimizer = optimizer.state_dict() if optimizer else None
            self.checkpoints.save(self.learner, self.progress, self.average)
        self.stop.check()

    def _call(self, purpose: str, hook: Any, *arguments: Any) -> Any:
        """Run a learner's hook from a state that does not depend on how it was reached."""
        self._seed(purpose)
        for each in self._learners:
            each.eval()
        with torch.no_grad():
            result = hook(*arguments)
        for each in self._learners:
            place_attributes(each, self.device)
        self._keep_alike()
        return result

    def _keep_alike(self) -> None:
        for each in self._learners:
            keep_alike(each)

    def _notify(
        self, event: Callable[[Observer], None], observers: Sequence[Observer] | None = None
    ) -> None:
        with undisturbed(self._view.learner):
            for observer in self.observers if observers is None else observers:
                event(observer)

    def _name(self, *purpose: int | str) -> tuple[int | str, ...]:
        return self.config.train_seed, self.progress.task, self.progress.phase, *purpose

    def _seed(self, *purpose: int | str) -> None:
        seed_globally(self.device, *self._name(*purpose))

    def _synchronised_time(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def _set_rates(optimizer: RuleOptimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(group["initial_lr"] * factor)
        else:
            group["lr"] = group["initial_lr"] * factor
