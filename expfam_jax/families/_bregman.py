"""The Bregman divergence of a log-partition function, which is the KL divergence."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special.quadrature import taylor_remainder

Function = Callable[[Array], Array]


def curvature(fn: Function, x: Array, direction: Array) -> Array:
    """vᵀ∇²f(x)v, without forming the Hessian."""
    return jnp.sum(direction * jax.jvp(jax.grad(fn), (x,), (direction,))[1])


def bregman(fn: Function, x: Array, origin: Array) -> Array:
    """f(x) − f(origin) − ∇f(origin)ᵀ(x − origin), for one pair of vectors.

    Between close points that is all rounding, so the curvature is integrated along the way.
    """
    step, end = x - origin, fn(x)
    start, slope = jax.value_and_grad(fn)(origin)
    direct = end - start - jnp.sum(slope * step)

    def along(t: Array) -> Array:
        return curvature(fn, origin + t * step, step)

    fine = taylor_remainder(along, 10, direct)
    coarse = taylor_remainder(lambda t: jax.lax.stop_gradient(along(t)), 5, direct)

    eps = jnp.finfo(direct.dtype).eps
    rounding = eps * (abs(end) + abs(start) + jnp.sum(abs(slope) * (abs(x) + abs(origin))))
    # Doubling the nodes about squares the relative error.
    converged = abs(fine - coarse) <= jnp.maximum(rounding, 0.1 * eps**0.5 * fine)
    # Both rules can step over a narrow peak of curvature, which the direct form never misses.
    consistent = abs(fine - direct) <= 100 * (rounding + eps)
    value = jnp.where(converged & consistent, fine, direct)
    return jnp.where(value < 0, 0, value)
