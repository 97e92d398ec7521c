"""One phase's training: its optimizer, epochs and steps. It names no learner and no rule."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...models.core.step import training
from ...optimizers import NoSecondDerivative, RuleOptimizer, refresh_statistics
from ...optimizers.distributed import Communicator
from ...utils.data.samples import RawBatch
from ...utils.distributed import process_group
from ...utils.errors import FladError, InputError
from ...utils.modes import kept_modes
from ..store import migrate
from .context import RunContext
from .device.compilation import phase_pixel_passes, should_compile
from .device.cuda_graph import GraphedStep
from .device.setup import tuned_for_shapes
from .distributed.micro_batch_check import choose_split
from .loader import HookedBatch, PhaseLoader, whole_size
from .plan import PlannedPhase
from .rule_state import updated_state
from .step import Step


class PhaseTrainer:
    """Takes a phase from wherever the run's progress stands to its last step."""

    def __init__(self, run: RunContext, loader: PhaseLoader, plan: PlannedPhase) -> None:
        self._run, self._loader, self._plan = run, loader, plan
        self._phase, self._current = loader.phase, run.progress.current
        self._optimizer = self._make_optimizer()

    def train(self) -> dict[str, Any]:
        """Return the phase's record."""
        run, loader, plan, choice = self._run, self._loader, self._plan, self._run.config.optimizer
        pixels = phase_pixel_passes(plan, choice.rule, run.scenario.layout.input_format)
        phase = self._phase
        compiled = should_compile(run.config.settings.compile, phase.model, pixels, run.device)
        eager = self._make_step(compiled)
        graphed = run.device.type == "cuda" and run.config.machine.cuda_graph and choice.is_fused
        step, batches = GraphedStep(eager) if graphed else eager, loader.steps(self._current.step)
        try:
            with training(phase.parameters()), tuned_for_shapes(not phase.varying_shapes):
                for epoch, end in enumerate(loader.starts[1:], 1):
                    if self._current.step < end:
                        self._train_epoch(step, batches, end)
                        self._finish_epoch(epoch)
                displaced = choice.rule.follows_momentum and plan.steps - 1 in plan.sharp_steps
                refreshed = self._refresh_statistics(eager) if displaced else 0
        except NoSecondDerivative as error:
            raise InputError(f"Phase {plan.name} has no Hessian: {error}.") from None
        run.learner.zero_grad(set_to_none=True)
        run.learners.sync()
        if choice.rule.persistent:
            states, name = run.progress.rule_states, choice.options.name
            state = self._optimizer.rule_state(run.learner)
            states[name] = updated_state(states.get(name, {}), state)
        tally = self._optimizer.tally
        return plan.record(self._current) | {
            "optimizer": choice.options.name if plan.sharp_steps else choice.options.base,
            "rule_steps": tally.rule_steps - tally.idle_steps,
            "forward_passes": tally.gradients + refreshed,
            "backward_passes": tally.gradients,
            "hessian_products": tally.hessian_products,
            "compiled": compiled,
            "cuda_graph": isinstance(step, GraphedStep) and step.in_use,
        }

    def _make_optimizer(self) -> RuleOptimizer:
        """Build the phase's optimizer, with the saved state if the run resumes within it."""
        run, phase, plan, current = self._run, self._phase, self._plan, self._current
        choice = run.config.optimizer
        optimizer = choice.build(phase.model, phase.enter(run.learner), phase.schedule)
        optimizer.average = run.learners.average_of(phase)
        optimizer.communicator = (
            Communicator(process_group().tensor_group(run.device))
            if process_group().world_size > 1
            else None
        )
        optimizer.task = plan.task
        if state := run.progress.rule_states.get(choice.options.name):
            optimizer.load_rule_state(state, run.learner)
        if current.optimizer:
            passes = plan.passes_before(current.step, choice.rule.passes)
            stored = migrate.optimizer(current.optimizer, plan.sharp_before(current.step), passes)
            if choice.is_fused:  # The new groups suit this device; the stored ones may not.
                stored["param_groups"] = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict(stored)
        return optimizer

    def _make_step(self, compiled: bool) -> Step:
        loader, current, config = self._loader, self._current, self._run.config
        split = choose_split(self._run, loader, self._plan)
        loader.part = split.own_images if split else None
        spare = loader.spare("fresh", lambda: current.step, current.fresh_batches)

        def fresh() -> RawBatch:
            current.fresh_batches += 1
            return next(spare)

        return Step(
            loader.phase,
            self._optimizer,
            loader.transform,
            config.settings.precision == "bf16",
            compiled,
            fresh,
            config.optimizer.options.clip_norm,
            config.settings.label_smoothing,
            split,
        )

    def _refresh_statistics(self, step: Step) -> int:
        """Fit BatchNorm to the weights in one epoch of forward passes, and return their number."""
        loader = self._loader
        count, passes = math.ceil(len(loader.samples) / step.phase.schedule.batch_size), 0
        for each in map(step.for_phase, self._run.learners.copies(self._phase)):
            self._run.seed("refresh")
            # Full batches, so that each has the same weight in the mean.
            batches = loader.spare("refresh", lambda: loader.starts[-1] - 1, 0, count)
            passes += refresh_statistics(each.phase.model, batches, each.forward)
        return passes

    def _train_epoch(self, step: Step | GraphedStep, batches: Iterator[RawBatch], end: int) -> None:
        run, current, phase = self._run, self._current, self._phase
        total = torch.tensor(current.loss_sum, dtype=torch.float64, device=run.device)
        terms = {name: total.new_tensor(value) for name, value in current.term_sums.items()}
        modes = kept_modes(phase.model)
        started, first, sharp = run.clocks(), current.step, self._plan.sharp_steps
        while current.step < end:
            if watching := [o for o in run.observers if o.wants_step(run.view)]:
                paused = run.clocks()
                run.notify(lambda observer: observer.before_step(run.view), watching)
                started += run.clocks() - paused
            if current.step == first or phase.schedule.by_step:
                self._follow_schedule(self._loader.epoch_at(current.step))
            self._optimizer.sharp, raw = current.step in sharp, next(batches)
            run.seed("step", current.step)
            loss, images = step(raw), whole_size(raw)
            total.add_(loss, alpha=images)
            for name, term in step.terms.items():
                if name not in terms:
                    terms[name] = torch.zeros_like(total)
                terms[name].add_(term.reshape(()), alpha=images)
            if phase.after_step and isinstance(raw, HookedBatch):
                run.seed("after step", current.step)
                with torch.no_grad(), modes:
                    phase.after_step(raw.context)
            current.loss_count += images
            run.progress.move_to(current.step + 1)
            if run.stop.agreed():
                break
        current.loss_sum = float(total)
        current.term_sums = {name: float(term) for name, term in terms.items()}
        run.charge(started)
        if current.step < end and math.isfinite(current.loss_sum):
            run.save(self._optimizer)

    def _follow_schedule(self, epoch: float) -> None:
        schedule = self._phase.schedule
        factor = schedule.warmed_factor(epoch)
        for group in self._optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(group["initial_lr"] * factor)
            else:
                group["lr"] = group["initial_lr"] * factor
        self._optimizer.scale_rho(self._run.config.optimizer.rho_factor(schedule.position(epoch)))

    def _finish_epoch(self, epoch: int) -> None:
        run, phase, current = self._run, self._run.learners.copies(self._phase)[-1], self._current
        if phase.has_hooks:
            run.learners.sync()
        loss = current.last_loss = current.loss_sum / current.loss_count
        if not math.isfinite(loss):
            raise FladError(
                f"The loss is not finite in task {run.progress.task}, phase {phase.name}, "
                f"epoch {epoch}. Try a lower learning rate, or a smaller rho or gamma."
            )
        current.last_terms = {n: t / current.loss_count for n, t in current.term_sums.items()}
        current.loss_sum, current.loss_count, current.term_sums = 0.0, 0, {}
        run.notify(lambda observer: observer.epoch_finished(run.view, phase, epoch, loss))
        if run.save_is_due():
            run.save(self._optimizer)
