"""An eager Gram matrix of any size, from a few compiled shapes."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import in_threads, is_accelerated
from expfam_jax._core.memory import aligned
from expfam_jax._core.padding import can_pad, first_rows, padded, padded_sizes, placed_as, size_for
from expfam_jax.kernels._kernel import Kernel, checked_diagonal
from expfam_jax.kernels._matrices.tiles import _gram

SIDE = 472
"""That of a large matrix's tiles. A side of 512 would put a whole column in one cache set."""
WHOLE = 2**22
"""Beyond so many entries, cutting a padded matrix to size costs more than a loop over tiles."""
# An entry's cost beside that of a row of a fit.
_ENTRY = 1 / 6


def pair_sizes(n: int, m: int) -> list[int]:
    return padded_sizes(n, m, width=_ENTRY)


def padded_gram(kernel: Kernel, x: Array, y: Array | None) -> Array:
    n, m = len(x), len(x if y is None else y)
    if not can_pad(kernel, x, y) or (n * m > WHOLE and is_accelerated()):
        return _gram(kernel, x, y)
    if n * m > WHOLE:
        matrix = by_tiles(kernel, x, y, _tile_shape(n, m), mirror=kernel._symmetric, exact=True)
    else:
        height, width = pair_sizes(n, m)
        matrix = corner(
            _gram(kernel, padded(x, height), y if y is None else padded(y, width)), n, m
        )
    return jax.device_put(placed_as(y if getattr(y, "committed", False) else x, matrix))


def corner(matrix: Any, n: int, m: int) -> np.ndarray:
    """A copy of the first rows and columns, which JAX can take over."""
    out = aligned((n, m), matrix.dtype)
    out[...] = np.asarray(matrix)[:n, :m]
    return out


def in_identity(matrix: Any, size: int) -> np.ndarray:
    """A square matrix as the corner of an identity, which pads a triangular factor."""
    n, out = len(matrix), aligned((size, size), matrix.dtype)
    out[:n, :n], out[:n, n:], out[n:] = np.asarray(matrix), 0, np.eye(size - n, size, n)
    return out


def by_tiles(
    kernel: Kernel, x: Any, y: Any, shape: tuple[int, int], *, mirror: bool, exact: bool = False
) -> np.ndarray:
    """The Gram matrix from tiles of one shape.

    Without `y`, it may `mirror` those below the diagonal. If `exact`, so it does within the others,
    and the diagonal is the kernel's own.
    """
    mirror, (height, width) = mirror and y is None, shape
    x, y = np.asarray(x), np.asarray(x if y is None else y)
    out = aligned((len(x), len(y)), x.dtype)
    rows, columns = (
        {i: padded(points[i : i + side], side) for i in range(0, len(points), side)}
        for points, side in ((x, height), (y, width))
    )

    def fill(place: tuple[int, int]) -> None:
        i, j = place
        own = out[i : i + height, j : j + width]
        tile = np.asarray(_gram(kernel, rows[i], columns[j]))[: len(own), : own.shape[1]]
        own[...] = tile
        if mirror and j < i:
            out[j : j + width, i : i + height] = tile.T
        elif mirror and exact:
            np.copyto(own, tile.T, where=~np.tri(len(own), dtype=bool))
            np.fill_diagonal(own, np.asarray(_diagonal(kernel, rows[i]))[: len(own)])

    places = [(i, j) for i in rows for j in columns if j <= i or not mirror]
    list((in_threads if out.size > WHOLE // 4 else map)(fill, places))
    return out


def diagonal(kernel: Kernel, x: Any) -> Any:
    """k(x[i], x[i]) for each i; in NumPy if the call is eager."""
    values = _diagonal(kernel, padded(x, size_for(x, kernel)))
    return np.asarray(values)[: len(x)] if can_pad(values) else first_rows(values, len(x))


_diagonal = compiled(checked_diagonal)


def _tile_shape(n: int, m: int) -> tuple[int, int]:
    """Few rows go with many columns, and the other way round."""
    short = SIDE if min(n, m) > 4 * SIDE else pair_sizes(n, m)[m < n]
    short = math.ceil(short / math.ceil(short / SIDE))
    long = short if n == m else SIDE**2 // short
    return (short, long) if n <= m else (long, short)
