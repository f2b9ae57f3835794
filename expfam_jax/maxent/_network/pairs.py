"""Sums over all pairs of nodes, taken tile by tile over pairs of classes of like nodes."""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Kind
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import in_float64, in_threads
from expfam_jax._core.names import stored_as
from expfam_jax._core.xla import stored
from expfam_jax.families import Bernoulli, Distribution, Exponential, Geometric

EDGES: dict[str, type[Distribution]] = {
    "binary": Bernoulli,
    "integer": Geometric,
    "real": Exponential,
}
"""The family of one edge."""

# A tile's side is a multiple of the first, so that networks share programs, and at most the second.
_TILE_UNIT, _TILE = 128, 512
# Up to so many pairs of classes, their curvatures are kept between products with the Hessian.
_KEPT = 2**24
# Ranks are sums of fractions, and closer than this they are equal.
_TIED = 1e-9


@stored_as("NetworkSide")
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


class Pairs(NamedTuple, Generic[Kind]):
    """Ordered pairs of different nodes. Where an edge is not `free`, η is a harmless −1."""

    size: Kind
    eta: Kind
    free: Kind
    sure: Kind

    @classmethod
    def of(cls: Any, rows: Side, columns: Side) -> "Pairs":
        size = rows.size * (columns.size - (rows.number == columns.number))
        rank, some = rows.rank + columns.rank, size > 0
        free = some & (abs(rank) < _TIED)
        where = jnp.where if isinstance(size, jax.Array) else np.where
        return cls(size, where(free, rows.theta + columns.theta, -1.0), free, some & (rank > _TIED))


def partners(own: Side, other: Side) -> tuple[np.ndarray, np.ndarray]:
    """How many free edges the nodes of each class have in all, and how many sure ones."""
    order = np.argsort(other.rank)
    below = np.append(0, other.size[order].cumsum())
    low, high = (below[np.searchsorted(other.rank[order], t - own.rank)] for t in (-_TIED, _TIED))
    free, sure = high - low, below[-1] - high
    if own.number[0] == other.number[0]:
        loop = own.rank + other.rank
        free, sure = free - (abs(loop) < _TIED), sure - (loop > _TIED)
    return own.size * free, own.size * sure


def log_partition(edges: str, pairs: Pairs[jax.Array]) -> list[Array]:
    """The free edges' A, and its derivative."""
    found = jnp.vectorize(jax.value_and_grad(functools.partial(_a, edges)))(pairs.eta)
    return [each * pairs.size * pairs.free for each in found]


def entropy(edges: str, pairs: Pairs[jax.Array]) -> list[Array]:
    return [pairs.size * pairs.free * _member(edges, pairs)._entropy()]


def kl(edges: str, p: Pairs[jax.Array], q: Pairs[jax.Array]) -> list[Array]:
    theirs = _member(edges, q)
    surprise = jnp.inf if edges == "real" else -theirs._log_prob(p.sure * 1.0, q.free)
    with_free = jnp.where(p.free, _member(edges, p)._kl(theirs), surprise)
    each = jnp.where(q.free, with_free, jnp.where(p.free | (p.sure != q.sure), jnp.inf, 0))
    return [jnp.where(p.size > 0, p.size * each, 0)]


def over_pairs(
    terms: Callable[..., list[Array]], edges: str, *networks: tuple[Side, Side]
) -> tuple[np.ndarray, np.ndarray]:
    """Each of the `terms` summed for each class of rows, and for each class of columns."""
    tiling = _Tiling(*networks)
    return tiling.sum(lambda i, j: tiling.run(_sums, (terms, edges), i, j))


def curvature(edges: str, sides: tuple[Side, Side]) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    """The products of W and of Wᵀ with two vectors, where W holds the sums of A″ over pairs."""
    tiling = _Tiling(sides)
    tile: Callable[[int, int], jax.Array] = functools.partial(tiling.run, _variances, (edges,))
    if len(sides[0].size) * len(sides[1].size) <= _KEPT:
        tile = functools.cache(tile)

    def products(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        u, v = tiling.cut(rows), tiling.cut(columns)
        return tiling.sum(lambda i, j: _products(tile(i, j), u[i], v[j]))

    return products


class _Tiling:
    """The classes of some networks on the same nodes, padded with empty ones to whole tiles."""

    def __init__(self, *networks: tuple[Side, Side]) -> None:
        self.shape = [len(side.size) for side in networks[0]]
        self.side = min(-(-max(self.shape) // _TILE_UNIT) * _TILE_UNIT, _TILE)
        self.rows, self.columns = (self.cut(np.array(ends)) for ends in zip(*networks, strict=True))

    def cut(self, values: np.ndarray) -> np.ndarray:
        *others, count = values.shape
        padded = np.zeros((*others, -(-count // self.side), self.side))
        padded.reshape(*others, -1)[..., :count] = values
        return np.moveaxis(padded, -2, 0)

    def run(self, fn: Callable[..., Any], options: tuple[Any, ...], i: int, j: int) -> Any:
        return _on_tile(fn, options, self.rows[i], self.columns[j])

    def sum(self, tile: Callable[[int, int], Any]) -> tuple[np.ndarray, np.ndarray]:
        def strip(i: int) -> Any:
            found = [tuple(map(np.asarray, tile(i, j))) for j in range(len(self.columns))]
            return sum(each[0] for each in found), np.hstack([each[1] for each in found])

        by_row, by_column, strips = [], np.zeros(()), range(len(self.rows))
        with in_float64():
            for own, shared in in_threads(strip, strips) if len(strips) > 1 else [strip(0)]:
                by_row.append(own)
                by_column = by_column + shared
        return np.hstack(by_row)[..., : self.shape[0]], by_column[..., : self.shape[1]]


def _a(edges: str, eta: jax.Array) -> jax.Array:
    return EDGES[edges]._sized_family()._a(eta[None])


def _member(edges: str, pairs: Pairs[jax.Array]) -> Distribution:
    return EDGES[edges]._from_natural(EDGES[edges]._sized_family(), pairs.eta[..., None])


def _sums(
    terms: Callable[..., list[jax.Array]], edges: str, *pairs: Pairs[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    found, ones = stored(terms(edges, *pairs)), np.ones(len(pairs[0].size))
    return jnp.stack([each @ ones for each in found]), jnp.stack([ones @ each for each in found])


def _variances(edges: str, pairs: Pairs[jax.Array]) -> Array:
    second = jax.grad(jax.grad(functools.partial(_a, edges)))
    return jnp.vectorize(second)(pairs.eta) * pairs.size * pairs.free


@compiled(effort="quick")
def _products(tile: Array, rows: Array, columns: Array) -> tuple[Array, Array]:
    return tile @ columns, rows @ tile


@compiled(static_argnums=(0, 1), effort="quick")
def _on_tile(fn: Callable[..., Any], options: tuple[Any, ...], rows: Array, columns: Array) -> Any:
    ends = zip(rows[..., None], columns, strict=True)
    return fn(*options, *(Pairs.of(Side(*a), Side(*b)) for a, b in ends))
