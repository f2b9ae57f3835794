"""Sums over whole numbers of a mass that has no formula for them, with a fixed number of terms.

A short range is summed term by term. In a long one, smooth cutoffs part the terms near the two ends
from the rest, whose sum then equals their integral to rounding.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.errors import nan_unless
from expfam_jax._special.functions.normal_tails import Pair, both_tails
from expfam_jax._special.quadrature import gauss
from expfam_jax._special.roots import bisect
from expfam_jax.families._base.batching import trailing
from expfam_jax.families._scalar.tails import Tails, of_counts

LogMass = Callable[[Array], Array]
"""Smooth between the whole numbers, and −inf where the nearest one is outside the support."""

TERMS = 512
DROP = 45.0
"""Terms that are this far below the greatest, in logarithms, are left out."""
_DIRECT, _CUTOFF, _WIDTH = 32, 14, 1.5


class Bulk(NamedTuple):
    """Whole numbers: the ends of the support, those of nearly all the mass, and the mode."""

    low: Array
    high: Array
    first: Array
    last: Array
    mode: Array


@functools.cache
def rule(dtype: np.dtype) -> np.ndarray:
    """A row for each term of a sum, for `node`.

    From each end to the middle come single terms, the cutoff, even steps in the logarithm, and
    even steps. A row has its number, then the point's distance from the end and its weight, each
    as multiples of one, of the span and of the exponential, and then the exponential's argument.
    """
    nodes, weights = gauss(16)
    (u, du), (v, dv) = (
        (((np.arange(n)[:, None] + nodes) / n).ravel(), np.tile(weights, n) / n) for n in (4, 6)
    )
    parts: list[Any] = [
        (np.arange(_DIRECT), 0, 0, 1, 0, 0, 0),
        (2 * _CUTOFF * u, 0, 0, 2 * _CUTOFF * du, 0, 0, 0),
        (0, 0, 1, 0, 0, dv, v),
        (0, 0.1 + 0.4 * u, 0, 0, 0.4 * du, 0, 0),
    ]
    half = np.vstack([np.column_stack(np.broadcast_arrays(*part)) for part in parts])
    return np.column_stack([np.arange(TERMS), np.vstack([half, half])]).astype(dtype)


def node(row: Any, first: Array, last: Array) -> Pair:
    """A point and its weight, in the sum from `first` to `last`."""
    number, span = row[0], jnp.maximum(last - first, TERMS)
    growth = jnp.log(span / (20 * _CUTOFF))
    rising = 2 * _CUTOFF * jnp.exp(growth * row[7])
    inset = row[1] + row[2] * span + row[3] * rising
    past = jnp.where(number % (TERMS // 2) < _DIRECT, inset - _CUTOFF, _CUTOFF - inset)
    width = row[4] + row[5] * span + row[6] * rising * growth
    width *= lax.erfc(past / (_WIDTH * 2**0.5)) / 2
    short, each = last - first < TERMS, first + number
    x = jnp.where(number < TERMS // 2, first + inset, last - inset)
    return jnp.where(short, jnp.minimum(each, last), x), jnp.where(short, each <= last, width)


def place(first: Array, last: Array) -> Pair:
    """All points along a first axis, and their weights."""
    first, last = lax.stop_gradient(jnp.broadcast_arrays(first, last))
    return node(trailing(rule(first.dtype).T, first.ndim + 2), first, last)


def reach(holds: Callable[[Array], Array], start: Array, direction: Any) -> Array:
    """The furthest whole number from `start` up to which a condition holds."""
    zero, bits = 0 * start * direction, jnp.finfo(start.dtype).nmant + 1
    steps = bisect(lambda n: ~holds(start + direction * n), zero, zero + 2.0**bits, whole=True)[0]
    return start + direction * steps


def find(mass: LogMass, hints: Array) -> Bulk:
    """For one member. `hints` are whole numbers that may be in the support."""
    fixed = lambda k: lax.stop_gradient(mass(k))  # noqa: E731
    bits, hints = jnp.finfo(hints.dtype).nmant, lax.stop_gradient(hints)
    sizes = np.unique(np.append(np.arange(1, 256), np.round(2 ** np.arange(8, bits, 1 / 8))))
    grid: Any = np.concatenate([-1 * sizes, [0], sizes]).astype(hints.dtype)
    grid = jnp.append(grid, jnp.where(jnp.isfinite(hints), hints, 0))
    values, sides = fixed(grid), np.array([-1, 1], grid.dtype)
    best = grid[values.argmax()]
    rises = reach(lambda k: fixed(k) > fixed(k - sides), best, sides)
    mode = rises[fixed(rises).argmax()]
    mode = jnp.where(fixed(mode) > values.max(), mode, best)

    def ends(level: Callable[[Array], Any]) -> Array:
        marked = jnp.where(values > level(grid), grid, mode)
        return reach(lambda k: fixed(k) > level(k), jnp.stack([marked.min(), marked.max()]), sides)

    support = ends(lambda k: -np.inf)
    support = jnp.where(abs(support) < 2.0**bits, support, sides * np.inf)
    first, last = ends(lambda k: fixed(mode) - DROP - jnp.log1p(abs(k - mode)))
    total = _log_sum(fixed, first, last, mode)
    sound = abs(total) < (1e-7 if total.dtype == np.float64 else 1e-3)
    return Bulk(*(nan_unless(sound, each) for each in (*support, first, last, mode)))


def expect(mass: LogMass, bulk: Bulk, fn: Callable[[Array], Array]) -> Array:
    """For one member. NaN where the tails are too heavy for it."""
    x, weights = place(bulk.first, bulk.last)
    x, weights = _possible(mass, x, weights, bulk.mode)
    weights *= jnp.exp(mass(x))
    terms, ends = weights * fn(x) / weights.sum(), jnp.stack([bulk.first, bulk.last])
    lost = jnp.exp(mass(ends)) * abs(fn(ends) * (ends - bulk.mode)) * (ends != jnp.stack(bulk[:2]))
    return nan_unless(lost.sum() <= 1e-9 * (abs(terms).sum() + 1e-9), terms.sum())


def tails(mass: LogMass, bulk: Bulk) -> Tails:
    def inner(k: Array) -> Pair:
        lower = k < bulk.mode
        start, direction = jnp.where(lower, k, k + 1), jnp.where(lower, -1, 1).astype(k.dtype)
        start = lax.stop_gradient(start)
        outer = jnp.where(lower, jnp.minimum(start, bulk.first), jnp.maximum(start, bulk.last))
        # A gap in the support is stepped over, if it is short.
        ahead = outer + direction * trailing(jnp.arange(8, dtype=k.dtype), outer.ndim + 1)
        level = lax.stop_gradient(jnp.maximum(mass(start), mass(ahead).max(axis=0))) - DROP
        end = reach(
            lambda j: lax.stop_gradient(mass(j)) > level - jnp.log1p(abs(j - start)),
            outer,
            direction,
        )
        end = jnp.clip(end + 64 * direction, bulk.low, bulk.high)
        return both_tails(
            _log_sum(mass, jnp.minimum(start, end), jnp.maximum(start, end), bulk.mode), lower
        )

    return of_counts(inner, bulk.mode, (bulk.last - bulk.first) / 20, bulk.low, bulk.high)


def _possible(mass: LogMass, x: Array, weights: Array, safe: Array) -> Pair:
    possible = (lax.stop_gradient(mass(x)) > -np.inf) & (weights > 0)
    return jnp.where(possible, x, safe), jnp.where(possible, weights, 0)


def _log_sum(mass: LogMass, first: Array, last: Array, safe: Array) -> Array:
    x, weights = _possible(mass, *place(first, last), safe)
    return jax.nn.logsumexp(mass(x) + jnp.log(weights), axis=0)
