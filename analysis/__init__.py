"""Flatness measures for any model and loss."""

from .landscape import filter_normalised_direction, loss_landscape, principal_plane
from .noise import noise_trace, noise_trace_along
from .objective import Objective
from .sharpness import sharpness
from .spectrum import hessian_trace, spectral_density, top_eigenpairs
