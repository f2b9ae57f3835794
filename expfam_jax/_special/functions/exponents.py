"""Logarithms and exponentials of positive normal numbers that keep their digits and range."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.xla import reinterpret
from expfam_jax._special.functions.differences import expm1_gap
from expfam_jax._special.functions.elementary import atanh_series, exponent_of, is_double

LOG_TWO = math.log(2)
_LOG_TWO_HIGH, _LOG_TWO_LOW = 0.693145751953125, 1.4286068203094173e-06  # 15 bits, and the rest


@jax.custom_jvp
def split_log(x: Array) -> tuple[Array, Array]:
    """log x as high + low, with |low| < 0.4. Small multiples of the highs add without rounding."""
    power, rest = _power_and_rest(x)
    return power * _LOG_TWO_HIGH, power * _LOG_TWO_LOW + rest


split_log.defjvps(lambda t, parts, x: (jnp.zeros_like(parts[0]), t / x))


@jax.custom_jvp
def log_positive(x: Array) -> Array:
    """log x, which is meaningless at 0, ∞ and NaN. XLA's spends a third of its time on those."""
    power, rest = _power_and_rest(x)
    return power * LOG_TWO + rest


log_positive.defjvps(lambda t, _, x: t / x)


def _power_and_rest(x: Array) -> tuple[Array, Array]:
    """e and log(x / 2ᵉ), for the nearest power of two."""
    limits, integer = jnp.finfo(x.dtype), np.int64 if is_double(x) else np.int32
    bits = reinterpret(x, integer)
    moved = (bits - np.array(math.sqrt(0.5), x.dtype).view(integer)) & -(1 << limits.nmant)
    mantissa = jax.lax.bitcast_convert_type(bits - moved, x.dtype)
    s = (mantissa - 1) / (mantissa + 1)
    return exponent_of(moved).astype(x.dtype), s * atanh_series(s, 10 if is_double(x) else 5)


def scaled_exp(scale: Array, power: Array) -> Array:
    """scale·exp(power), held within the positive normal numbers so that a draw stays supported."""
    info = jnp.finfo(power.dtype)

    def product(power: Array) -> Array:
        third = jnp.exp(power * (1 / 3))  # exp(power) may leave the range where the result does not
        return scale * third * third * third

    rough = jax.lax.stop_gradient(product(power))
    inside = (rough > info.tiny) & (rough < info.max)
    near = abs(power) < 0.5
    close = scale + scale * jnp.expm1(jnp.where(near, power, 0))
    value = jnp.where(near, close, product(jnp.where(inside, power, 0)))
    return jnp.where(inside, value, jnp.clip(rough, info.tiny, info.max))


def exp_gap(d: Array) -> Array:
    """`expm1_gap` for any d."""
    near = abs(d) < 1
    return jnp.where(near, expm1_gap(jnp.where(near, d, 0)), jnp.exp(d) - 1 - d)
