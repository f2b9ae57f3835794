"""The multivariate log-gamma function, log Γ_d(a) = Σⱼ log Γ(a − j/2) + d(d − 1)/4 log π.

What does not cancel at large a is G(a) = log Γ_d(a) − d(a log a − a), and its derivatives.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._special.functions import gamma
from expfam_jax._special.functions.differences import itakura_saito, ratio_gap
from expfam_jax._special.functions.elementary import log1p
from expfam_jax._special.functions.matrices import total


def halves(d: int, like: Array) -> np.ndarray:
    return np.arange(d, dtype=like.dtype) / 2


def log_multigamma(a: Array, d: int) -> Array:
    return total(gamma.lgamma(a[..., None] - halves(d, a))) + d * (d - 1) / 4 * math.log(math.pi)


def multigamma_remainder(a: Array, d: int) -> Array:
    """G(a)."""
    h = halves(d, a)
    b = a[..., None] - h
    u = h / b
    log_a_over_b = log1p(u)
    terms = b * ratio_gap(u, log_a_over_b) + 0.5 * log_a_over_b + gamma.stirling_remainder(b)
    constant = d * gamma.HALF_LOG_TWO_PI + d * (d - 1) / 4 * math.log(math.pi)
    return total(terms) - d * (d + 1) / 4 * jnp.log(a) + constant


def log_det_gap(a: Array, d: int) -> Array:
    """−G′(a), which is log det E[X] − E[log det X] for a Wishart X with 2a degrees of freedom."""
    h = halves(d, a)
    return _gap(a[..., None] - h, h)


def scaled_curvature(a: Array, d: int) -> Array:
    """a² G″(a)."""
    h = halves(d, a)
    return _curvature(a[..., None] - h, h, a[..., None])


def inverse_log_det_gap(gap: Array, d: int) -> Array:
    """The a > (d − 1)/2 with this `log_det_gap`, or NaN if it was not found."""
    h = halves(d, gap)

    # In y = 1/(a − (d − 1)/2) the function is nearly linear or concave, and the start is its
    # tangent at zero, so Newton's steps climb to the root.
    def newton(y: Array, _: None) -> tuple[Array, Array]:
        least = 1 / y[..., None]
        b = least + h[::-1]
        miss = _gap(b, h) - gap
        return y - miss / _curvature(b, h, least), miss

    start = jax.lax.stop_gradient(gap) / (d * (d + 1) / 4)
    y, misses = jax.lax.scan(newton, start, length=5 + 2 * (d - 1).bit_length())
    converged = abs(misses[-1]) <= math.sqrt(jnp.finfo(gap.dtype).eps) * gap
    return jnp.where(converged, 1 / y + (d - 1) / 2, jnp.nan)


def multigamma_divergence(c: Array, a: Array, d: int) -> Array:
    """G(c) − G(a) − G′(a)(c − a), as a sum of terms that are never negative."""
    h = halves(d, a)
    stretch = d * (d - 1) / 4 * itakura_saito(c, a)
    c, a = c[..., None], a[..., None]
    # Beside each shifted gamma's divergence is c times that of two coins, h/c and h/a.
    tails = ratio_gap(h / (c - h) * ((a - c) / a), jnp.log((a - h) / a * (c / (c - h))))
    return stretch + total(gamma.stirling_divergence(c - h, a - h) + (c - h) * tails)


def _gap(b: Array, h: np.ndarray) -> Array:
    return total(gamma.log_minus_digamma(b) + log1p(h / b))


def _curvature(b: Array, h: np.ndarray, unit: Array) -> Array:
    share = unit / b
    leading = share * (0.5 * share + h * unit / (b + h))
    return total(leading + unit * (unit * gamma.stirling_remainder(b, 2)))
