"""One phase's training: its optimizer, epochs and steps. It names no learner and no rule."""

import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...models import Phase
from ...optimizers import RuleOptimizer, WeightAverage, refresh_statistics
from ...optimizers.optimizer import Tally
from ...optimizers.peers import Peers
from ...utils.data.samples import RawBatch
from ...utils.errors import FladError
from ...utils.logs import log
from ...utils.modes import kept_modes
from ...utils.team import team
from .additivity import shares_add_up
from .compilation import phase_pixel_passes, should_compile
from .context import RunContext
from .cuda_graph import GraphedStep
from .feed import Feed, HookedBatch, whole_size
from .plan import PlannedPhase
from .record import phase_record
from .split import Split, share_count
from .split_step import SplitStep
from .step import Step


class Descent:
    """Takes a phase from wherever the run's progress stands to its last step."""

    def __init__(
        self, run: RunContext, feed: Feed, plan: PlannedPhase, averaged: Phase | None
    ) -> None:
        self._run, self._feed, self._plan = run, feed, plan
        self._current = run.progress.current
        self._observed = averaged or feed.phase
        self._stepping = [feed.phase, *([averaged] if averaged else [])]

    def train(self) -> dict[str, Any]:
        """Return the phase's record."""
        run, feed, plan, current = self._run, self._feed, self._plan, self._current
        phase, choice, optimizer = feed.phase, run.config.optimizer, self._make_optimizer()
        schedule = phase.schedule
        pixels = phase_pixel_passes(plan, choice.rule, run.scenario.layout.framing)
        compiled = should_compile(run.config.settings.compile, phase.model, pixels, run.device)
        eager = self._make_step(optimizer, compiled, self._split())
        graphed = run.device.type == "cuda" and run.config.machine.cuda_graph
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
                    run.keep_alike()
                self._finish_epoch(epoch + 1, optimizer)
        displaced = choice.rule.follows_momentum and schedule.epochs - 1 in plan.sharp_epochs
        refreshed = self._refresh_statistics(eager) if displaced else 0
        run.learner.zero_grad(set_to_none=True)
        run.keep_alike()
        return phase_record(plan, current) | {
            "optimizer": choice.options.name if plan.sharp_epochs else choice.options.base,
            "forward_passes": optimizer.tally.gradients + refreshed,
            "backward_passes": optimizer.tally.gradients,
            "hessian_products": optimizer.tally.hessian_products,
            "compiled": compiled,
            "cuda_graph": isinstance(step, GraphedStep) and step.in_use,
        }

    def _make_optimizer(self) -> RuleOptimizer:
        """Build the phase's optimizer, with the saved state if the run resumes within it."""
        run, phase, plan, current = self._run, self._feed.phase, self._plan, self._current
        choice = run.config.optimizer
        optimizer = choice.build(phase.model, phase.enter(run.learner), phase.schedule)
        if run.average and choice.options.average_decay is not None:
            self._observed.enter(run.average)
            decay = choice.options.average_decay
            optimizer.average = WeightAverage(self._observed.model, phase.model, decay)
        if team().size > 1:
            optimizer.peers = Peers(team().tensor_group(run.device))
        if current.optimizer:
            # The new groups suit this device; the stored ones may not.
            groups = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict(current.optimizer | {"param_groups": groups})
            if "tally" not in current.optimizer["rule"]:  # Format 1 counted nothing.
                done = map(round, plan.passes_before(current.step, choice.rule.passes))
                optimizer.tally = Tally(plan.sharp_steps_before(current.step), *done)
        return optimizer

    def _split(self) -> Split | None:
        """Say how the phase's batches are cut. In one piece, they are the first process's."""
        run, plan, current, members = self._run, self._plan, self._current, team()
        if (count := share_count(run.config, members.size)) == 1:
            return None
        if current.additive is None:
            tried = (
                members.first and not plan.whole_batch and shares_add_up(run.learner, self._feed)
            )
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

    def _make_step(self, optimizer: RuleOptimizer, compiled: bool, split: Split | None) -> Step:
        feed, current, settings = self._feed, self._current, self._run.config.settings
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
            self._run.config.optimizer.options.clip_norm,
            settings.label_smoothing,
        )

    def _refresh_statistics(self, step: Step) -> int:
        """Fit BatchNorm to the weights in one epoch of forward passes, and return their number."""
        feed = self._feed
        count, passes = math.ceil(len(feed.samples) / step.phase.schedule.batch_size), 0
        for each in map(step.for_phase, self._stepping):
            self._run.seed("refresh")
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
        run, current = self._run, self._current
        total = torch.tensor(current.loss_sum, dtype=torch.float64, device=run.device)
        terms = {name: total.new_tensor(value) for name, value in current.term_sums.items()}
        started, worked = time.perf_counter(), time.process_time()
        while current.step < end:
            if watching := [o for o in run.observers if o.wants_step(run.view)]:
                paused, rested = run.synchronised_time(), time.process_time()
                run.notify(lambda observer: observer.before_step(run.view), watching)
                started += time.perf_counter() - paused
                worked += time.process_time() - rested
            raw = next(batches)
            run.seed("step", current.step)
            total.add_(step(raw), alpha=(images := whole_size(raw)))
            for name, term in step.terms.items():
                if name not in terms:
                    terms[name] = torch.zeros_like(total)
                terms[name].add_(term.reshape(()), alpha=images)
            if isinstance(raw, HookedBatch):
                self._after_step(raw)
            current.loss_count += images
            current.step += 1
            run.progress.run_steps += 1
            run.progress.task_steps += 1
            if run.stop.agreed():
                break
        current.loss_sum = float(total)
        current.term_sums = {name: float(term) for name, term in terms.items()}
        current.seconds += time.perf_counter() - started
        if current.processor_seconds is not None:
            current.processor_seconds += sum(team().gather(time.process_time() - worked))
        if current.step < end and math.isfinite(current.loss_sum):
            run.save(optimizer)

    def _after_step(self, raw: HookedBatch) -> None:
        for phase in self._stepping:
            if phase.after_step:
                self._run.seed("after step", self._current.step)
                with torch.no_grad(), kept_modes(phase.model):
                    phase.after_step(raw.context)

    def _finish_epoch(self, epoch: int, optimizer: RuleOptimizer) -> None:
        run, phase, current = self._run, self._observed, self._current
        loss = current.last_loss = current.loss_sum / current.loss_count
        if not math.isfinite(loss):
            raise FladError(
                f"The loss is not finite in task {run.progress.task}, phase {phase.name}, "
                f"epoch {epoch}. Try a lower learning rate, or a smaller rho or gamma."
            )
        current.last_terms = {
            n: total / current.loss_count for n, total in current.term_sums.items()
        }
        current.loss_sum, current.loss_count, current.term_sums = 0.0, 0, {}
        run.notify(lambda observer: observer.epoch_finished(run.view, phase, epoch, loss))
        if run.stop.agreed() or team().from_first(run.checkpoints and run.checkpoints.due()):
            run.save(optimizer)


def _set_rates(optimizer: RuleOptimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(group["initial_lr"] * factor)
        else:
            group["lr"] = group["initial_lr"] * factor
