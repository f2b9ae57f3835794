"""The Gram matrix, filled one tile at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from expfam_jax._core.memory import require_room
from expfam_jax.kernels._function import as_kernel
from expfam_jax.kernels._kernel import Kernel, checked_block, checked_diagonal
from expfam_jax.kernels._points import as_point_sets

# Limits on a tile: its pairs, and its pairs times features, which a kernel may materialise.
_TILE_PAIRS = 2**18
_TILE_ELEMENTS = 2**22


def gram(k: Callable[[jax.Array, jax.Array], Any], x: Any, y: Any = None) -> jax.Array:
    """Return the matrix of k(x[i], y[j]), in the dtype of the points.

    It needs memory for the result and one tile.

    Args:
        k: A kernel, or any function of two points that JAX can trace and that returns a scalar.
        x: Points, of shape (n, d), or (n,) for points that are numbers.
        y: Points with the same columns; by default `x`. The library's kernels then give an
            exactly symmetric matrix. Any other function is evaluated in both orders.

    Raises:
        ValueError: The points are empty, misshapen or not finite, a hyperparameter is outside
            its domain, or `k` returns more than a scalar. If it is traced, a bad point gives NaN
            in its row or column instead, and a bad hyperparameter gives NaN throughout.
        TypeError: The points are not real numbers, or `k` is not a real, traceable function.
        MemoryError: The result is larger than the device's memory.
    """
    kernel, x, y = prepare(k, x, y)
    cure = "`matvec` multiplies by it without forming it."
    require_room("The Gram matrix", (len(x), len(x if y is None else y)), x.dtype, cure)
    return _gram(kernel, x, y)


def prepare(k: Any, x: Any, y: Any = None) -> tuple[Kernel, jax.Array, jax.Array | None]:
    """Check a user's kernel and points, and give them one dtype."""
    kernel = as_kernel(k)
    given, (x, y) = {"x": x, "y": y}, as_point_sets(x, y)
    kernel = kernel._prepared(x.size // len(x), x.dtype)
    for name, points in given.items():
        if points is not None:
            kernel._check_cast(name, points, x.dtype)
    return kernel, x, y


@jax.jit
def _gram(kernel: Kernel, x: jax.Array, y: jax.Array | None) -> jax.Array:
    mirror = y is None and kernel._symmetric
    other = x if y is None else y
    n, m = len(x), len(other)
    height, width = tile_shape(kernel, n, m, x.size // n)
    diagonal = checked_diagonal(kernel, x) if mirror else x

    def tile(corner: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The entries that this tile owns, with zeros for the others, and their indices."""
        # The last tiles step back over their neighbours, so that nothing is padded.
        top, left = jnp.minimum(corner[0], n - height), jnp.minimum(corner[1], m - width)
        rows = lax.dynamic_slice_in_dim(x, top, height)
        columns = lax.dynamic_slice_in_dim(other, left, width)
        with jax.default_matmul_precision("highest"):  # for a user's products
            block = checked_block(kernel, rows, columns)
        i, j = top + jnp.arange(height)[:, None], left + jnp.arange(width)
        if mirror:
            block = jnp.where(
                i == j, lax.dynamic_slice_in_dim(diagonal, top, height)[:, None], block
            )
        owned = (i >= corner[0]) & (j >= corner[1])
        return jnp.where(owned & (i >= j) if mirror else owned, block, 0), i, j

    def fill(out: jax.Array, corner: Any) -> tuple[jax.Array, None]:
        block, i, j = tile(corner)
        out = _add_at(out, block, i[0, 0], j[0])
        return _add_at(out, jnp.where(i > j, block, 0).T, j[0], i[0, 0]) if mirror else out, None

    corners = np.mgrid[:n:height, :m:width].reshape(2, -1).T.astype(np.int32)
    if mirror:
        corners = corners[corners[:, 0] >= corners[:, 1]]
    # Without the checkpoint, grad would keep n·m·d values.
    return lax.scan(jax.checkpoint(fill, prevent_cse=False), jnp.zeros((n, m), x.dtype), corners)[0]


def _add_at(out: jax.Array, block: jax.Array, top: jax.Array, left: jax.Array) -> jax.Array:
    """Add `block` into `out`. Overwriting would make grad copy all of `out` for every tile."""
    window = lax.ScatterDimensionNumbers((0, 1), (), (0, 1))
    corner = jnp.stack([top, left])
    return lax.scatter_add(
        out, corner, block, window, unique_indices=True, mode="promise_in_bounds"
    )


def tile_shape(kernel: Kernel, n: int, m: int, features: int) -> tuple[int, int]:
    """A tile within the limits, square if n = m, that covers the matrix with little overlap."""
    pairs = _TILE_PAIRS if kernel._lean else max(1, min(_TILE_PAIRS, _TILE_ELEMENTS // features))
    short = min(n, m, math.isqrt(pairs))
    long = short if n == m else pairs // short
    height, width = (short, long) if n <= m else (long, short)
    return math.ceil(n / math.ceil(n / height)), math.ceil(m / math.ceil(m / width))
