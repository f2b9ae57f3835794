"""The Bregman divergence of a log-partition function, which is the KL divergence."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._special import log_ratio
from expfam_jax._special.quadrature import gauss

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


def mix(weight: Array, x: Array, y: Array) -> Array:
    """weight · x + (1 − weight) · y, from the nearer end, so that it is exact where x = y."""
    return jnp.where(weight < 0.5, y + weight * (x - y), x + (1 - weight) * (y - x))


def mix_scales(weight: Array, x: Array, y: Array, power: Array | int) -> tuple[Array, Array, Array]:
    """For an η of −scale^(−power), which may overflow where the scale does not.

    Returns the scale at the mixed η, the share of that η which is due to y, and where there is no
    such scale.
    """
    unit = jax.lax.stop_gradient(jnp.minimum(x, y))
    ours, theirs = (jnp.exp(power * log_ratio(unit, scale)) for scale in (x, y))
    total = mix(weight, ours, theirs)
    outside = total <= 0
    total = jnp.where(outside, 1, total)
    return unit * total ** (-1 / power), (1 - weight) * theirs / total, outside


def taylor_remainder(curvature: Callable[[Array], Array], nodes: int, like: Array) -> Array:
    """f(1) − f(0) − f′(0) = ∫₀¹ (1 − t) f″(t) dt by Gauss–Legendre, shaped and typed as `like`.

    For a convex f every term is positive, so nothing cancels.
    """
    points, weights = gauss(nodes)
    rule = jnp.asarray(np.stack([points, weights * (1 - points)], axis=1), like.dtype)

    def add(total: Array, node: Array) -> tuple[Array, None]:
        return total + node[1] * curvature(node[0]), None

    return jax.lax.scan(add, jnp.zeros_like(like), rule)[0]
