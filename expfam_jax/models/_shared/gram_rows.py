"""Parts of a Gram matrix for solvers that run on the host, from few compiled shapes."""

from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._core.arrays import require
from expfam_jax._core.devices import is_accelerated, is_on_host
from expfam_jax._core.padding import padded, padded_size
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._matrices.matvec import _matvec
from expfam_jax.kernels._matrices.padded import SIDE, by_tiles
from expfam_jax.kernels._matrices.tiles import _gram

# Every smaller set of points is padded to this, and shares one compiled tile.
TILE = 256
# Up to so many points a side, a loop over that tile takes far less time than compiling another.
TILED = 2048
# A streamed product takes this many columns at a time.
_COLUMNS = 128

NOT_FINITE = "The kernel overflows or is undefined there. Rescale the points, or change the kernel."


class Stored:
    """A Gram matrix that is held whole, perhaps as the corner of a `padded` square."""

    def __init__(self, matrix: np.ndarray, padded: np.ndarray | None = None) -> None:
        self.matrix, self.padded = matrix, padded

    def block(self, rows: np.ndarray) -> np.ndarray:
        """K[rows, rows], for sorted and distinct rows."""
        first, last = rows[0], rows[-1] + 1
        if last - first == len(rows):
            return self.matrix[first:last, first:last]
        return self.matrix[np.ix_(rows, rows)]

    def product(self, columns: np.ndarray, v: np.ndarray) -> np.ndarray:
        """K[:, columns] @ v, by einsum, since BLAS's idle threads would spin against XLA's."""
        return np.einsum("ij,i...->j...", self.matrix[columns], v)


class Streamed:
    """A Gram matrix whose entries are computed when they are needed."""

    def __init__(self, kernel: Kernel, x: np.ndarray, size: int, block_size: int) -> None:
        self._kernel, self._x, self._block_size = kernel, x, block_size
        self._padded = jax.device_put(padded(x, size))

    def block(self, rows: np.ndarray) -> np.ndarray:
        return whole_gram(self._kernel, self._x[rows], self._block_size)

    def product(self, columns: np.ndarray, v: np.ndarray) -> np.ndarray:
        total = np.zeros((len(self._x), *v.shape[1:]))
        for start in range(0, len(columns), _COLUMNS):
            part = slice(start, start + _COLUMNS)
            points = padded(self._x[columns[part]], _COLUMNS)
            vectors = padded(v[part].astype(points.dtype), _COLUMNS, 0)
            total += np.asarray(_matvec(self._kernel, self._padded, vectors, points))[: len(total)]
        return _finite(total)


def aligned_square(size: int, dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, which JAX on a CPU takes without a copy."""
    raw = np.zeros(size * size * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + len(raw) - 64].view(dtype).reshape(size, size)


def fits(x: np.ndarray, megabytes: float) -> bool:
    """Whether to store the Gram matrix of x."""
    return len(x) <= TILE or len(x) ** 2 * x.itemsize <= megabytes * 2**20


def whole_gram(kernel: Kernel, x: np.ndarray, size: int | None = None) -> np.ndarray:
    """`size` is that of other matrices with which it should share a program."""
    size = size or room_for(len(x))
    if is_accelerated():
        matrix = _finite(np.asarray(_gram(kernel, padded(x, size), None))[: len(x), : len(x)])
    else:
        matrix = _finite(by_tiles(kernel, x, None, _tile_for(size), mirror=True))
    if not kernel._symmetric:
        corner = matrix[:TILE, :TILE]
        if np.abs(corner - corner.T).max() > 1e-3 * np.abs(corner).max():
            raise ValueError("`k` must be symmetric, but k(a, b) and k(b, a) differ on `x`.")
    return matrix


def checked_gram(kernel: Kernel, x: Array) -> Any:
    """The Gram matrix, checked to be finite and symmetric; in NumPy for points on the host."""
    matrix: Any
    if is_on_host(x):
        matrix = by_tiles(kernel, x, None, _tile_for(len(x)), mirror=kernel._symmetric, exact=True)
    else:
        matrix = _gram(kernel, x, None)
    require("K", matrix.__array_namespace__().isfinite(matrix), "be finite", matrix, NOT_FINITE)
    if not kernel._symmetric:
        slack = np.finfo(x.dtype).eps ** 0.5 * abs(matrix).max()
        cure = "`k` must give k(a, b) = k(b, a)."
        require("K", abs(matrix - matrix.T) <= slack, "equal its transpose", matrix, cure)
    return matrix


def room_for(n: int) -> int:
    """Every small set of points gets the size of one tile."""
    return TILE if n <= TILE else padded_size(n, degree=2)


def _tile_for(n: int) -> tuple[int, int]:
    return (TILE, TILE) if n <= TILED else (SIDE, SIDE)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ValueError(
            "The kernel is infinite or NaN on some points of `x`. Rescale the points, and check "
            "that they lie in the kernel's domain; `kernels.gram` shows the entries at fault."
        )
    return values
