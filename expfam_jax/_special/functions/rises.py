"""Rises of log Γ, as from a prior to its posterior, with their large terms cancelled on paper.

All rest on log Γ(x) = x log x − x + G(x), where G grows only like log x.
"""

import jax.numpy as jnp
from jax import Array

from expfam_jax._special.functions.elementary import log1p, log_ratio
from expfam_jax._special.functions.gamma import stirling_remainder
from expfam_jax._special.functions.logistic import quotient


def log_growth(a: Array, b: Array) -> Array:
    """log((a + b) / a), for a > 0 and b ≥ 0 of any sizes."""
    small = b < a
    return jnp.where(small, log1p(quotient(jnp.where(small, b, 0), a)), log_ratio(a + b, a))


def small_rise(a: Array, b: Array) -> Array:
    """G(a + b) − G(a)."""
    return (stirling_remainder(a + b) - stirling_remainder(a)) - 0.5 * log_growth(a, b)


def scaled_rise(a: Array, b: Array) -> Array:
    """log Γ(a + b) − log Γ(a) − b log(a + b)."""
    return a * log_growth(a, b) - b + small_rise(a, b)


def log_gamma_moment(shape: Array, rate: Array, power: Array, decay: Array) -> Array:
    """log E[τ^power exp(−decay τ)] for a gamma τ."""
    leading = power * log_ratio(shape + power, rate + decay) - shape * log_growth(rate, decay)
    return leading + scaled_rise(shape, power)
