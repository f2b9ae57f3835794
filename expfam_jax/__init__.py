"""Exponential families, maximum entropy and kernels in JAX."""

from expfam_jax import families, kernels, maxent, models, optimize
from expfam_jax._core.errors import ConvergenceError, InfeasibleError, PrecisionWarning, Status

__all__ = [
    "ConvergenceError",
    "InfeasibleError",
    "PrecisionWarning",
    "Status",
    "families",
    "kernels",
    "maxent",
    "models",
    "optimize",
]
