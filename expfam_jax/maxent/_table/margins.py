"""Sums of a table, and vectors with an entry for each entry of its margins.

A margin has the table's rank, and a length of one on each axis that it sums over.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Kind

Margins = tuple[Any, ...]


def axes_outside(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis, length in enumerate(shape) if length == 1)


def summed(table: Kind, shape: tuple[int, ...]) -> Kind:
    return table.sum(axes_outside(shape), keepdims=True)


def joined(parts: Sequence[Array]) -> jax.Array:
    return jnp.concatenate([jnp.ravel(part) for part in parts])


def split(vector: Array, like: Margins) -> Margins:
    ends = itertools.accumulate(margin.size for margin in like)
    return tuple(vector[e - m.size : e].reshape(m.shape) for m, e in zip(like, ends, strict=True))


def sums_of(table: jax.Array, like: Margins) -> jax.Array:
    """All the margins of a table, as a vector. At the multipliers' table, it is A's gradient."""
    return joined([summed(table, margin.shape) for margin in like])


def spread(vector: Array, like: Margins) -> Any:
    """For each cell, the sum of the entries over it. This is the transpose of `sums_of`."""
    return sum(split(vector, like))


def shared_sums(margins: Margins) -> Iterator[tuple[int, int, Any, Any, Any]]:
    """For each two margins: their places, their sums on the axes of both, and the relative gaps."""
    for (i, first), (j, second) in itertools.combinations(enumerate(margins), 2):
        shape = tuple(map(min, first.shape, second.shape))
        a, b = summed(first, shape), summed(second, shape)
        yield i, j, a, b, 2 * abs(a - b) / (a + b + (a + b == 0))


def allowed_gap(margins: Margins, tolerance: Any, eps: float) -> Any:
    """Between shared sums: what the tolerance covers, or else what rounding to `eps` explains."""
    cells = math.prod(np.broadcast_shapes(*(margin.shape for margin in margins)))
    terms = cells / min(margin.size for margin in margins)
    return _larger(tolerance / (2 * len(margins)), _rounding(eps, 4 + terms**0.5 / 2))


def attainable(margins: Margins, tolerance: Any, eps: float) -> Any:
    """The tolerance, or as near to it as margins that are rounded to `eps` allow."""
    tolerance = _larger(tolerance, _rounding(eps, 32))
    for *_, gaps in shared_sums(margins):
        tolerance = _larger(tolerance, 2 * len(margins) * gaps.max())
    return tolerance


def _rounding(eps: float, roundings: float) -> float:
    """Sums are taken in float32 at the least, even if they are kept in less."""
    return 2 * eps + roundings * min(eps, float(np.finfo(np.float32).eps))


def _larger(a: Any, b: Any) -> Any:
    """In operators that NumPy and JAX share."""
    return a + (b > a) * (b - a)
