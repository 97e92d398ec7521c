"""Replaying a whole step as one CUDA graph: small networks are bound by kernel launches."""

import warnings
from collections.abc import Hashable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from ....optimizers.optimizer import Tally
from ....optimizers.vectors import copy_all
from ....utils.data.samples import RawBatch
from ....utils.errors import first_line
from ....utils.logs import log
from ..step import Step

#: Allowed gap between a replayed and an eager update, relative to the update. Some kernels add in
#: no fixed order, and a ReLU that flips in a perturbed pass magnifies that.
TOLERANCE = 0.05
#: Each graph holds GPU memory, and a rule could name endless variants.
MAX_GRAPHS = 16
#: A step that holds more bytes than this keeps a GPU busy anyway, and its graph would double them.
MAX_HELD = 3 * 2**30


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: RawBatch
    loss: Tensor
    #: What one replay adds to the optimizer's counts.
    work: Tally
    terms: dict[str, Tensor]

    def replay(self, raw: RawBatch) -> Tensor:
        for target, source in zip(self.inputs, raw, strict=True):
            if target is not None and source is not None:
                target.copy_(source)
        self.graph.replay()
        return self.loss


class GraphedStep:
    """A `Step` with one graph for each batch size and each kind of step that the optimizer takes.

    The first step of a kind runs eagerly, which warms everything up. The second runs eagerly and,
    from the same state, as a graph; the eager result is kept, and the graph only if they agree.
    Rates and radii are tensors, so schedules need no new capture.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._warm: set[Hashable] = set()
        self._graphs: dict[Hashable, _Captured | None] = {}
        # Destroying a graph frees the cuBLAS workspace of the others on its stream
        # (pytorch#193402), so rejected ones live as long as the rest.
        self._rejected: list[torch.cuda.CUDAGraph] = []
        self._reported: set[str] = set()
        self._given_up: str | None = None
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    @property
    def in_use(self) -> bool:
        return any(self._graphs.values())

    @property
    def terms(self) -> dict[str, Tensor]:
        return self._step.terms

    def __call__(self, raw: RawBatch) -> Tensor:
        try:
            return self._take(raw)
        except torch.OutOfMemoryError:
            if self._given_up or not self._warm:
                raise
        # Only here, outside the handler, has the failed step let go of its tensors.
        self._step.optimizer.zero_grad()
        self._give_up("has no memory to spare for one")
        return self._step(raw)

    def _give_up(self, obstacle: str) -> None:
        self._given_up = obstacle
        self._graphs.clear()
        self._free_pool()

    def _free_pool(self) -> None:
        self._rejected.clear()
        self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()

    def _take(self, raw: RawBatch) -> Tensor:
        optimizer, obstacle = self._step.optimizer, self._given_up or self._step.obstacle
        if obstacle or not optimizer.replayable:
            self._explain(obstacle or "follows a rule that is not marked replayable")
            return self._step(raw)
        kind = (len(raw.labels), optimizer.next_kind())
        if captured := self._graphs.get(kind):
            optimizer.tally = optimizer.tally.plus(captured.work)
            self._step.terms = captured.terms
            return captured.replay(raw)
        if kind in self._graphs or len(self._graphs) >= MAX_GRAPHS:
            return self._step(raw)
        if kind in self._warm:
            loss, self._graphs[kind] = self._capture(raw)
            if not self.in_use:
                self._free_pool()
            return loss
        loss, obstacle = self._warm_up(raw)
        self._warm.add(kind)
        if obstacle:
            self._explain(obstacle)
            self._graphs[kind] = None
        return loss

    def _explain(self, obstacle: str) -> None:
        if obstacle not in self._reported:
            self._reported.add(obstacle)
            log.info("This phase runs without a CUDA graph where its step %s.", obstacle)

    def _warm_up(self, raw: RawBatch) -> tuple[Tensor, str | None]:
        random_state = torch.cuda.get_rng_state()
        self._stream.wait_stream(torch.cuda.current_stream())
        held = [torch.cuda.memory_allocated()]
        with torch.cuda.stream(self._stream), ExitStack() as hooks:
            # The peak of the whole step would count cuDNN's trials too.
            for parameter in filter(lambda p: p.requires_grad, self._step.phase.parameters()):
                note = parameter.register_hook(lambda _: held.append(torch.cuda.memory_allocated()))
                hooks.enter_context(note)
            loss = self._step(raw)
        torch.cuda.synchronize()
        if max(held) - held[0] > MAX_HELD:
            self._give_up("is too large to gain from one")
        if self._step.optimizer.active_rule.fresh_batches:
            return loss, "draws fresh batches"
        unchanged = torch.equal(random_state, torch.cuda.get_rng_state())
        return loss, None if unchanged else "draws random numbers"

    def _capture(self, raw: RawBatch) -> tuple[Tensor, _Captured | None]:
        step, model = self._step, self._step.phase.model
        weights = [parameter.data for parameter in model.parameters()]
        state = [*weights, *model.buffers(), *step.optimizer.state_tensors()]
        # Both are made first, so that memory cannot run out between the step and the `try`.
        before, expected = ([tensor.clone() for tensor in state] for _ in range(2))
        counted, cpu_random = step.optimizer.tally, torch.get_rng_state()
        (loss, waits), terms = self._watched_step(raw), step.terms
        copy_all(expected, state)
        tally = step.optimizer.tally
        work = Tally(*(after - start for after, start in zip(tally, counted, strict=True)))
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            if waits or not torch.equal(cpu_random, torch.get_rng_state()):
                raise RuntimeError("it reads from the GPU or draws random numbers on the CPU")
            copy_all(state, before)
            step.optimizer.tally = counted
            inputs = RawBatch._make(None if part is None else part.clone() for part in raw)
            # Thread-local, so that a data loader may go on pinning memory meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                captured = _Captured(graph, inputs, step(inputs), work, step.terms)
            captured.replay(raw)
            for part in (slice(len(weights)), slice(len(weights), None)):
                _require_agreement(before[part], expected[part], state[part])
        except RuntimeError as error:
            self._rejected.append(graph)
            reason = first_line(error)
            log.warning("This step cannot run as a CUDA graph, so it runs eagerly: %s.", reason)
            return loss, None
        finally:
            # A capture that fails as it ends leaves its own stream current.
            torch.cuda.set_stream(stream)
            copy_all(state, expected)
            step.optimizer.tally, step.terms = tally, terms
        return loss, captured

    def _watched_step(self, raw: RawBatch) -> tuple[Tensor, bool]:
        """Step eagerly, and say whether the host waited for the GPU, which spoils a capture."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = self._step(raw)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return loss, any("called a synchronizing" in str(warning.message) for warning in caught)


def _require_agreement(before: list[Tensor], eager: list[Tensor], replayed: list[Tensor]) -> None:
    if not before:
        return
    start, wanted, found = (
        torch.cat([tensor.flatten().double() for tensor in tensors])
        for tensors in (before, eager, replayed)
    )
    error, update = (found - wanted).norm(), (wanted - start).norm()
    if not error <= TOLERANCE * update + 1e-7 * wanted.norm():
        raise RuntimeError(f"its replay differs from the eager step by {error / update:.1%}")
