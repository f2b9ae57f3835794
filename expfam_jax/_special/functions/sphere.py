"""Angles and directions, with differences that keep their digits."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._special.functions.elementary import is_double, polynomial

# 2π in parts. The first three are so short that their small multiples are exact in float32.
_TURN = (6.28125, 0.0019354820251464844, -1.748558133840561e-07, 1.0253376606378076e-11)


def inner(x: Array, y: Array) -> Array:
    """Over the last axis. A short sum is written out, so that it fuses with its neighbours."""
    products = x * y
    if products.shape[-1] > 4:
        return jnp.sum(products, axis=-1)
    return functools.reduce(jnp.add, jnp.unstack(products, axis=-1))


def normalized(x: Array) -> Array:
    """For vectors whose length is near one."""
    return x / jnp.sqrt(inner(x, x))[..., None]


def polar(x: Array) -> tuple[Array, Array]:
    """The direction and length of any finite vector.

    Zero has no direction, so it is moved a negligible way along the first axis. That keeps the
    first derivatives of anything that is smooth in x.
    """
    top = jax.lax.stop_gradient(jnp.max(abs(x), axis=-1, keepdims=True))
    least = jnp.finfo(x.dtype).tiny ** (1 / 3)
    x = x + jnp.where((top == 0) & (jnp.arange(x.shape[-1]) == 0), least, 0)
    unit = jnp.where(top == 0, least, top)
    length = jnp.sqrt(inner(x / unit, x / unit))
    return x / unit / length[..., None], length * unit[..., 0]


def versine_between(x: Array, y: Array) -> Array:
    """1 − cos of the angle between vectors whose lengths are near one, but need not be equal."""
    step, xx, yy = x - y, inner(x, x), inner(y, y)
    lengths = jnp.sqrt(xx * yy)
    across = inner(step, step) - inner(step, x + y) ** 2 / (xx + yy + 2 * lengths)
    return jnp.where(across < 0, 0, across) / (2 * lengths)


def angle_difference(x: Array, y: Array | float) -> Array:
    """x − y in [−π, π]. Whole turns come off the larger angle first, which is exact."""
    turns = jnp.round((x - y) * (0.5 / math.pi))
    off_x = jnp.where(abs(x) > jnp.abs(y), turns, 0)
    for part in _TURN[:2]:
        x, y = x - off_x * part, y + (turns - off_x) * part
    angle = (x - y) - turns * _TURN[2] - turns * _TURN[3]
    # Rounding can leave it just outside; and an angle that is coarser than a turn, anywhere.
    pi = np.nextafter(angle.dtype.type(math.pi), 0)
    bounded = jax.lax.stop_gradient(jnp.clip(angle, -pi, pi))
    return jnp.where(abs(angle) <= pi, angle, bounded + (angle - jax.lax.stop_gradient(angle)))


def versine(angle: Array) -> Array:
    """1 − cos(angle) on [−π, π], by the series of the half angle's sine, which vectorises."""
    terms = range(11 if is_double(angle) else 7)
    half = angle / 2
    sine = half * polynomial([(-1) ** n / math.factorial(2 * n + 1) for n in terms], half * half)
    return 2 * sine * sine
