"""The Gram matrix, filled one tile at a time."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import is_accelerated
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.xla import stored
from expfam_jax.kernels._catalogue.distances import UNROLLED_FEATURES
from expfam_jax.kernels._catalogue.stationary import Stationary
from expfam_jax.kernels._kernel import Kernel, checked_block, checked_diagonal
from expfam_jax.kernels._points import finite_rows

# Limits on a tile: its pairs, and its pairs times features, which a kernel may materialise.
_TILE_PAIRS = 500**2  # a side of 512 would put a whole column in one cache set
_TILE_ELEMENTS = 2**22
# An accelerator has no cache to fit, and must be given enough to hide the launch of each step.
_ACCELERATOR_PAIRS, _ACCELERATOR_ELEMENTS = 2**26, 2**28


@compiled
def _gram(kernel: Kernel, x: jax.Array, y: jax.Array | None) -> jax.Array:
    # A user's function may close over a tracer, which a custom derivative would not see.
    return (_written if isinstance(kernel, Stationary) else _accumulated)(kernel, x, y)


@jax.custom_jvp
def _written(kernel: Kernel, x: jax.Array, y: jax.Array | None) -> jax.Array:
    """The quickest way to the values, but one whose derivative would copy the whole matrix."""
    if x.size // len(x) <= UNROLLED_FEATURES:  # one loop, in which (x − y)² is (y − x)² exactly
        return checked_block(kernel, x, x if y is None else y)
    corners, tile = _tiling(kernel, x, y)

    def write(out: jax.Array, corner: Any) -> tuple[jax.Array, None]:
        block, i, j = tile(corner)
        if y is None:  # where this crosses the diagonal, a later tile on it writes again
            out = lax.dynamic_update_slice(out, block.T, (j[0], i[0, 0]))
        return lax.dynamic_update_slice(out, block, (i[0, 0], j[0])), None

    def mirror(out: jax.Array, corner: Any) -> tuple[jax.Array, None]:
        """Only the tiles on the diagonal are not yet symmetric."""
        side = tile_shape(kernel, len(x), len(x), x.size // len(x))[0]
        block = stored(lax.dynamic_slice(out, corner, (side, side)))
        block = jnp.where(jnp.arange(side)[:, None] >= jnp.arange(side), block, block.T)
        return lax.dynamic_update_slice(out, block, corner), None

    out = lax.scan(write, jnp.zeros((len(x), len(x if y is None else y)), x.dtype), corners)[0]
    return lax.scan(mirror, out, corners[corners[:, 0] == corners[:, 1]])[0] if y is None else out


_written.defjvp(lambda primals, tangents: jax.jvp(_accumulated, primals, tangents))


def _accumulated(kernel: Kernel, x: jax.Array, y: jax.Array | None) -> jax.Array:
    mirror, (corners, tile) = y is None and kernel._symmetric, _tiling(kernel, x, y)

    def add(out: jax.Array, corner: Any) -> tuple[jax.Array, None]:
        block, i, j = tile(corner)
        owned = (i >= corner[0]) & (j >= corner[1])
        block = jnp.where(owned & (i >= j) if mirror else owned, block, 0)
        out = _add_at(out, block, i[0, 0], j[0])
        return _add_at(out, jnp.where(i > j, block, 0).T, j[0], i[0, 0]) if mirror else out, None

    start = jnp.zeros((len(x), len(x if y is None else y)), x.dtype)
    # Without the checkpoint, grad would keep n·m·d values.
    return lax.scan(jax.checkpoint(add, prevent_cse=False), start, corners)[0]


def _tiling(kernel: Kernel, x: jax.Array, y: jax.Array | None) -> tuple[np.ndarray, Any]:
    """The tiles' corners, and a function from a corner to a tile's entries, rows and columns."""
    mirror, other = y is None and kernel._symmetric, x if y is None else y
    n, m = len(x), len(other)
    height, width = tile_shape(kernel, n, m, x.size // n)
    diagonal = checked_diagonal(kernel, x)[:, None] if mirror else None
    good_rows, good_columns = finite_rows(x) & kernel._in_domain(), finite_rows(other)

    def tile(corner: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        # The last tiles step back over their neighbours, so that nothing is padded.
        top, left = jnp.minimum(corner[0], n - height), jnp.minimum(corner[1], m - width)
        rows = lax.dynamic_slice_in_dim(x, top, height)
        columns = lax.dynamic_slice_in_dim(other, left, width)
        with jax.default_matmul_precision("highest"):  # for a user's products
            block = kernel._block(rows, columns)
        good = lax.dynamic_slice_in_dim(good_rows, top, height)[:, None]
        block = nan_unless(good & lax.dynamic_slice_in_dim(good_columns, left, width), block)
        i = top + jnp.arange(height, dtype=top.dtype)[:, None]
        j = left + jnp.arange(width, dtype=left.dtype)
        if diagonal is not None:
            block = jnp.where(i == j, lax.dynamic_slice_in_dim(diagonal, top, height), block)
            block = stored(block)  # so that its mirror image is a copy
        return block, i, j

    corners = np.mgrid[:n:height, :m:width].reshape(2, -1).T.astype(np.int32)
    return corners[corners[:, 0] >= corners[:, 1]] if mirror else corners, tile


def _add_at(out: jax.Array, block: jax.Array, top: jax.Array, left: jax.Array) -> jax.Array:
    """Add `block` into `out`. Overwriting would make grad copy all of `out` for every tile."""
    window = lax.ScatterDimensionNumbers((0, 1), (), (0, 1))
    corner = jnp.stack([top, left])
    return lax.scatter_add(
        out, corner, block, window, unique_indices=True, mode="promise_in_bounds"
    )


def tile_shape(kernel: Kernel, n: int, m: int, features: int) -> tuple[int, int]:
    """A tile within the limits, square if n = m, that covers the matrix with little overlap."""
    if is_accelerated():
        pairs = min(_ACCELERATOR_PAIRS, _ACCELERATOR_ELEMENTS // (1 if kernel._lean else features))
    elif kernel._lean:
        pairs = _TILE_PAIRS
    else:
        pairs = max(1, min(_TILE_PAIRS, _TILE_ELEMENTS // features))
    short = min(n, m, math.isqrt(pairs))
    long = short if n == m else pairs // short
    height, width = (short, long) if n <= m else (long, short)
    return math.ceil(n / math.ceil(n / height)), math.ceil(m / math.ceil(m / width))
