"""Ratios of gamma functions, and what else the powers of a gamma variable need."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._special.functions.differences import log1p_gap
from expfam_jax._special.functions.elementary import is_double, log1p, polynomial
from expfam_jax._special.functions.gamma import HALF_LOG_TWO_PI, lgamma, stirling_remainder
from expfam_jax._special.functions.stirling import BERNOULLI

EULER = float(np.euler_gamma)


def log_density_of_log_gamma(
    a: Array, log_a: Array, y: Array, gap: Array, log_ratio: Array
) -> Array:
    """log(yᵃ exp(−y) / Γ(a)), the density of the logarithm of a standard gamma variable.

    `log_ratio` is log(y/a), and `gap` is y/a − 1, which is read only where `is_central`.
    """
    central = is_central(log_ratio)
    deviance = jnp.where(central, a * log1p_gap(gap), y - a - a * log_ratio)
    return 0.5 * log_a - HALF_LOG_TWO_PI - stirling_remainder(a) - deviance


def is_central(log_ratio: Array) -> Array:
    return abs(log_ratio) < 0.4


def log_half_step(a: Array) -> Array:
    """log(Γ(a + ½) / (Γ(a) √a)), which tends to −1/(8a), as a sum of terms of one sign."""
    shift, terms = (10, 8) if is_double(a) else (4, 4)
    excess = jnp.zeros_like(a)
    for j in range(shift):
        step = 0.25 / (a + j) / (a + (j + 1))
        excess += step + step * excess
    orders = zip(range(1, 2 * terms, 2), BERNOULLI, strict=False)
    odd = [(2.0**-n - 2) * top / (bottom * n * (n + 1)) for n, (top, bottom) in orders]
    inverse = 1 / (a + shift)
    return inverse * polynomial(odd, inverse * inverse) - 0.5 * log1p(excess)


def lgamma_gap(u: Array) -> Array:
    """log Γ(2 + u) less its tangent (1 − γ)u at u = 0, for u ≥ −1."""
    from scipy import special  # late, since it is slow to import

    near = abs(u) < 0.5
    small = jnp.where(near, u, 0)
    taylor = [(-1) ** n * float(special.zetac(n)) / n for n in range(2, 25 if is_double(u) else 13)]
    series = small * small * polynomial(taylor, small)
    return jnp.where(near, series, lgamma(2 + u) - (1 - EULER) * u)


def inverse_digamma(y: Array) -> Array:
    """The x > 0 with digamma(x) = y."""
    rough = jax.lax.stop_gradient(y)
    start = jnp.where(rough > -2.22, jnp.exp(rough) + 0.5, -1 / (rough + EULER))

    def newton(_: int, x: Array) -> Array:
        # With digamma(x) = digamma(x + 1) − 1/x, the slope does not overflow at small x.
        residual = x * (lgamma(x + 1, 1) - y) - 1
        return x - x * (residual / (1 + x * (x * lgamma(x + 1, 2))))

    # Newton's steps converge in the derivatives too, so the start needs none.
    return jax.lax.fori_loop(0, 6 if is_double(y) else 5, newton, start)
