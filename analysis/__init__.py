"""Flatness measures for any model and loss. They load on first use, since a report needs none."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .landscape import filter_normalised_direction, loss_landscape, principal_plane
    from .noise import noise_trace, noise_trace_along
    from .objective import Objective
    from .sharpness_measures import sharpness
    from .spectrum import hessian_trace, spectral_density, top_eigenpairs

_HOMES = {
    **dict.fromkeys(
        ("filter_normalised_direction", "loss_landscape", "principal_plane"), "landscape"
    ),
    **dict.fromkeys(("noise_trace", "noise_trace_along"), "noise"),
    **dict.fromkeys(("hessian_trace", "spectral_density", "top_eigenpairs"), "spectrum"),
    "Objective": "objective",
    "sharpness": "sharpness_measures",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES.values():
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(__getattr__(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
