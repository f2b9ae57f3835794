"""A line search for Wolfe's conditions that is handed one trial at a time."""

from typing import NamedTuple

import jax.numpy as jnp

from expfam_jax._core.arrays import Array, Scalar

_MAX_TRIALS = 40
_LONGEST = 1024.0
# Wolfe's conditions: the share of the predicted decrease to reach, and of the slope to allow.
_DECREASE, _SLOPE = 1e-4, 0.9


class Search(NamedTuple):
    """Lengths are in multiples of the direction. A good one lies between `short` and `long`."""

    length: Scalar
    short: Scalar
    long: Scalar
    trials: Scalar


def narrow(
    search: Search, rise: Scalar, slope: Array, first_slope: Array, noise: Scalar
) -> tuple[Array, Search]:
    """Whether the trial passes, given the value's `rise` and the `slope` there; else the next one.

    Without the `noise` of the value, the search would stall once decreases are below rounding.
    """
    length, short, long, trials = search
    level = _SLOPE * abs(first_slope) + noise
    too_long = ~((rise <= _DECREASE * length * first_slope + noise) & (slope <= level))
    too_short = ~too_long & (slope < -level) & (length < _LONGEST)
    short, long = jnp.where(too_short, length, short), jnp.where(too_long, length, long)
    # The least of the parabola through what is known; outside the domain there is none.
    vertex = first_slope * length / (2 * (first_slope * length - rise))
    share = jnp.where(jnp.isfinite(rise) & (vertex < 0.5), jnp.maximum(vertex, 0.1), 0.5)
    inner = jnp.where(short > 0, (short + long) / 2, share * long)
    following = jnp.where(long < jnp.inf, inner, 4 * length)
    following = jnp.where(trials < _MAX_TRIALS, following, short)
    passed = ~(too_long | too_short) | (trials > _MAX_TRIALS)
    return passed, Search(following, short, long, trials + 1)
