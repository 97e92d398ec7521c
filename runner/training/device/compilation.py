"""Deciding whether a phase uses compiled kernels: C++ on the CPU, `torch.compile` on a GPU."""

from functools import cache

import torch
from torch import nn

from ....convs.kernels import Kernels, choose_kernels
from ....convs.kernels.cpu.check import check_cpu_kernels
from ....convs.layers import Norm
from ....optimizers import Rule
from ....utils.data.image_files import InputFormat
from ....utils.errors import first_line
from ....utils.logs import log
from ..plan import PlannedPhase

#: Pixels × gradient passes × BatchNorm layers from which compiling repays itself.
_WORTHWHILE = {"cpu": 1e8, "cuda": 2e11}


def phase_pixel_passes(plan: PlannedPhase, rule: Rule, input_format: InputFormat) -> int:
    """Count the pixels that a phase takes gradients of."""
    batch = min(plan.schedule.batch_size, plan.images)
    passes = plan.passes_before(plan.steps, rule.passes).cost
    return round(passes * batch * input_format.height * input_format.width)


def should_compile(
    setting: bool | str, model: nn.Module, pixel_passes: int, device: torch.device
) -> bool:
    """Decide from the phase alone, so that a resumed or shared phase rounds as an unbroken one."""
    # The CPU's kernels serve frozen layers too.
    layers = sum(
        isinstance(module, Norm) and (module.training or device.type == "cpu")
        for module in model.modules()
    )
    if not layers or setting is False or device.type not in _WORTHWHILE:
        return False
    wanted = setting is True or layers * pixel_passes >= _WORTHWHILE[device.type]
    return wanted and compiler_works(device)


def quickly_built_kernels(
    setting: bool | str, model: nn.Module, pixel_passes: int, device: torch.device
) -> Kernels:
    """Choose for work that is over in a minute, which is how long a GPU takes to compile."""
    compiled = device.type == "cpu" and should_compile(setting, model, pixel_passes, device)
    return choose_kernels(compiled, device)


@cache
def compiler_works(device: torch.device) -> bool:
    try:
        if device.type == "cpu":
            check_cpu_kernels()
        else:
            log.info("Compiling BatchNorm: about a minute the first time, cached afterwards.")
            torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:  # Each backend has its own exceptions.
        reason = first_line(error)
        log.warning("Compiling does not work here, so the run goes on without it (%s).", reason)
        return False
    return True
