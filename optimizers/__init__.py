"""Sharpness-aware optimizers for any training loop. They import nothing else from the project."""

from . import cflat, entropy, flad, gam, gam_accelerated, sam  # noqa: F401 (they register)
from .hessian import Derivatives, twice_differentiable
from .optimizer import BASES, RuleOptimizer, create_optimizer
from .probe import BufferCopy, Probe
from .rule import RULES, Passes, Rule, register_optimizer
from .vectors import ParameterSpace, norm, unit

__all__ = [
    "BASES",
    "RULES",
    "BufferCopy",
    "Derivatives",
    "ParameterSpace",
    "Passes",
    "Probe",
    "Rule",
    "RuleOptimizer",
    "create_optimizer",
    "norm",
    "register_optimizer",
    "twice_differentiable",
    "unit",
]
