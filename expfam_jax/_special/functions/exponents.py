"""Logarithms and exponentials of positive normal numbers that keep their digits and range."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.xla import reinterpret
from expfam_jax._special.functions.differences import expm1_gap
from expfam_jax._special.functions.elementary import atanh_series, is_double

LOG_TWO = math.log(2)
_LOG_TWO_HIGH, _LOG_TWO_LOW = 0.693145751953125, 1.4286068203094173e-06  # 15 bits, and the rest


@jax.custom_jvp
def split_log(x: Array) -> tuple[Array, Array]:
    """log x as high + low, with |low| < 0.4. Small multiples of the highs add without rounding."""
    width, integer = jnp.finfo(x.dtype).nmant, jnp.int64 if is_double(x) else jnp.int32
    bits = reinterpret(x, integer)
    exponent = (bits - np.array(math.sqrt(0.5), x.dtype).view(integer)) >> width
    mantissa = jax.lax.bitcast_convert_type(bits - (exponent << width), x.dtype)
    power = exponent.astype(jnp.int32).astype(x.dtype)
    s = (mantissa - 1) / (mantissa + 1)
    low = power * _LOG_TWO_LOW + s * atanh_series(s, 10 if is_double(x) else 5)
    return power * _LOG_TWO_HIGH, low


split_log.defjvps(lambda t, parts, x: (jnp.zeros_like(parts[0]), t / x))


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
