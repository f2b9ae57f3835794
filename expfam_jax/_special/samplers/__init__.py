"""Exact samplers, in the regimes too in which those of `jax.random` are not, and faster."""

from expfam_jax._special.samplers.bits import exponential, normal, uniform
from expfam_jax._special.samplers.scalar import (
    binomial,
    gamma_boost,
    gamma_factors,
    poisson,
    raised_gamma,
    scaled_draw,
    with_log_slope,
)
