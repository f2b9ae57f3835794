"""Anderson's acceleration of a fixed-point iteration, from its last few results."""

from typing import Any

import jax
import jax.numpy as jnp

from expfam_jax._core.arrays import Array, dot
from expfam_jax.optimize._factor import inverse_factor

# So many results are mixed, and together they must leave at most this share of the error.
MIXED, _SLOWEST = 8, 0.1
# With a larger error, a step is too far from linear for a mix to help.
_LINEAR = 0.1


def to_mix(points: Array, misses: Array) -> jax.Array:
    """The way from the last point to the mix of them all whose mix of misses is least.

    Both have a row for each step, the latest first. The length of a row of `misses` is its error.
    """
    errors = jnp.linalg.norm(misses, axis=1)
    usable = (errors > 0) & (errors < _LINEAR)
    misses = misses * usable[:, None]
    factor = inverse_factor(dot(misses, misses.T), jnp.where(usable, 1e-12 * errors**2, 1))
    shares = dot(factor, dot(usable, factor))
    jump = dot(shares / shares.sum(), points - points[0])
    return jnp.where(usable[0], jump, 0)


def is_slow(misses: Array, steps: Any) -> jax.Array:
    """Whether Newton's method had better take over."""
    errors = jnp.linalg.norm(misses, axis=1)
    return ~(errors[0] < _SLOWEST * errors[-1]) & (steps >= MIXED)
