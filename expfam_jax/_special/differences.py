"""Differences of nearly equal quantities, computed without forming the quantities.

Each `where` also feeds its unused branch a harmless argument, or a gradient would be NaN.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array


def is_double(x: Array) -> bool:
    return x.dtype.itemsize == 8


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Σ coefficients[i] xⁱ, unrolled so that it fuses with its neighbours."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def log_ratio(x: Array, y: Array) -> Array:
    """log(x / y) for positive x and y, also where the ratio is out of range."""
    rough = jnp.log(x) - jnp.log(y)
    # The two logarithms give the better derivative, and the ratio the better value.
    return rough + jax.lax.stop_gradient(jnp.where(abs(rough) < 40, jnp.log(x / y) - rough, 0))


def log1p_gap(u: Array) -> Array:
    """u − log(1 + u) for |u| ≤ 1/2, from the series of log(1 + u) = 2 atanh(u / (2 + u))."""
    s = u / (2 + u)
    odd = [2 / (2 * n + 3) for n in range(17 if is_double(u) else 8)]
    return s * (u - s * s * polynomial(odd, s * s))


def expm1_gap(d: Array) -> Array:
    """exp(d) − 1 − d for |d| ≤ 1."""
    taylor = [1 / math.factorial(n + 2) for n in range(18 if is_double(d) else 10)]
    return d * d * polynomial(taylor, d)


def ratio_gap(excess: Array, log: Array) -> Array:
    """r − 1 − log r, given both r − 1 and log r."""
    near = abs(excess) < 0.5
    return jnp.where(near, log1p_gap(jnp.where(near, excess, 0)), excess - log)


def itakura_saito(x: Array, y: Array) -> Array:
    """x/y − 1 − log(x/y), the Bregman divergence of −log."""
    return ratio_gap((x - y) / y, log_ratio(x, y))


def deviance(x: Array, y: Array, y_minus_x: Array) -> Array:
    """x log(x/y) − x + y for positive x and y, the Bregman divergence of x log x."""
    near = abs(y_minus_x) < 0.5 * x
    series = x * log1p_gap(jnp.where(near, y_minus_x, 0) / jnp.where(near, x, 1))
    return jnp.where(near, series, y_minus_x + x * log_ratio(x, y))


def exact_difference(x: Array, y: Array) -> tuple[Array, Array]:
    """x − y as it rounds, and what the rounding lost (Knuth's two-sum)."""
    # Where an argument is a constant, the compiler would simplify the loss to zero.
    a, b = jax.lax.optimization_barrier(jax.lax.stop_gradient((x, y)))
    rounded = a - b
    b_part = a - rounded
    return x - y, (a - (rounded + b_part)) + (b_part - b)


def product_difference(a: Array, b: Array, c: Array, d: Array) -> Array:
    """ab − cd, with twelve more bits than the dtype has (26 in float64)."""
    (a1, a0), (b1, b0), (c1, c0), (d1, d0) = map(_halves, (a, b, c, d))
    # These products are exact, so a fused multiply-add changes nothing.
    middle = (a1 * b0 - c1 * d0) + (a0 * b1 - c0 * d1)
    high = (a1 * b1 - c1 * d1) + middle
    return high + ((a0 - c0) * b0 + c0 * (b0 - d0))  # exactly zero for equal factors


def _halves(x: Array) -> tuple[Array, Array]:
    """Split the mantissa by a mask, which unlike Dekker's arithmetic a compiler cannot undo."""
    integer, dropped = (jnp.int64, 27) if is_double(x) else (jnp.int32, 12)
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x), integer)
    high = jax.lax.bitcast_convert_type(bits & -(1 << dropped), x.dtype)
    return high, x - high
