"""Whole passes over host features, built from their blockwise operations.

These run in NumPy: on two cores its threads read a matrix in half the time that XLA takes, from
memory of any alignment or layout, and nothing is compiled for a new shape.
"""

import operator

import numpy as np

from expfam_jax._core.blocks import reduce_blocks
from expfam_jax.maxent._coded import Coded
from expfam_jax.maxent._features import Features, Subset

# A derived matrix up to this many entries is kept, and a larger one is recomputed on each pass.
_KEPT_ENTRIES = 2_000_000
_RUN = 1024


class NotFinite(Exception):
    """Some feature is NaN or infinite. The first pass shows that, so none is spent on checking."""


def total(features: Features, weights: np.ndarray) -> np.ndarray:
    """Fᵀw."""
    return reduce_blocks(
        lambda rows: features.take(rows).rmatvec(weights[rows]),
        operator.add,
        features.shape[0],
        features.width,
    )


def mean(features: Features, weights: np.ndarray) -> np.ndarray:
    """Fᵀw for weights that sum to one, summed in short runs so that it serves as a target.

    A target on a boundary must be there to within rounding, and a long sum's rounding is more.
    """
    starts = range(0, len(weights), _RUN)
    runs = [features.take(slice(i, i + _RUN)).rmatvec(weights[i : i + _RUN]) for i in starts]
    return np.array(runs).T.copy().sum(axis=1)  # along the last axis, NumPy sums pairwise


def moments(features: Features, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fᵀw and Fᵀdiag(w)F."""

    def both(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        block = features.take(rows)
        return block.rmatvec(weights[rows]), block.gram(weights[rows])

    return reduce_blocks(
        both,
        lambda a, b: (a[0] + b[0], a[1] + b[1]),
        features.shape[0],
        features.width,
    )


def scores(features: Features, centre: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """(F − centre)·direction."""
    out = np.empty((features.shape[0], *direction.shape[1:]))

    def fill(rows: slice) -> None:
        out[rows] = features.take(rows).project(centre, direction)

    reduce_blocks(fill, lambda *_: None, features.shape[0], features.width)
    return out


def spread(features: Features) -> np.ndarray:
    """Each column's standard deviation."""
    n = features.shape[0]
    mean = total(features, np.full(n, 1 / n))
    squares = reduce_blocks(
        lambda rows: features.take(rows).squares(mean), operator.add, n, features.width
    )
    return np.sqrt(squares / n)


def extent(features: Features) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each column."""
    return reduce_blocks(
        lambda rows: features.take(rows).extent(),
        lambda a, b: (np.minimum(a[0], b[0]), np.maximum(a[1], b[1])),
        features.shape[0],
        features.width,
    )


def first_not_finite(features: Features) -> tuple[int, int, float] | None:
    """The row, the column and the value of an entry that is NaN or infinite, if there is one."""

    def search(start: int, stop: int) -> tuple[int, int, float] | None:
        low, high = features.take(slice(start, stop)).extent()
        bad = np.flatnonzero(~(np.isfinite(low) & np.isfinite(high)))
        if not bad.size:
            return None
        if stop - start == 1:
            return start, int(bad[0]), float(low[bad[0]])
        middle = (start + stop) // 2
        return search(start, middle) or search(middle, stop)

    return reduce_blocks(
        lambda rows: search(rows.start, rows.stop),
        lambda a, b: a or b,
        features.shape[0],
        features.width,
    )


def kept(features: Features, most: int = _KEPT_ENTRIES) -> Features:
    """Materialise derived features if they are small, to save deriving them on every pass."""
    small = features.shape[0] * features.width <= most
    if small or (isinstance(features, Subset) and isinstance(features.features, Coded)):
        return features.take(slice(None))
    return features


def sample(
    features: Features, weights: np.ndarray, *, least: int, most: int
) -> tuple[Subset, np.ndarray] | None:
    """Rows and weights that stand in for all rows in a Hessian, or None if that saves little.

    Rows are drawn in proportion to their weight, one from each equal slice of the total, so a
    heavy row is never missed, and `least` and `most` limit the draws per column.
    The seed is fixed: a call always gives the same answer.
    """
    n, k = features.shape
    size = min(n // 5, most * k)
    if size < least * k or n * k < 300_000 or features.width * 4 < k:
        return None
    share = weights.sum() / size
    marks = (np.arange(size) + np.random.default_rng(0).random(size)) * share
    if weights[0] == weights[-1] and np.all(weights == weights[0]):
        index = np.minimum((marks / weights[0]).astype(np.intp), n - 1)
    else:
        index = np.minimum(np.searchsorted(np.cumsum(weights), marks), n - 1)
    first = np.flatnonzero(np.diff(index, prepend=-1))
    return Subset(features, index[first]), np.diff(first, append=size) * share
