"""Parts of a Gram matrix for solvers that run on the host, from few compiled shapes."""

from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._core.arrays import require
from expfam_jax._core.devices import is_accelerated, is_on_host
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._matrices.gram import _gram
from expfam_jax.kernels._matrices.matvec import _matvec

# Every smaller set of points is padded to this, and shares one compiled tile.
TILE = 256
# Up to so many points a side, a loop over that tile takes far less time than compiling a shape.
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
        self._padded = jax.device_put(repeated(x, size))

    def block(self, rows: np.ndarray) -> np.ndarray:
        return whole_gram(self._kernel, self._x[rows], self._block_size)

    def product(self, columns: np.ndarray, v: np.ndarray) -> np.ndarray:
        total = np.zeros((len(self._x), *v.shape[1:]))
        for start in range(0, len(columns), _COLUMNS):
            part = slice(start, start + _COLUMNS)
            points = repeated(self._x[columns[part]], _COLUMNS)
            vectors = zero_padded(v[part], _COLUMNS).astype(points.dtype)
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
    size = size or padded_size(len(x))
    if size <= TILED and not is_accelerated():
        matrix = _finite(by_tiles(kernel, x))
    else:
        matrix = _finite(np.asarray(_gram(kernel, repeated(x, size), None))[: len(x), : len(x)])
    if not kernel._symmetric:
        corner = matrix[:TILE, :TILE]
        if np.abs(corner - corner.T).max() > 1e-3 * np.abs(corner).max():
            raise ValueError("`k` must be symmetric, but k(a, b) and k(b, a) differ on `x`.")
    return matrix


def tile(kernel: Kernel, x: Any, y: Any) -> Array:
    """The Gram matrix of at most `TILE` points each, as the corner of one compiled shape."""
    return _gram(kernel, repeated(x, TILE), repeated(y, TILE))


def by_tiles(kernel: Kernel, x: np.ndarray, y: Any = None) -> np.ndarray:
    """The Gram matrix from that one shape. Without `y`, tiles below the diagonal are mirrored."""
    other = x if y is None else np.asarray(y)
    out = np.empty((len(x), len(other)), x.dtype)
    for i in range(0, len(x), TILE):
        starts = range(0, i + 1 if y is None else len(other), TILE)
        # A whole row of tiles is under way before the first is awaited.
        tiles = [tile(kernel, x[i : i + TILE], other[j : j + TILE]) for j in starts]
        for j, values in zip(starts, tiles, strict=True):
            place = out[i : i + TILE, j : j + TILE]
            place[...] = np.asarray(values)[: len(place), : place.shape[1]]
            if y is None and j < i:
                out[j : j + TILE, i : i + TILE] = place.T
    return out


def checked_gram(kernel: Kernel, x: Array) -> Any:
    """The Gram matrix, checked to be finite and symmetric; in NumPy for points on the host."""
    n, small = len(x), len(x) <= TILE and is_on_host(x)
    matrix: Any = tile(kernel, x, x) if small else _gram(kernel, x, None)
    matrix = np.asarray(matrix)[:n, :n] if is_on_host(x) else matrix
    require("K", matrix.__array_namespace__().isfinite(matrix), "be finite", matrix, NOT_FINITE)
    if not kernel._symmetric:
        slack = np.finfo(x.dtype).eps ** 0.5 * abs(matrix).max()
        cure = "`k` must give k(a, b) = k(b, a)."
        require("K", abs(matrix - matrix.T) <= slack, "equal its transpose", matrix, cure)
    return matrix


def padded_size(n: int) -> int:
    """n rounded up to two significant digits, or to one below 1,000."""
    unit = 10 ** max(2, len(str(n)) - 2)
    return TILE if n <= TILE else -(-n // unit) * unit


def zero_padded(v: Any, size: int) -> Any:
    padded = np.zeros((size, *v.shape[1:]), v.dtype)
    padded[: len(v)] = v
    return padded


def repeated(x: Any, size: int) -> Any:
    """Padding with the points themselves stays inside any kernel's domain."""
    return x if len(x) == size else np.asarray(x)[np.arange(size) % len(x)]


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ValueError(
            "The kernel is infinite or NaN on some points of `x`. Rescale the points, and check "
            "that they lie in the kernel's domain; `kernels.gram` shows the entries at fault."
        )
    return values
