"""The Poisson mass function and entropy at any rate."""

import functools
import math
from fractions import Fraction

import jax.numpy as jnp
from jax import Array

from expfam_jax._special.functions.differences import deviance
from expfam_jax._special.functions.elementary import is_double, polynomial
from expfam_jax._special.functions.gamma import HALF_LOG_TWO_PI, stirling_remainder


def poisson_log_mass(count: Array, rate: Array, rate_minus_count: Array) -> Array:
    """The difference is an argument because a caller may know it better than the count."""
    some = count > 0
    n = jnp.where(some, count, 1)
    peak = -0.5 * jnp.log(n) - HALF_LOG_TWO_PI - stirling_remainder(n, 0, True)
    return jnp.where(some, peak - deviance(n, rate, rate_minus_count), -rate)


def poisson_entropy(rate: Array) -> Array:
    """By the sum over counts at small rates, and by the asymptotic series at large ones."""
    switch, counts, terms = (32, 100, 16) if is_double(rate) else (10, 40, 7)
    low, high = jnp.where(rate < switch, rate, 1), jnp.where(rate < switch, switch, rate)
    logarithm = jnp.log(rate)
    moments = [math.lgamma(n + 1) * (switch**n / math.factorial(n)) for n in range(counts)]
    summed = low * (1 - logarithm) + jnp.exp(-low) * polynomial(moments, low / switch)
    series = 0.5 * logarithm - polynomial(_entropy_series(terms), 1 / high) / high
    return jnp.where(rate < switch, summed, series + (HALF_LOG_TWO_PI + 0.5))


@functools.cache
def _entropy_series(terms: int) -> list[float]:
    """1/12, 1/24, 19/360, ...: (n − 2)! times the size of the n-th Gregory coefficient."""
    gregory = [Fraction(0)]
    for n in range(1, terms + 2):
        gregory.append(Fraction(1, n + 1) - sum(gregory[j] / (n + 1 - j) for j in range(1, n)))
    return [float(gregory[n] * math.factorial(n - 2)) for n in range(2, terms + 2)]
