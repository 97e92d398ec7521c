"""Noticing parameters that do not learn as their learner's code suggests."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ...models.core.base import Learner
from ...models.core.freezing import is_frozen
from ...models.core.phase import Fit, Phase
from ...optimizers.graph import graph_nodes
from ...utils.data.listing import some
from ...utils.data.samples import Batch
from ...utils.errors import InputError
from ...utils.logs import log


def untrained(learner: Learner, phases: Sequence[Phase | Fit]) -> dict[Tensor, str]:
    """Name what could have a gradient, but lies neither in the network nor in a phase's model."""
    models = [learner.network, *(phase.model for phase in phases if isinstance(phase, Phase))]
    covered = {parameter for model in models for parameter in model.parameters()}
    names: dict[Tensor, str] = {
        parameter: name
        for name, parameter in learner.named_parameters()
        if parameter not in covered and not is_frozen(parameter)
    }
    for name, value in vars(learner).items():
        for tensor in value if isinstance(value, list) else [value]:
            if isinstance(tensor, Tensor) and tensor.requires_grad and tensor.is_leaf:
                names[tensor] = name
    return names


def used_by_loss(phase: Phase, batch: Batch, names: dict[Tensor, str]) -> tuple[Tensor, list[str]]:
    """Return the phase's loss, and the names of those tensors that it depends on."""
    flags = {tensor: tensor.requires_grad for tensor in names}
    for tensor in names:
        tensor.requires_grad_()
    try:
        loss = phase.evaluate(batch)
    finally:
        for tensor, flag in flags.items():
            tensor.requires_grad_(flag)
    nodes = graph_nodes([loss] if isinstance(loss, Tensor) else [])
    leaves = [getattr(node, "variable", None) for node in nodes]
    return loss, sorted({names[leaf] for leaf in leaves if leaf in names})


def describe_untrained(names: list[str]) -> str:
    return (
        f"the loss depends on {some(names)}, which no phase of this task trains. Put it into the "
        "phase's model, or freeze it with requires_grad_(False) in before_task or grow."
    )


def warning_of_untrained(phase: Phase, learner: Learner, phases: Sequence[Phase | Fit]) -> Phase:
    """Return the phase, with a loss whose first call looks for `untrained` parameters."""
    names = untrained(learner, phases)

    def loss(batch: Batch) -> Tensor:
        if not names:
            return phase.evaluate(batch)
        value, used = used_by_loss(phase, batch, names)
        names.clear()
        if used:
            log.warning("In phase %s, %s", phase.name, describe_untrained(used))
        return value

    return replace(phase, loss=loss) if names and phase.loss else phase


def require_unchanged_flags(learner: Learner, phases: Sequence[Phase | Fit]) -> None:
    """Refuse freezing after a task, which the next phase and a checkpoint would both undo."""
    trained = [phase for phase in phases if isinstance(phase, Phase)]
    if trained and not all(parameter.requires_grad for parameter in trained[-1].parameters()):
        raise InputError(
            f"{type(learner).__name__} froze parameters outside before_task and grow, where a "
            "resumed run would not. Call requires_grad_(False) in one of those two."
        )
