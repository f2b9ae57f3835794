"""The Gram matrix, filled one tile at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from expfam_jax.kernels._function import as_kernel
from expfam_jax.kernels._kernel import Kernel, checked_block
from expfam_jax.kernels._points import as_point_sets

# Limits on a tile: its pairs, and its pairs times features, which a kernel may materialise.
_TILE_PAIRS = 2**16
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
    """
    kernel = as_kernel(k)
    x, y = as_point_sets(x, y)
    return _gram(kernel._prepared(x.size // len(x), x.dtype), x, y)


@jax.jit
def _gram(kernel: Kernel, x: jax.Array, y: jax.Array | None) -> jax.Array:
    mirror = y is None and kernel._symmetric
    other = x if y is None else y
    n, m = len(x), len(other)
    height, width = _tile_shape(n, m, x.size // n)

    def tile(i: Any, j: Any) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(x, i, height)
        columns = lax.dynamic_slice_in_dim(other, j, width)
        with jax.default_matmul_precision("highest"):  # for a user's products
            block = checked_block(kernel, rows, columns)
        if mirror:
            block = jnp.where((i != j) | jnp.tri(height, dtype=bool), block, block.T)
        return block

    if (height, width) == (n, m):
        return tile(0, 0)

    def fill(out: jax.Array, corner: Any) -> tuple[jax.Array, None]:
        i, j = corner
        block = jax.checkpoint(tile, prevent_cse=False)(i, j)  # or grad would keep n·m·d values
        out = lax.dynamic_update_slice(out, block, (i, j))
        return lax.dynamic_update_slice(out, block.T, (j, i)) if mirror else out, None

    return lax.scan(fill, jnp.zeros((n, m), x.dtype), _corners(n, m, height, width, mirror))[0]


def _tile_shape(n: int, m: int, features: int) -> tuple[int, int]:
    """A tile within the limits, square if n = m, that covers the matrix with little overlap."""
    pairs = max(1, min(_TILE_PAIRS, _TILE_ELEMENTS // features))
    short = min(n, m, math.isqrt(pairs))
    long = short if n == m else pairs // short
    height, width = (short, long) if n <= m else (long, short)
    return math.ceil(n / math.ceil(n / height)), math.ceil(m / math.ceil(m / width))


def _corners(n: int, m: int, height: int, width: int, mirror: bool) -> np.ndarray:
    """Each tile's first row and column. The last tiles step back, so nothing is padded."""
    rows = np.minimum(np.arange(0, n, height), n - height)
    columns = np.minimum(np.arange(0, m, width), m - width)
    corners = np.stack(np.meshgrid(rows, columns, indexing="ij"), axis=-1).reshape(-1, 2)
    if mirror:
        # Diagonal tiles go last, to restore symmetry where a stepped-back tile met its mirror.
        i, j = corners.T
        corners = np.concatenate([corners[i > j], corners[i == j]])
    return corners.astype(np.int32)
