"""Deciding whether a phase uses the compiled BatchNorm kernels."""

import logging
from functools import cache

import torch
from torch import nn

from ..convs.layers import Norm

log = logging.getLogger("flad")
#: Pixels × gradient passes × BatchNorm layers from which compiling repays itself.
_WORTHWHILE = {"cpu": 5e9, "cuda": 2e11}


def should_compile(
    setting: bool | str, model: nn.Module, pixel_passes: int, device: torch.device
) -> bool:
    """Decide from the phase alone, so that a resumed or shared phase rounds as an unbroken one."""
    layers = sum(isinstance(module, Norm) and module.training for module in model.modules())
    if not layers or setting is False or device.type not in _WORTHWHILE:
        return False
    wanted = setting is True or layers * pixel_passes >= _WORTHWHILE[device.type]
    return wanted and compiler_works(device)


@cache
def compiler_works(device: torch.device) -> bool:
    log.info("Compiling the BatchNorm kernels: about a minute the first time, cached afterwards.")
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:  # Each backend has its own exceptions.
        reason = str(error).strip().splitlines()[0]
        log.warning("torch.compile does not work here, so the run goes on without it (%s).", reason)
        return False
    return True
