"""Sharpness-aware optimizers for any training loop. They import nothing else from the project."""

from . import (
    asam,
    cflat,
    cflat_plus,
    entropy,
    flad,
    fsam,
    gam,
    gam_accelerated,
    gsam,
    looksam,
    msam,
    sam,
)
from .accumulation import MicroBatch
from .averaging import WeightAverage, refresh_statistics
from .bases import BASES, USUAL_BASES
from .graph import NoSecondDerivative
from .hessian import Derivatives, twice_differentiable
from .optimizer import RuleOptimizer, create_optimizer
from .probe import BufferCopy, Probe
from .rule import RULES, Passes, Rule, register_base_optimizer, register_optimizer
from .vectors import ParameterSpace, norm, orthogonal, unit
