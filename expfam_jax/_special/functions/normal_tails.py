"""The logarithms of the normal distribution's two tails, and their inverse."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._special.functions.elementary import is_double, log1p
from expfam_jax._special.functions.gamma import HALF_LOG_TWO_PI

Pair = tuple[Array, Array]


def log_complement(log_p: Array) -> Array:
    """log(1 − p). At p = 1 it is −inf, with a zero gradient."""
    small, sure = log_p < -math.log(2), log_p >= 0
    close = jnp.log(-jnp.expm1(jnp.where(small | sure, -1, log_p)))
    far = log1p(-jnp.exp(jnp.where(small, log_p, -1)))
    return jnp.where(small, far, jnp.where(sure, -jnp.inf, close))


def both_tails(log_tail: Array, is_lower: Array) -> Pair:
    """The lower and the upper tail, from one of them."""
    other = log_complement(log_tail)
    return jnp.where(is_lower, log_tail, other), jnp.where(is_lower, other, log_tail)


def mills(z: Array) -> Pair:
    """R = Q(z) / density(z) for z ≥ −1, and −R′ = 1 − zR. Far out, by Laplace's fraction."""
    far = z > (5 if is_double(z) else 3)
    a, b, rest = jnp.where(far, 0, z), jnp.where(far, z, 5), 0 * z
    close = jax.lax.erfc(a / math.sqrt(2)) * jnp.exp(a * a / 2) * math.sqrt(math.pi / 2)
    for n in range(26 if is_double(z) else 14, 0, -1):
        rest = n / (b + rest)
    ratio = jnp.where(far, 1 / (b + rest), close)
    return ratio, jnp.where(far, rest * ratio, 1 - a * close)


@compiled
def normal_tails(z: Array) -> Pair:
    size = jnp.where(z < 0, -z, z)
    return both_tails(jnp.log(mills(size)[0]) - z * z / 2 - HALF_LOG_TWO_PI, z < 0)


def rough_normal_quantile(lower: Array, upper: Array) -> Array:
    """To within 5e-4, by formula 26.2.23 of Abramowitz and Stegun."""
    t = jnp.sqrt(-2 * jnp.minimum(lower, upper))
    top, bottom = (
        2.515517 / t + 0.802853 + 0.010328 * t,
        1 / t + 1.432788 + t * (0.189269 + 0.001308 * t),
    )
    return jnp.where(lower < upper, -1, 1) * (t - top / bottom)


@compiled
def normal_quantile(lower: Array, upper: Array) -> Array:
    """From the logarithms of both tails."""
    sign = jnp.where(lower < upper, -1, 1)
    goal = jnp.where(lower < upper, lower, upper)

    def newton(_: int, z: Array) -> Array:
        ratio = mills(z)[0]
        return z + ratio * (jnp.log(ratio) - z * z / 2 - HALF_LOG_TWO_PI - goal)

    # Newton's steps converge in the derivatives too, so the start needs none.
    start = abs(jax.lax.stop_gradient(rough_normal_quantile(lower, upper)))
    z = jax.lax.fori_loop(0, 3, newton, start)
    return sign * (z - jax.lax.stop_gradient(z) * (lower == upper))
