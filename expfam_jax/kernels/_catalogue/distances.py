"""Squared distances in lengthscales: by a matrix product where safe, or else by differences."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.arrays import HIGHEST
from expfam_jax._core.xla import stored

# Up to here a written-out sum of differences is as fast as the product.
UNROLLED_FEATURES = 8
# s·|k′(s)| is at most this for every profile k of a squared distance s.
_SENSITIVITY = 1 / math.e


def squared_distance(x: Array, y: Array, scale: Array) -> Array:
    """Over the last axis. Subtract, scale, square: any other order loses digits or overflows."""
    if len(scale) > UNROLLED_FEATURES:
        return jnp.sum(divide(x - y, scale) ** 2, axis=-1)
    return _written_out(jnp.unstack(x, axis=-1), jnp.unstack(y, axis=-1), scale)


def squared_distances(x: Array, y: Array, scale: Array, steepness: float) -> Array:
    """Between all rows, exact enough for a profile whose slope is at most `steepness`."""
    if len(scale) <= UNROLLED_FEATURES:
        # Fused with the slicing of a tile, the columns would not vectorise.
        rows, columns = stored((jnp.unstack(x, axis=1), jnp.unstack(y, axis=1)))
        return _written_out([row[:, None] for row in rows], columns, scale)
    return _guarded(x, y, scale, steepness)


def _written_out(x: Sequence[Array], y: Sequence[Array], scale: Array) -> Array:
    first, *rest = (divide(x[i] - y[i], scale[i]) ** 2 for i in range(len(scale)))
    return sum(rest, first)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _guarded(x: Array, y: Array, scale: Array, steepness: float) -> Array:
    squared, row_bound, column_bound = _by_product(x, y, scale, steepness)

    def repair(squared: Array) -> Array:
        inexact = ~(squared > row_bound[:, None] + column_bound)
        few = jnp.max(jnp.sum(inexact, axis=1, dtype=np.int32)) <= min(len(scale) // 4, 48)
        return lax.cond(
            few,
            lambda: _recompute(x, y, scale, squared, inexact),
            lambda: _by_differences(x, y, scale),
        )

    # A first look at each row's nearest point spares most tiles the test of every entry.
    accurate = jnp.all(jnp.min(squared, axis=1) > row_bound + jnp.max(column_bound))
    # As a loop of at most one turn, because `cond` would copy an accurate tile.
    state = lax.while_loop(lambda s: ~s[1], lambda s: (repair(s[0]), ~s[1]), (squared, accurate))
    return jnp.maximum(state[0], 0)


@_guarded.defjvp
def _guarded_jvp(steepness: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, y, scale = lax.stop_gradient(primals)
    squared, row_bound, column_bound = _by_product(x, y, scale, steepness)
    accurate = jnp.all(squared > row_bound[:, None] + column_bound)

    def smooth(*arguments: Array) -> Array:
        # Under vmap both branches run, so the product must not be handed what overflows it.
        def product(x: Array, y: Array, scale: Array) -> Array:
            x, y = jnp.where(accurate, x, 0), jnp.where(accurate, y, 0)
            return _by_product(x, y, scale, steepness)[0]

        return lax.cond(accurate, product, _by_differences, *arguments)

    # Inside a scan, JAX 0.10 forgets this rule before a second derivative, so none is relied on.
    value, slope = jax.jvp(smooth, primals, tangents)
    zero = jnp.where(jnp.isfinite(value), value - lax.stop_gradient(value), 0)
    return _guarded(x, y, scale, steepness) + zero, slope


def _by_product(x: Array, y: Array, scale: Array, steepness: float) -> tuple[Array, Array, Array]:
    """|a|² + |b|² − 2a·b about the mean of x, and each point's share of what that must exceed.

    Its rounding error is taken as δ = (4 + √d)·eps·(|a|² + |b|²). The kernel then moves by at most
    δ·min(steepness, _SENSITIVITY/s), and so by at most twice the tolerance if s exceeds that sum.
    """
    centre = lax.stop_gradient(jnp.mean(x, axis=0))
    a, b = divide(x - centre, scale), divide(y - centre, scale)
    norms = [jnp.sum(points * points, axis=1) for points in (a, b)]
    left = jnp.column_stack([-2 * a, norms[0], jnp.ones_like(norms[0])])
    right = jnp.column_stack([b, jnp.ones_like(norms[1]), norms[1]])
    squared = jnp.matmul(left, right.T, precision=HIGHEST)

    limits = jnp.finfo(x.dtype)
    tolerance = 2e-13 if limits.bits == 64 else 4e-6
    rounding = (4 + math.sqrt(len(scale))) * float(limits.eps) / tolerance
    bounds = [(rounding * norm - 0.5 / steepness) * _SENSITIVITY for norm in norms]
    row_bound, column_bound = (
        jnp.where(norm < limits.max / 8, bound, np.inf)
        for norm, bound in zip(norms, bounds, strict=True)
    )
    return squared, row_bound, column_bound


def _recompute(x: Array, y: Array, scale: Array, squared: Array, inexact: Array) -> Array:
    """Recompute the inexact entries by differences, one in each row at a time."""
    columns, rows = jnp.arange(len(y), dtype=np.int32), jnp.arange(len(x))

    def last_before(end: Array) -> Array:
        return jnp.max(jnp.where(inexact & (columns < end[:, None]), columns, -1), axis=1)

    def recompute(state: tuple[Array, Array]) -> tuple[Array, Array]:
        squared, j = state
        return squared.at[rows, j].set(squared_distance(x, y[j], scale)), last_before(j)

    start = squared, last_before(jnp.full(len(x), len(y), np.int32))
    return lax.while_loop(lambda state: jnp.any(state[1] >= 0), recompute, start)[0]


def _by_differences(x: Array, y: Array, scale: Array) -> Array:
    """A row at a time, so that memory does not grow with the features, under grad either."""
    return lax.map(jax.checkpoint(lambda row: squared_distance(row, y, scale)), x)


@jax.custom_jvp
def divide(a: Array, b: Array) -> Array:
    """a / b. JAX's own derivative squares b, and so is 0 or NaN beyond 1e±19 in float32."""
    return a * (1 / b)


@divide.defjvp
def _divide_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    ratio = divide(a, b)
    return ratio, (da - ratio * db) * divide(jnp.ones_like(b), b)
