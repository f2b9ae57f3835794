"""Exact samplers for the regimes in which those of `jax.random` are not.

Each takes parameters already broadcast to the shape of the result, and ends on NaN parameters.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special.differences import ratio_gap
from expfam_jax._special.poisson import poisson_log_mass

Shape = tuple[int, ...]


def uniform(key: Array, shape: Shape, dtype: Any) -> Array:
    """On (0, 1], and fine near zero: JAX's float32 draw cannot give an event rarer than 1e-7."""
    coarse, fine = jax.random.bits(key, (2, *shape), jnp.uint32).astype(dtype)
    return (coarse + (fine + 0.5) * 2.0**-32) * 2.0**-32


def exponential(key: Array, shape: Shape, dtype: Any) -> Array:
    """Never zero, and fine in both tails."""
    side_key, key = jax.random.split(key)
    half = uniform(key, shape, dtype) / 2
    return jnp.where(jax.random.bernoulli(side_key, 0.5, shape), -jnp.log(half), -jnp.log1p(-half))


def poisson(key: Array, rate: Array) -> Array:
    """Counts, as floats so that they cannot overflow."""
    rate = jax.lax.stop_gradient(rate)
    low_key, high_key = jax.random.split(key)
    large = (rate >= 10) & (rate < jnp.inf)
    low = _count_arrivals(low_key, jnp.where(rate < 10, rate, 0))
    return jnp.where(large, _transformed_rejection(high_key, jnp.where(large, rate, 10)), low)


def gamma_factors(key: Array, concentration: Array) -> tuple[Array, Array]:
    """Return (g, b) such that g·exp(b) is a standard gamma draw, differentiable in its shape.

    They are kept apart because the product underflows at small shapes while its log does not.
    """
    key, boost_key = jax.random.split(key)
    small = concentration < 1
    boost = -exponential(boost_key, concentration.shape, concentration.dtype) / concentration
    a = jnp.where(small, concentration + 1, concentration)
    a = jnp.where((a >= 1) & (a < jnp.inf), a, 1)
    normal = _marsaglia_tsang(key, jax.lax.stop_gradient(a))
    return _gamma_from_normal(a, normal), jnp.where(small, boost, 0)


def _first_accepted(
    key: Array, propose: Callable[[Array], tuple[Array, Array]], like: Array
) -> Array:
    def again(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, value, done = state
        key, fresh = jax.random.split(key)
        proposal, accepted = propose(fresh)
        return key, jnp.where(done, value, proposal), done | accepted

    start = key, jnp.zeros_like(like), jnp.zeros_like(like, bool)
    return jax.lax.while_loop(lambda state: ~jnp.all(state[2]), again, start)[1]


def _count_arrivals(key: Array, rate: Array) -> Array:
    def wait(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, left, count = state
        key, fresh = jax.random.split(key)
        left += jnp.log1p(-uniform(fresh, rate.shape, rate.dtype))
        return key, left, count + (left > 0)

    start = key, rate, jnp.zeros_like(rate)
    return jax.lax.while_loop(lambda state: jnp.any(state[1] > 0), wait, start)[2]


def _transformed_rejection(key: Array, rate: Array) -> Array:
    """Hörmann's PTRS for rates from 10, on the offset from the rate so that no digits cancel."""
    whole = jnp.floor(rate)
    fraction = rate - whole
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b
    envelope = 1.1239 + 1.1328 / (b - 3.4)

    def propose(key: Array) -> tuple[Array, Array]:
        u, v = jax.random.uniform(key, (2, *rate.shape), rate.dtype)
        edge = 0.5 - abs(u - 0.5)
        offset = jnp.floor((2 * a / edge + b) * (u - 0.5) + fraction + 0.43)
        count = whole + offset
        height = jnp.log((1 - v) * envelope / (a / edge**2 + b))
        return count, (count >= 0) & (height <= poisson_log_mass(count, rate, fraction - offset))

    return _first_accepted(key, propose, rate)


def _marsaglia_tsang(key: Array, a: Array) -> Array:
    """The accepted normal draw, for shapes from 1."""
    d = a - 1 / 3

    def propose(key: Array) -> tuple[Array, Array]:
        normal_key, key = jax.random.split(key)
        normal = jax.random.normal(normal_key, a.shape, a.dtype)
        t = normal / (3 * jnp.sqrt(d))
        bound = normal**2 / 2 - d * ratio_gap(t * (3 + t * (3 + t)), 3 * jnp.log1p(t))
        return normal, (t > -1) & (jnp.log(uniform(key, a.shape, a.dtype)) <= bound)

    return _first_accepted(key, propose, a)


@jax.custom_jvp
def _gamma_from_normal(a: Array, normal: Array) -> Array:
    d = a - 1 / 3
    t = normal / (3 * jnp.sqrt(d))
    return jnp.where(t > -0.1, d + d * (t * (3 + t * (3 + t))), d * (1 + t) ** 3)


def _gamma_slope(tangent: Array, draw: Array, a: Array, normal: Array) -> Array:
    # JAX's implicit derivative fails at large shapes, where nearly every proposal is accepted
    # and the proposal's own derivative is right to O(1/a²).
    large = a > (1e5 if a.dtype.itemsize == 8 else 1e3)
    implicit = jax.lax.random_gamma_grad(jnp.where(large, 1, a), jnp.where(large, 1, draw))
    t = normal / (3 * jnp.sqrt(a - 1 / 3))
    return tangent * jnp.where(large, (1 + t) ** 2 * (1 - t / 2), implicit)


_gamma_from_normal.defjvps(_gamma_slope, None)
