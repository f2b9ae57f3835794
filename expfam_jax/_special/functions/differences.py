"""Differences of nearly equal quantities, computed without forming the quantities.

Each `where` also feeds its unused branch a harmless argument, or a gradient would be NaN.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.xla import opaque, reinterpret
from expfam_jax._special.functions import elementary
from expfam_jax._special.functions.elementary import alike, is_double, log_ratio


def log1p_gap(u: Array) -> Array:
    """u − log(1 + u) for |u| ≤ 1/2, from the series of log(1 + u) = 2 atanh(u / (2 + u))."""
    s = u / (2 + u)
    return s * (u - s * s * elementary.atanh_series(s, 17 if is_double(u) else 8, 1))


def expm1_gap(d: Array, *, half: bool = False) -> Array:
    """exp(d) − 1 − d for |d| ≤ 1. `half` promises that |d| ≤ 1/2, and saves terms."""
    double, single = (13, 7) if half else (18, 10)
    taylor = [1 / math.factorial(n + 2) for n in range(double if is_double(d) else single)]
    return d * d * elementary.polynomial(taylor, d)


def ratio_gap(excess: Array, log: Array) -> Array:
    """r − 1 − log r, given both r − 1 and log r."""
    near = abs(excess) < 0.5
    return jnp.where(near, log1p_gap(jnp.where(near, excess, 0)), excess - log)


def itakura_saito(x: Array, y: Array, step: Array | None = None, *, valid: bool = False) -> Array:
    """x/y − 1 − log(x/y), the Bregman divergence of −log. `step` is x − y, if known better.

    `valid` promises that x and y are positive normal numbers, and that there is no better `step`.
    """
    return _itakura_saito(valid, *alike(x, y, x - y if step is None else step))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@compiled(static_argnums=0)
def _itakura_saito(valid: bool, x: Array, y: Array, step: Array) -> Array:
    ratio, excess = elementary.split_ratio(x, y, None if valid else step, valid=valid), step / y
    far = jnp.where(not valid and excess == jnp.inf, excess, excess - ratio.value)
    return jnp.where(ratio.near, ratio.s * excess - ratio.tail, far)


@_itakura_saito.defjvp
def _itakura_saito_jvp(
    valid: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    (x, y, step), (dx, dy, dstep) = primals, tangents
    near, excess = abs(step) < 0.5 * y, step / y
    # Where x and y move together, only the step knows by how much they part.
    change = jnp.where(near, dstep, dx) / x - dy * (jnp.where(near, step / x, 1) / y)
    return _itakura_saito(valid, x, y, step), excess * change


def deviance(x: Array, y: Array, y_minus_x: Array, *, valid: bool = False) -> Array:
    """x log(x/y) − x + y, the Bregman divergence of x log x. `valid` is as in `itakura_saito`."""
    return _deviance(valid, *alike(x, y, y_minus_x))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@compiled(static_argnums=0)
def _deviance(valid: bool, x: Array, y: Array, rise: Array) -> Array:
    ratio = elementary.split_ratio(x, y, None if valid else -rise, valid=valid)
    return jnp.where(ratio.near, x * ratio.tail - rise * ratio.s, rise + x * ratio.value)


@_deviance.defjvp
def _deviance_jvp(
    valid: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    (x, y, rise), (dx, dy, drise) = primals, tangents
    near = abs(rise) < 0.5 * y
    in_x = jnp.where(near, -log1p_gap(jnp.where(near, -rise, 0) / y), log_ratio(x, y))
    return _deviance(valid, x, y, rise), in_x * dx + rise / y * jnp.where(near, drise, dy)


def exact_difference(x: Array, y: Array) -> tuple[Array, Array]:
    """x − y as it rounds, and what the rounding lost (Knuth's two-sum)."""
    a, b = opaque(jax.lax.stop_gradient((x, y)))
    rounded = a - b
    b_part = a - rounded
    return x - y, (a - (rounded + b_part)) + (b_part - b)


def product_difference(a: Array, b: Array, c: Array, d: Array | float) -> Array:
    """ab − cd, with twelve more bits than the dtype has (26 in float64)."""
    return _product_difference(*alike(a, b, c, d))


@jax.custom_jvp
@compiled
def _product_difference(a: Array, b: Array, c: Array, d: Array) -> Array:
    (a1, a0), (b1, b0), (c1, c0), (d1, d0) = map(_halves, (a, b, c, d))
    # All products but those of two low halves are exact, so a fused multiply-add changes nothing.
    middle = (a1 * b0 - c1 * d0) + (a0 * b1 - c0 * d1)
    total = ((a1 * b1 - c1 * d1) + middle) + (a0 * b0 - c0 * d0)
    return jnp.where(((a == c) & (b == d)) | ((a == d) & (b == c)), 0, total)


_product_difference.defjvps(
    lambda t, _, a, b, c, d: t * b,
    lambda t, _, a, b, c, d: t * a,
    lambda t, _, a, b, c, d: -t * d,
    lambda t, _, a, b, c, d: -t * c,
)


def unit_of(x: Array) -> Array:
    """The power of two that brings a positive x near one, without rounding what it multiplies."""
    limits, integer = np.finfo(x.dtype), np.int64 if is_double(x) else np.int32
    power, one = reinterpret(x, integer) & -(1 << limits.nmant), np.ones((), x.dtype).view(integer)
    return jnp.maximum(jax.lax.bitcast_convert_type(one - power + one, x.dtype), limits.tiny)


def product_gap(a: Array, b: Array, c: Array, d: Array) -> Array:
    """r − 1 − log r at r = ab / cd, where rounding the products would swamp r − 1.

    b and d may be of any size, as they are first scaled by a power of two.
    """
    limits = np.finfo(b.dtype)
    integer = np.int64 if is_double(b) else np.int32
    high, low = (reinterpret(v, integer) for v in (b, d))
    middle = ((high >> 1) + (low >> 1)) & -(1 << limits.nmant)
    one = np.ones((), b.dtype).view(integer)
    unit = jnp.maximum(jax.lax.bitcast_convert_type(one - middle + one, b.dtype), limits.tiny)
    b, d = b * unit, d * unit
    return itakura_saito(a * b, c * d, product_difference(a, b, c, d))


def _halves(x: Array) -> tuple[Array, Array]:
    """Split the mantissa by a mask, which unlike Dekker's arithmetic a compiler cannot undo."""
    integer, dropped = (jnp.int64, 27) if is_double(x) else (jnp.int32, 12)
    bits = reinterpret(x, integer)
    high = jax.lax.bitcast_convert_type(bits & -(1 << dropped), x.dtype)
    return high, x - high
