"""Sums over all pairs of nodes, taken tile by tile over pairs of classes of like nodes."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array
from expfam_jax._core.devices import host_float64
from expfam_jax._core.xla import quick_to_compile, stored
from expfam_jax._rows.streamed import threads
from expfam_jax.families import Bernoulli, Distribution, Exponential, Geometric

EDGES: dict[str, type[Distribution]] = {
    "binary": Bernoulli,
    "integer": Geometric,
    "real": Exponential,
}
"""The family of one edge."""

# A tile of this many classes a side stays in cache, and networks of all sizes share its program.
_TILE = 256
# Ranks are sums of fractions, and closer than this they are equal.
_TIED = 1e-9


class Side(NamedTuple):
    """The classes at one end of the edges.

    An edge has η = the sum of its ends' `theta`. But it is surely there where the sum of their
    `rank` is positive, and surely absent where that is negative.
    """

    size: Array
    number: Array
    """Equal on the two sides for classes that hold the same nodes."""
    rank: Array
    theta: Array

    def take(self, index: Any) -> "Side":
        return Side(*(each[index] for each in self))


class Pairs(NamedTuple):
    """Ordered pairs of different nodes. Where an edge is not `free`, η is a harmless −1."""

    size: Array
    eta: Array
    free: Array
    sure: Array

    @classmethod
    def of(cls, rows: Side, columns: Side) -> "Pairs":
        size = rows.size * (columns.size - (rows.number == columns.number))
        rank, some = rows.rank + columns.rank, size > 0
        free = some & (abs(rank) < _TIED)
        where = jnp.where if isinstance(size, jax.Array) else np.where
        return cls(size, where(free, rows.theta + columns.theta, -1.0), free, some & (rank > _TIED))


def counts(edges: str, pairs: Pairs) -> list[Array]:
    return [pairs.size * pairs.free, pairs.size * pairs.sure]


def log_partition(edges: str, pairs: Pairs) -> list[Array]:
    """The free edges' A, with its first and second derivative."""
    a = jax.value_and_grad(functools.partial(_a, edges))
    (value, mean), (_, variance) = jnp.vectorize(lambda e: jax.jvp(a, (e,), (1.0,)))(pairs.eta)
    return [each * pairs.size * pairs.free for each in (value, mean, variance)]


def hessian_product(edges: str, pairs: Pairs, along: Pairs) -> list[Array]:
    return [log_partition(edges, pairs)[2] * along.eta]


def entropy(edges: str, pairs: Pairs) -> list[Array]:
    return [pairs.size * pairs.free * _member(edges, pairs)._entropy()]


def kl(edges: str, p: Pairs, q: Pairs) -> list[Array]:
    theirs = _member(edges, q)
    surprise = jnp.inf if edges == "real" else -theirs._log_prob(p.sure * 1.0, q.free)
    with_free = jnp.where(p.free, _member(edges, p)._kl(theirs), surprise)
    each = jnp.where(q.free, with_free, jnp.where(p.free | (p.sure != q.sure), jnp.inf, 0))
    return [jnp.where(p.size > 0, p.size * each, 0)]


def over_pairs(
    terms: Callable[..., list[Array]], edges: str, *networks: tuple[Side, Side]
) -> tuple[np.ndarray, np.ndarray]:
    """Each of the `terms` summed for each class of rows, and for each class of columns."""
    rows, columns = (_tiles(sides) for sides in zip(*networks, strict=True))

    def strip(own: Any) -> tuple[np.ndarray, np.ndarray]:
        with host_float64():
            found = [jax.device_get(_program(terms, edges)(own, other)) for other in columns]
        return sum(f[0] for f in found), np.hstack([f[1] for f in found])  # type: ignore[return-value]

    by_row, by_column = [], np.zeros(())
    with ThreadPoolExecutor(threads()) as pool:
        for own, shared in (pool.map if len(rows) > 1 else map)(strip, rows):
            by_row.append(own)
            by_column = by_column + shared
    n, m = (len(side.size) for side in networks[0])
    return np.hstack(by_row)[:, :n], by_column[:, :m]


def _a(edges: str, eta: Array) -> Array:
    return EDGES[edges]._sized_family()._a(eta[None])


def _member(edges: str, pairs: Pairs) -> Distribution:
    return EDGES[edges]._from_natural(EDGES[edges]._sized_family(), pairs.eta[..., None])


def _tiles(sides: tuple[Side, ...]) -> np.ndarray:
    """Of shape (tiles, networks, fields, classes). Classes that only pad are empty."""
    count = len(sides[0].size)
    padded = np.zeros((len(sides), len(Side._fields), -(-count // _TILE) * _TILE))
    padded[..., :count] = sides
    return np.moveaxis(padded.reshape(*padded.shape[:2], -1, _TILE), 2, 0).copy()


@functools.cache
def _program(terms: Callable[..., list[Array]], edges: str) -> Callable[..., Any]:
    def sums(rows: Array, columns: Array) -> tuple[Array, Array]:
        ends = zip(rows[..., None], columns, strict=True)
        found = stored(jnp.stack(terms(edges, *(Pairs.of(Side(*a), Side(*b)) for a, b in ends))))
        return found @ np.ones(_TILE), np.ones(_TILE) @ found

    return jax.jit(sums, compiler_options=quick_to_compile(optimised=True))
