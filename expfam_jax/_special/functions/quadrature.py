"""The remainder of a first-order Taylor expansion, as an integral of the curvature."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def taylor_remainder(curvature: Callable[[Array], Array], nodes: int, like: Array) -> Array:
    """f(1) − f(0) − f′(0) = ∫₀¹ (1 − t) f″(t) dt by Gauss–Legendre, shaped and typed as `like`.

    For a convex f every term is positive, so nothing cancels.
    """
    points, weights = np.polynomial.legendre.leggauss(nodes)
    points = (points + 1) / 2
    rule = jnp.asarray(np.stack([points, weights / 2 * (1 - points)], axis=1), like.dtype)

    def add(total: Array, node: Array) -> tuple[Array, None]:
        return total + node[1] * curvature(node[0]), None

    return jax.lax.scan(add, jnp.zeros_like(like), rule)[0]
