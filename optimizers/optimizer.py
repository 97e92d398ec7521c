"""The `torch.optim.Optimizer` that joins a rule to a base optimizer."""

import copy
import difflib
from collections.abc import Hashable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .accumulation import AccumulatingProbe, MicroBatch
from .averaging import WeightAverage
from .bases import BASES, base_arguments
from .closure import Closure, call_closure
from .distributed import Communicator, DDPCommunicator, refusing_unknown_wrappers
from .hessian import twice_differentiable
from .memory import Parts, Value, keep, pack, shares_memory, unpack
from .probe import Probe
from .rule import RULES, Plain, Rule
from .vectors import ParameterSpace, copy_overlap

_PLAIN = Plain()


class Tally(NamedTuple):
    """The work that an optimizer has done."""

    #: Steps that followed the rule. Plain steps are not among them.
    rule_steps: int = 0
    gradients: int = 0
    hessian_products: int = 0
    #: Those of the rule's steps in which it chose the plain gradient.
    idle_steps: int = 0

    def plus(self, other: Iterable[int]) -> "Tally":
        return Tally(*(a + b for a, b in zip(self, other, strict=True)))


class RuleOptimizer(torch.optim.Optimizer):
    """Takes one step of `base` along the direction that `rule` finds.

    Set `sharp = False` for plain steps, and call `scale_rho` to follow a radius schedule.
    `tally` counts the passes taken, and `average`, if there is one, follows the weights.
    `communicator`, which a `DistributedDataParallel` model brings, take each step together.
    """

    # With this, a GradScaler shows itself by setting `found_inf`.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        rule: Rule,
        model: nn.Module,
        base: torch.optim.Optimizer,
        average: WeightAverage | None = None,
    ) -> None:
        if rule.follows_momentum and not all(
            group.get("momentum") or "betas" in group for group in base.param_groups
        ):
            raise ValueError(f"{type(rule).__name__} needs a momentum above 0.")
        self.rule, self.model, self.base, self.average = rule, model, base, average
        #: If set, a longer direction is shortened to this length.
        self.clip_norm: float | None = None
        self.sharp = True
        #: The task's index, which the rule reads as `probe.task`.
        self.task = 0
        self.tally = Tally()
        self.communicator: Communicator | None = DDPCommunicator.of(model)
        super().__init__(base.param_groups, base.defaults)
        self._share_base_state()
        self._require_no_rule_options()
        self._space: ParameterSpace | None = None
        self._layout: list[tuple[int, torch.device, torch.dtype]] = []
        self._memory: dict[str, Value] = {}
        # A tensor, so that a captured CUDA graph sees later changes.
        self._rho_scale = _scale_on(self._parameters()[0].device, torch.ones(()))

    @property
    def active_rule(self) -> Rule:
        """The rule that the next step follows."""
        return self.rule if self.sharp else _PLAIN

    def next_kind(self) -> Hashable:
        """Name the next step's work. A recording of one step can stand for others of its name."""
        if isinstance(self.active_rule, Plain):
            return None
        return self.rule.variant(self.tally.rule_steps), tuple(self._memory)

    @property
    def replayable(self) -> bool:
        """Whether that holds for the active rule, and all of its state is in tensors."""
        rule = self.active_rule
        in_tensors = all(isinstance(value, Tensor) for value in self._memory.values())
        return isinstance(rule, Plain) or (vars(type(rule)).get("replayable", False) and in_tensors)

    def scale_rho(self, factor: float) -> None:
        """Multiply the rule's radii by `factor` from now on, in place of any earlier factor."""
        self._rho_scale.fill_(factor)

    def step(  # type: ignore[override]
        self, closure: Closure | Iterable[Closure | MicroBatch] | None = None
    ) -> Tensor:
        """Take one step and return the loss at the weights it started from.

        `closure` returns the scalar loss and does not call backward. A list of closures, or of
        (closure, weight) pairs, stands for their weighted mean, and takes the memory of one.
        Gradients from before the step are discarded, as a closure's `zero_grad` would do.
        """
        if closure is None or isinstance(closure, Tensor):
            raise TypeError("step() needs a closure that returns the loss without backward().")
        if isinstance(closure, Iterator):
            closure = list(closure)
        parameters, plain = self._parameters(), isinstance(self.active_rule, Plain)
        self._require_no_grad_scaler()
        self._require_no_rule_options()
        for parameter in parameters:
            parameter.grad = None
        if self.communicator:
            with self.communicator.stepping():
                loss = self._follow_rule([closure] if callable(closure) else closure)
        elif plain and callable(closure):
            trainable = [p for p in parameters if p.requires_grad]
            loss = call_closure(closure, trainable)
            torch.autograd.backward(loss, inputs=trainable)
            self.tally = self.tally.plus(Tally(gradients=1))
        else:
            with refusing_unknown_wrappers(parameters):
                loss = self._follow_rule(closure)
        if self.clip_norm:
            nn.utils.clip_grad_norm_(parameters, self.clip_norm)
        self.base.step()
        if self.average:
            self.average.update()
        torch.clear_autocast_cache()
        return loss.detach()

    def state_tensors(self) -> list[Tensor]:
        """Every tensor of this optimizer that a step updates in place."""
        values = [value for state in self.state.values() for value in state.values()]
        values += [*self._memory.values(), *(self.average.tensors() if self.average else ())]
        return [value for value in values if isinstance(value, Tensor)]

    def state_dict(self) -> dict[str, Any]:
        vectors, others = self._packed_memory()
        rule = {
            "type": type(self.rule).__name__,
            "options": self.rule.model_dump(mode="json"),
            "sharp": self.sharp,
            "task": self.task,
            "rho_scale": self._rho_scale.clone(),
            "memory": vectors,
            "state": others,
            "tally": list(self.tally),
            "average": self.average and self.average.model.state_dict(),
        }
        return {**self.base.state_dict(), "rule": rule}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        rule = state_dict.get("rule", {})
        if rule.get("type") != type(self.rule).__name__:
            raise ValueError(
                f"This state was saved by {rule.get('type', 'another optimizer')}, "
                f"not by {type(self.rule).__name__}."
            )
        self.base.load_state_dict({k: v for k, v in state_dict.items() if k != "rule"})
        self._share_base_state()
        self.rule = type(self.rule).model_validate(rule["options"], strict=False)
        self.sharp, self.task = rule["sharp"], rule.get("task", self.task)
        self._rho_scale.copy_(rule["rho_scale"])
        self.tally = Tally(*rule.get("tally", ()))
        if self.average and rule.get("average"):
            self.average.model.load_state_dict(rule["average"])
        self._space = None
        self._current_space((rule["memory"], rule.get("state", {})))

    def rule_state(self, model: nn.Module | None = None) -> dict[str, Any]:
        """Return what the rule has stored, with vectors by the names of `model`'s parameters."""
        vectors, others = self._packed_memory()
        names = self._names(model)
        by_name = {
            key: {names[number]: part for number, part in parts.items()}
            for key, parts in vectors.items()
        }
        return {"vectors": by_name, "others": others}

    def load_rule_state(self, state: dict[str, Any], model: nn.Module | None = None) -> None:
        """Go on from an earlier optimizer's `rule_state`. What has grown since starts at zero."""
        names, parameters = self._names(model), self._parameters()
        vectors = {
            key: {
                number: copy_overlap(torch.zeros_like(parameters[number]), parts[name])
                for number, name in enumerate(names)
                if name in parts
            }
            for key, parts in state["vectors"].items()
        }
        self._space = None
        self._current_space((vectors, state["others"]))

    def _names(self, model: nn.Module | None) -> list[str]:
        named = (self.model if model is None else model).named_parameters()
        names: dict[Tensor, str] = {parameter: name for name, parameter in named}
        return [names.get(p, f"parameter {number}") for number, p in enumerate(self._parameters())]

    def __getstate__(self) -> dict[str, Any]:
        # The parent keeps only groups and state. A scheduler's wrapper of `step` cannot be copied.
        return {key: value for key, value in vars(self).items() if key != "step"}

    def _require_no_grad_scaler(self) -> None:
        if "found_inf" in vars(self):
            del vars(self)["found_inf"]  # The scaler would, after a step that succeeds.
            raise RuntimeError(
                "GradScaler cannot unscale the gradients that this optimizer takes itself. Return "
                "the plain loss from the closure, and use bfloat16 autocast, which needs no scaler."
            )

    def _require_no_rule_options(self) -> None:
        own = {*type(self.rule).model_fields, "clip_norm", "average_decay"} - {*self.base.defaults}
        for key in (key for group in self.param_groups for key in own & group.keys()):
            raise ValueError(
                f"{key} cannot be set in a parameter group, because a rule treats all parameters "
                "as one vector. Pass it to create_optimizer, and use scale_rho for a schedule."
            )

    def _share_base_state(self) -> None:
        # Schedulers and `add_param_group` act on this object and must reach the base optimizer.
        self.param_groups, self.state = self.base.param_groups, self.base.state

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def _follow_rule(self, loss: Closure | Iterable[Closure | MicroBatch]) -> Tensor:
        space, rule = self._current_space(), self.active_rule
        new = (
            partial(Probe, loss)
            if callable(loss)
            else partial(AccumulatingProbe, loss, self.communicator)
        )
        probe = new(
            self.model,
            space,
            self._memory,
            self._rho_scale,
            replay_random=not rule.fresh_batches,
            step=self.tally.rule_steps,
            task=self.task,
            base=self.base if rule.follows_momentum else None,
        )
        succeeded = False
        try:
            with twice_differentiable() if rule.passes.hessian_products else nullcontext():
                direction = rule.search(probe)
            if probe.loss is None:
                raise RuntimeError(f"{type(rule).__name__} never evaluated the loss.")
            succeeded = True
        finally:
            probe.restore(succeeded)
        # The gradients become views of the direction, so it must not be a vector that is kept.
        kept = any(shares_memory(direction, value) for value in self._memory.values())
        parts = space.split(direction.detach().to(space.dtype, copy=kept))
        keep(self._memory, probe.updates)
        followed = not isinstance(rule, Plain)
        idle = followed and probe.is_plain(direction)
        self.tally = self.tally.plus((followed, probe.gradients, probe.hessian_products, idle))
        for p, part, reached in zip(space.parameters, parts, probe.reached, strict=True):
            p.grad = part.to(p.dtype) if reached else None
        return probe.loss

    def _current_space(
        self, packed: tuple[Parts, dict[str, Value]] | None = None
    ) -> ParameterSpace:
        """Return the trainable parameters, moving stored vectors over if they have changed."""
        trainable = {i: p for i, p in enumerate(self._parameters()) if p.requires_grad}
        layout = [(i, p.device, p.dtype) for i, p in trainable.items()]
        if self._space is None or layout != self._layout:
            vectors, others = packed or self._packed_memory()
            self._space, self._layout = ParameterSpace(trainable.values()), layout
            self._rho_scale = _scale_on(self._space.device, self._rho_scale)
            self._memory = unpack(vectors, others, self._space, list(trainable))
        return self._space

    def _packed_memory(self) -> tuple[Parts, dict[str, Value]]:
        if self._space is None:
            return {}, {}
        return pack(self._memory, self._space, [index for index, _, _ in self._layout])


def create_optimizer(
    name: str,
    model: nn.Module,
    params: Iterable[Tensor] | Iterable[dict[str, Any]] | None = None,
    base: str = "sgd",
    **options: Any,
) -> RuleOptimizer:
    """Build the optimizer `name` for `params` (default: all of the model's).

    Options that are not the rule's go to the base optimizer, with torch's defaults. `model` is
    needed for its buffers, which must follow one pass of each step only. With `average_decay`,
    `optimizer.average.model` is a running average of the model. `clip_norm` shortens each step's
    direction to at most that length, before momentum and weight decay act.
    """
    _require_known("optimizer", name, RULES)
    _require_known("base optimizer", base, BASES)
    if name in BASES and base not in ("sgd", name):
        raise ValueError(f"{name!r} is itself a base optimizer and cannot run over {base!r}.")
    rule_type, base_type = RULES[name], BASES.get(name, BASES[base])
    known = [*rule_type.model_fields, *base_arguments(name if name in BASES else base)]
    known += ["average_decay", "clip_norm"]
    for key in options:
        _require_known(f"option of {name}", key, known)
    rule = rule_type(**{k: options.pop(k) for k in rule_type.model_fields if k in options})
    chosen = model.parameters() if params is None else params
    average = None
    if (decay := options.pop("average_decay", None)) is not None:
        source = model.module if isinstance(model, DistributedDataParallel) else model
        average = WeightAverage(copy.deepcopy(source).requires_grad_(False), source, decay)
    if (clip_norm := options.pop("clip_norm", None)) is not None and not clip_norm > 0:
        raise ValueError(f"clip_norm must be above 0, not {clip_norm}.")
    optimizer = RuleOptimizer(rule, model, base_type(chosen, **options), average)
    optimizer.clip_norm = clip_norm
    return optimizer


def _scale_on(device: torch.device, scale: Tensor) -> Tensor:
    """Apple's GPUs have no float64."""
    return scale.to(device, torch.float32 if device.type == "mps" else torch.float64)


def _require_known(kind: str, name: str, known: Iterable[str]) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]
        raise ValueError(f"Unknown {kind}: {name!r}. Did you mean {nearest!r}?")
