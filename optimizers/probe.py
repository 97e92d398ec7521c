"""The passes of one step: the loss and its derivatives at and around the weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .closure import Closure, call_closure
from .hessian import Derivatives, twice_differentiable
from .memory import Value, checked
from .vectors import ParameterSpace, copy_all, unit

Stored = TypeVar("Stored", bound=Value)


class RandomState:
    """A snapshot of the CPU's and one GPU's global random streams."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._cpu = torch.get_rng_state()
        # The stream cannot be read during graph capture; steps that draw from it are not captured.
        readable = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
        self._cuda = torch.cuda.get_rng_state(device) if readable else None

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda, self.device)


@contextmanager
def drawing_from(state: RandomState | None) -> Iterator[None]:
    """Draw from `state`, if there is one, and then go on from where the streams stood."""
    if state is None:
        yield
        return
    current = RandomState(state.device)
    state.restore()
    try:
        yield
    finally:
        current.restore()


class BufferCopy:
    """Room for one copy of a model's buffers."""

    def __init__(self, model: nn.Module) -> None:
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for buffer in model.buffers():
            by_type.setdefault(buffer.dtype, []).append(buffer)
        # A multi-tensor copy is one kernel only when its tensors share a type.
        self._groups = [(group, [torch.empty_like(b) for b in group]) for group in by_type.values()]

    def save(self) -> "BufferCopy":
        for buffers, copies in self._groups:
            copy_all(copies, buffers)
        return self

    def restore(self) -> None:
        for buffers, copies in self._groups:
            copy_all(buffers, copies)


class Probe:
    """What a rule sees of one step. Vectors are flat, and offsets are relative to the weights w.

    The first pass must be at w. It alone moves the buffers, and later passes see the same dropout
    masks unless the rule draws fresh batches. `step` counts the rule's earlier steps, and `task`
    the earlier tasks. Only a rule that follows the momentum is given `base`, and may take its first
    pass elsewhere.
    """

    def __init__(
        self,
        closure: Closure,
        model: nn.Module,
        space: ParameterSpace,
        memory: dict[str, Any],
        rho_scale: Tensor,
        replay_random: bool,
        step: int = 0,
        task: int = 0,
        base: torch.optim.Optimizer | None = None,
    ) -> None:
        self.rho_scale, self.step, self.task = rho_scale, step, task
        self.gradients = self.hessian_products = 0
        self.loss: Tensor | None = None
        self.reached = [False] * len(space.parameters)
        self.updates: dict[str, Value] = {}
        self._closure, self._space, self._memory = closure, space, memory
        self._model, self._base = model, base
        self._weights: Tensor | None = None
        self._moved = False
        self._buffers_before, self._buffers_after = BufferCopy(model).save(), BufferCopy(model)
        self._plain: tuple[Tensor | None, int] = None, 0
        self._random = RandomState(space.device) if replay_random else None

    @property
    def weights(self) -> Tensor:
        """w, which a step that stays there need not copy."""
        if self._weights is None:
            self._weights = self._space.read()
        return self._weights

    def gradient(self, offset: Tensor | None = None) -> Tensor:
        """Return g(w + offset)."""
        gradient = self._gradient(offset)
        if offset is None:
            self._plain = gradient, gradient._version
        return gradient

    def is_plain(self, direction: Tensor) -> bool:
        """Say whether this is the gradient at the weights, just as `gradient` returned it."""
        return direction is self._plain[0] and direction._version == self._plain[1]

    def _gradient(self, offset: Tensor | None) -> Tensor:
        return self._differentiate(offset, second_order=False).gradient

    def gradient_and_sharpness(self, offset: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return g and h = ∇‖g‖ = H·unit(g), both at w + offset."""
        derivatives = self._differentiate(offset, second_order=True)
        if not self.step:
            derivatives.require_exact()
        self.hessian_products += 1
        return derivatives.gradient, derivatives.hessian_product(unit(derivatives.gradient))

    def towards(self, vector: Tensor, radius: float) -> Tensor:
        """Return the offset radius·unit(vector), following the radius schedule."""
        return unit(vector).mul_(radius * self.rho_scale)

    def momentum(self) -> Tensor:
        """Return the base optimizer's momentum, or Adam's first moment; at first, zero."""
        if self._base is None:
            raise RuntimeError("A rule that reads the momentum must set follows_momentum = True.")
        states = [self._base.state.get(p, {}) for p in self._space.parameters]
        if any(state and not state.keys() & {"momentum_buffer", "exp_avg"} for state in states):
            raise RuntimeError(f"{type(self._base).__name__} keeps no momentum_buffer or exp_avg.")
        return self._space.flatten([s.get("momentum_buffer", s.get("exp_avg")) for s in states])

    def mask(self, chosen: Callable[[str], bool]) -> Tensor:
        """Return a vector that is true in the parameters whose name is `chosen`."""
        names: dict[Tensor, str] = {p: name for name, p in self._model.named_parameters()}
        return self._where(lambda parameter: bool(chosen(names.get(parameter, ""))))

    def matrices(self) -> Tensor:
        """Return a vector that is true in the parameters of two or more dimensions."""
        return self._where(lambda parameter: parameter.dim() > 1)

    def _where(self, chosen: Callable[[Tensor], bool]) -> Tensor:
        found = torch.empty(self._space.size, dtype=torch.bool, device=self._space.device)
        for parameter, part in zip(self._space.parameters, self._space.split(found), strict=True):
            part.fill_(chosen(parameter))
        return found

    def recall(self, name: str, default: Value | None = None) -> Any:
        """Return what an earlier step stored under `name`; at first, `default` or a zero vector."""
        if name in self._memory:
            return self._memory[name]
        return self._space.zeros() if default is None else default

    def store(self, name: str, vector: Stored) -> Stored:
        """Keep a vector, another tensor or a number for later steps, if this one succeeds."""
        checked(name, vector)
        self.updates[name] = vector
        return vector

    def restore(self, succeeded: bool) -> None:
        """Return to w, with the buffers of the first pass, or those from before a failed step."""
        if self._moved:
            self._space.write(self.weights)
        (self._buffers_after if succeeded else self._buffers_before).restore()

    def _differentiate(self, offset: Tensor | None, second_order: bool) -> Derivatives:
        attention = twice_differentiable() if second_order else nullcontext()
        self._move_to(offset)
        if self.loss is None:
            with attention:
                loss = call_closure(self._closure, self._space.parameters)
            self.loss = loss.detach()
            self._buffers_after.save()
        else:
            self._buffers_before.restore()
            with attention, drawing_from(self._random):
                loss = call_closure(self._closure, self._space.parameters)
        self.gradients += 1
        with torch.enable_grad():
            derivatives = Derivatives(loss, self._space, second_order)
        self._note_reached(derivatives.reached)
        return derivatives

    def _move_to(self, offset: Tensor | None) -> None:
        if self.loss is None and offset is not None and self._base is None:
            raise RuntimeError("A rule's first pass must be at the unperturbed weights.")
        if self._moved:
            self._space.write(self.weights if offset is None else self.weights + offset)
        elif offset is not None:
            self._weights = self.weights
            self._space.add(offset)
        self._moved = offset is not None

    def _note_reached(self, reached: list[bool]) -> None:
        if not all(self.reached):
            self.reached = [a or b for a, b in zip(self.reached, reached, strict=True)]
