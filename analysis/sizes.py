"""What a learner costs to store, and to ask."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ..convs.kernels import NATIVE, use_kernels
from ..convs.shared import SharedBackbone
from ..models.core.base import Learner
from ..models.core.phase import Fit, Phase
from ..models.core.state import begin_task, learner_state
from ..utils.data import Task
from ..utils.data.image_files import InputFormat
from ..utils.errors import InputError
from ..utils.logs import log
from ..utils.seeding import private_randomness

#: As in Zhou et al. (ICLR 2023), a parameter takes four bytes, and a colour of a pixel one.
PARAMETER_BYTES = 4


def image_bytes(input_format: InputFormat) -> int:
    return input_format.height * input_format.width * input_format.channels


def count_parameters(*modules: nn.Module) -> int:
    """Count each parameter once, with the frozen weights that no module of a learner owns."""
    parts = [part for module in modules for part in module.modules()]
    shared = [part.outline for part in parts if isinstance(part, SharedBackbone)]
    own = {parameter for module in (*modules, *shared[:1]) for parameter in module.parameters()}
    return sum(parameter.numel() for parameter in own)


def affordable_images(
    budget: int, new: Learner, tasks: Sequence[Task], input_format: InputFormat
) -> int:
    """Return ⌊(budget − 4·P)/b⌋, where the `new` learner's backbones grow to P parameters."""
    with private_randomness(cpu := torch.device("cpu")):
        for task in tasks:
            begin_task(new, task, cpu)
    spent = PARAMETER_BYTES * count_parameters(*new.kept_backbones())
    if (images := (budget - spent) // image_bytes(input_format)) < 1:
        raise InputError(f"memory_bytes: the backbones alone take {spent:,}, so no image fits.")
    return images


def sizes(
    learner: Learner, phases: Iterable[Phase | Fit], kept_images: int, input_format: InputFormat
) -> dict[str, int | None]:
    trained = {p for phase in phases if isinstance(phase, Phase) for p in phase.parameters()}
    try:
        flops: int | None = prediction_flops(learner, input_format)
    except Exception as error:  # A user's network may not bear this, and the run must go on.
        log.debug("The operations of a prediction could not be counted: %r", error)
        flops = None
    return {
        "parameters": count_parameters(learner.network),
        "trainable_parameters": sum(parameter.numel() for parameter in trained),
        "exemplar_bytes": kept_images * image_bytes(input_format),
        "state_bytes": _state_bytes(learner),
        "prediction_flops": flops,
    }


def checkpoint_bytes(learner: Learner) -> int:
    distinct = {tensor.data_ptr(): tensor for tensor in _tensors(learner_state(learner))}
    return sum(tensor.nbytes for tensor in distinct.values())


def _state_bytes(learner: Learner) -> int:
    """Leave out the network's parameters, and the teacher, which the next task copies anew."""
    modules = (module for name, module in learner.named_children() if name != "teacher")
    held = {t for m in modules for t in (*m.parameters(), *m.buffers())}
    held |= {*learner.parameters(recurse=False), *learner.buffers(recurse=False)}
    own = held - {*learner.network.parameters()}
    return sum(t.nbytes for t in (*own, *_tensors(learner_state(learner)["attributes"])))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def prediction_flops(learner: Learner, input_format: InputFormat) -> int:
    """Count what one more image adds to a batch, so that work on the weights alone drops out."""

    def flops(count: int) -> int:
        shape = count, input_format.channels, input_format.height, input_format.width
        # The counter knows neither our compiled kernels nor the CPU's fused attention.
        counter = FlopCounterMode(display=False)
        with use_kernels(NATIVE), sdpa_kernel(SDPBackend.MATH), torch.no_grad(), counter:
            learner.network.eval()(torch.zeros(shape, device=learner.device))
        return int(counter.get_total_flops())

    return flops(2) - flops(1)
