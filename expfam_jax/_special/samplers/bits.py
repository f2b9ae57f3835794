"""Uniform, exponential and normal draws that fuse with the arithmetic that uses them.

Each `stream` of one key is independent.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.counts import Shape
from expfam_jax._core.xla import threefry
from expfam_jax._special.functions.elementary import log_sum, polynomial


def _words(key: Array, shape: Shape, stream: int = 0) -> tuple[Array, Array]:
    """Two arrays of 32 random bits."""
    size = math.prod(shape)
    if size >= 2**31:
        raise ValueError(f"`shape` asks for {size:,} numbers at once. Draw under 2³¹ at a time.")
    # JAX's own counters for this key, in `split` and `fold_in`, have a high word of zero.
    return threefry(_seed(key), np.uint32(stream + 1), jax.lax.iota(np.uint32, size).reshape(shape))


def uniform(key: Array, shape: Shape, dtype: Any, stream: int = 0) -> Array:
    """On (0, 1], and fine near zero: JAX's float32 draw cannot give an event rarer than 1e-7."""
    return _fraction(*_words(key, shape, stream), dtype)


def uniform_pair(key: Array, shape: Shape, dtype: Any) -> tuple[Array, Array]:
    """One draw on [−½, ½] and one on (0, 1]. Float32 takes both from 64 bits."""
    coarse, fine = _words(key, shape)
    centred = jax.lax.bitcast_convert_type(coarse, jnp.int32).astype(dtype)
    rest = (fine.astype(dtype) + 0.5) * 2.0**-32
    if np.dtype(dtype).itemsize == 4:
        return (centred + 0.5) * 2.0**-32, rest
    return (centred + rest) * 2.0**-32, uniform(key, shape, dtype, 1)


def exponential(key: Array, shape: Shape, dtype: Any, stream: int = 0) -> Array:
    """Never zero, and fine in both tails."""
    coarse, fine = _words(key, shape, stream)
    half, far = _fraction(coarse, fine | 1, dtype) / 2, (fine & 1) == 0
    return -log_sum(jnp.where(far, half, 1), jnp.where(far, 0, -half))


def normal(key: Array, shape: Shape, dtype: Any) -> Array:
    """By Box and Muller, from streams 0 and 1. In float32 it reaches 7.5, and JAX's 5.4."""
    coarse, fine = _words(key, shape)
    if np.dtype(dtype).itemsize == 4:
        radial = _fraction(coarse, (fine << 24) | 2**23, dtype)
        turn, terms = ((fine >> 8).astype(jnp.int32).astype(dtype) - 2**23 + 0.5) * 2.0**-24, 7
    else:
        radial = _fraction(coarse, fine, dtype)
        turn, terms = uniform(key, shape, dtype, 1) - 0.5, 11
    taylor = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(terms)]
    return jnp.sqrt(-2 * jnp.log(radial)) * turn * polynomial(taylor, turn * turn)


def as_threefry(key: Array) -> Array:
    """Under `vmap` an `rbg` key draws from the first lane's, which stands still once it is done."""
    return jax.random.wrap_key_data(_seed(key), impl="threefry2x32")


def _seed(key: Array) -> Array:
    data = jax.random.key_data(key)
    if data.shape == (4,):
        return jnp.stack(threefry(data[:2], data[2], data[3]))
    return data if data.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


def _fraction(coarse: Array, fine: Array, dtype: Any) -> Array:
    return (coarse.astype(dtype) + (fine.astype(dtype) + 0.5) * 2.0**-32) * 2.0**-32
