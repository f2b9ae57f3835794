"""Dense or sparse features in padded arrays, and their products inside a compiled function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.padding import padded_size
from expfam_jax._core.xla import stored

_LONGEST_RUN = 12
_UNCHECKED: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Runs(NamedTuple):
    """A sparse matrix, with each row's entries cut into runs of one length.

    XLA's scatter is slow beside its gather, so a run is summed before it is added to its row.
    """

    values: Array
    columns: Array
    row: Array


Matrix = Array | Runs


def both_ways(x: Any, rows: np.ndarray, shape: tuple[int, int]) -> tuple[Matrix, Matrix]:
    """The matrix of this shape that has x in these rows and is else zero, and its transpose."""
    if isinstance(x, np.ndarray):
        out = np.zeros(shape)
        out[rows, : x.shape[1]] = x
        return out, out.T
    columns = np.arange(x.shape[1])
    return _runs(x, rows, columns), _runs(x.tocsc(), columns, rows)


def _runs(x: Any, rows: np.ndarray, columns: np.ndarray) -> Runs:
    counts = np.diff(x.indptr)
    length = min(2 * round(x.nnz / max(np.count_nonzero(counts), 1) / 2 + 0.25) or 2, _LONGEST_RUN)
    runs = -(-counts // length)
    shape = padded_size(int(runs.sum()), length), length
    out = Runs(np.zeros(shape), np.zeros(shape, np.int32), np.zeros(shape[0], np.int32))
    place = np.arange(x.nnz) + (length * (runs.cumsum() - runs) - x.indptr[:-1]).repeat(counts)
    out.values.ravel()[place], out.columns.ravel()[place] = x.data, columns[x.indices]
    out.row[: runs.sum()] = rows.repeat(runs)
    return out


def map_entries(fn: Callable[[Array], Array], x: Matrix) -> Matrix:
    return x._replace(values=fn(x.values)) if isinstance(x, Runs) else fn(x)


def times(x: Matrix, v: jax.Array, rows: int) -> jax.Array:
    if not isinstance(x, Runs):
        return dot(x, v)
    v, terms = stored(v), zip(x.values.T, x.columns.T, strict=True)
    sums = sum(value[:, None] * v.at[column].get(**_UNCHECKED) for value, column in terms)
    return jnp.zeros((rows, v.shape[1]), v.dtype).at[x.row].add(sums, **_UNCHECKED)
