"""Whole passes over rows that are not part of an objective: sums, scores and ranges."""

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Kind
from expfam_jax._rows.blocks import Block, rmatvec
from expfam_jax._rows.fold import Rows, add
from expfam_jax._rows.sources import Source, as_array
from expfam_jax._rows.streamed import Streamed

_RUN = 512


class NotFinite(Exception):
    """Some feature is NaN or infinite. The first pass shows that, so none is spent on checking."""


def total_of(rows: Rows, weights: Kind) -> Kind:
    """Fᵀw."""
    return rows.fold(_total, add, weights)[0]


def extent_of(rows: Rows, weights: Kind) -> tuple[Kind, Kind]:
    """The least and the greatest value of each column, over the rows that have weight."""
    return rows.fold(_extent, _wider, weights)[0]


def scores_of(rows: Rows, centre: Array, direction: Kind) -> Kind:
    """(F − centre)·direction, with the centre measured from the rows' origin."""
    return rows.fold(_scores, add, None, centre, direction)[1]


def total(source: Source, weights: np.ndarray) -> np.ndarray:
    return total_of(Streamed(source), weights)[: source.shape[1]].copy()


def mean(source: Source, weights: np.ndarray) -> np.ndarray:
    """Fᵀw for weights that sum to one, summed in short runs so that it serves as a target.

    A target on a boundary must be there to within rounding, and a long sum's rounding is more.
    """
    return total_of(Streamed(source, block=_RUN), weights)[: source.shape[1]].copy()


def extent(source: Source) -> tuple[np.ndarray, np.ndarray]:
    rows = Streamed(source)
    low, high = extent_of(rows, rows.full(1))
    return low[: source.shape[1]], high[: source.shape[1]]


def scores(source: Source, centre: Array, direction: np.ndarray) -> np.ndarray:
    """(F − centre)·direction, for a vector or a matrix."""
    rows = Streamed(source)
    return scores_of(rows, rows.pad(centre), rows.pad(direction))


def spread(source: Source, weights: np.ndarray | None = None) -> np.ndarray:
    """Each column's standard deviation, under weights that sum to one if there are any."""
    rows = Streamed(source)
    shares = rows.full(1 / rows.count) if weights is None else weights
    squares = rows.fold(_squares, add, shares, total_of(rows, shares))[0]
    return np.sqrt(np.maximum(squares[: source.shape[1]], 0))


def first_not_finite(source: Source) -> tuple[int, int, float] | None:
    """The row, the column and the value of an entry that is NaN or infinite, if there is one."""
    zeros = np.zeros(source.shape[1])
    bad = np.flatnonzero(np.isnan(scores(source, zeros, zeros)))
    if not bad.size:
        return None
    values = as_array(source.take(bad[:1]))[0]
    column = int(np.argmin(np.isfinite(values)))
    return int(bad[0]), column, float(values[column])


def _total(block: Block, weights: jax.Array, mask: jax.Array) -> tuple[jax.Array, None]:
    return rmatvec(block, jnp.where(mask, weights, 0)), None


def _extent(
    block: Block, weights: jax.Array, mask: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], None]:
    return block.extent(mask & (weights > 0)), None


def _wider(
    a: tuple[jax.Array, jax.Array], b: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])


def _scores(
    block: Block, _: None, mask: jax.Array, centre: jax.Array, v: jax.Array
) -> tuple[None, jax.Array]:
    return None, block.project(centre, v)


def _squares(
    block: Block, weights: jax.Array, mask: jax.Array, centre: jax.Array
) -> tuple[jax.Array, None]:
    return block.squares(jnp.where(mask, weights, 0), centre), None
