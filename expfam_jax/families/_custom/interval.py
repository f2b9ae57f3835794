"""A family on an interval, whose A is a quadrature that knows when it is not good enough.

Each piece is mapped onto the line by a double exponential, so that the trapezoid rule converges
quickly, also towards an infinite end or one where the density is infinite.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax._core.arrays import as_float, is_traced
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape, as_count
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.names import stored_as
from expfam_jax._special.samplers.bits import uniform
from expfam_jax._special.samplers.rejection import first_accepted
from expfam_jax.families._custom.table import (
    Table,
    TableMember,
    chooser,
    row_logits,
    table_family,
    tabulate,
)
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._family import Family
from expfam_jax.families._scalar import numerical
from expfam_jax.families._scalar.tails import Tails

_REACH = 4.5  # to within 1e-30 of a finite end, and to 1e30 towards an infinite one
_CURE = (
    "The density may have no finite integral, or one that the quadrature cannot resolve. For a "
    "narrow peak or a kink, add edges to `interval` around it or at it, or raise `nodes`. A "
    "density may be steeply infinite only at an edge at zero."
)


def on_interval(
    statistic: Callable[..., Any],
    interval: Any,
    *,
    log_base: Callable[..., Any] | None = None,
    init: Any = None,
    nodes: int = 2048,
) -> Family:
    """The family h(x) exp(ηᵀφ(x) − A(η)) on an interval, where A is a quadrature.

    Its domain is the η at which the quadrature's error estimate is under 1e-10 (3e-5 in float32).
    Its members have `mean`, `variance`, `entropy` and `sample`. Build it outside `jax.jit`.

    Args:
        statistic: φ of one number.
        interval: (low, high), either of which may be infinite. Edges between them split it into
            pieces: put one at each kink or jump of φ or h, and around a narrow peak.
        log_base: log h of one number; zero by default.
        init: Any η in the domain. By default zero, −1 in one entry, or −1 in all.
        nodes: Quadrature nodes in each piece.
    """
    if is_traced(interval):
        raise TypeError("`interval` is traced. Build the family outside the transform.")
    edges = np.asarray(as_float("interval", interval))
    if edges.ndim != 1 or len(edges) < 2 or not np.all(edges[1:] > edges[:-1]):
        raise ValueError(f"`interval` must be two or more increasing numbers, but it is {edges}.")
    if np.isinf(edges).all():
        edges = np.insert(edges, 1, 0)
    table = _tabulate(statistic, log_base, edges, as_count("nodes", nodes, 64) // 2 * 2 + 1)
    size, resolved = table.features.shape[1], Partial(_is_resolved, table, jnp.asarray(edges))
    starts = [np.zeros(size), *-np.eye(size), -np.ones(size)] if init is None else [init]
    if np.size(starts[0]) != size:
        raise ValueError(f"`init` must have {size} entries, as φ has, but has {np.size(init)}.")
    good = [bool(resolved(jnp.asarray(start, edges.dtype).ravel())) for start in starts]
    if not any(good):
        tried = "no default does. Give one" if init is None else f"{init} does not"
        raise ValueError(f"`init` must lie in the domain, but {tried}. {_CURE}")
    support = Partial(_is_between, jnp.asarray(edges))
    start = starts[good.index(True)]
    family = table_family(table, statistic, log_base, start, support=support, domain=resolved)
    return family._replace(_member=_IntervalMember, _data=(table, jnp.asarray(edges)))


class _IntervalMember(TableMember):
    _domain_cure: ClassVar = _CURE
    _exact_domain: ClassVar = False

    @property
    def _edges(self) -> Array:
        return self._family._data[1]

    def _expect(self, weights: Array, values: Array, power: int) -> Array:
        """NaN where the tails are too heavy for this moment."""
        terms = jnp.where(weights > 0, weights * values * values ** (power - 1), 0)
        shares = abs(terms) / jnp.sum(abs(terms))
        lost = _beyond_ends(self._table, self._edges, shares)
        return nan_unless(lost < _goal(self._table), terms.sum())

    def _sample(self, key: Array, shape: Shape) -> Array:
        """By rejection from a step function between the nodes, raised by their curvature."""
        family, table, edges, eta = jax.lax.stop_gradient(
            (self._family, self._table, self._edges, self._eta)
        )
        eta = jnp.where(self._valid()[..., None], eta, family._start(eta.dtype))
        eta, count = eta.reshape(-1, family._size), len(table.points) // (len(edges) - 1)
        logits = jax.vmap(lambda e: row_logits(table.features, table.log_mass, e)[0])(eta)
        top, pieces = jnp.argmax(logits, axis=1), logits.reshape(len(eta), -1, count)
        bend = jnp.fmin(abs(jnp.diff(pieces, 2)), 1)
        bend = jnp.pad(bend, [(0, 0), (0, 0), (1, 1)], constant_values=1)
        raised = pieces + bend
        roof = jnp.maximum(raised[..., 1:], raised[..., :-1]).reshape(len(eta), -1)
        choose, step = chooser(jnp.exp(roof)), 2 * _REACH / (count - 1)

        def propose(key: Array, row: Array) -> tuple[Array, Array]:
            which, where, height = (uniform(key, row.shape, eta.dtype, i) for i in range(3))
            cell = choose(row, which)
            piece, node = jnp.divmod(cell, count - 1)
            t = (node - count // 2 + where) * step
            x, log_width = _place(edges[piece], edges[piece + 1], t, step)
            phi, log_h = family._terms(x, x.dtype, 0)
            logit = jnp.sum((phi - table.features[top[row]]) * eta[row], axis=1)
            logit += log_h + log_width - table.log_mass[top[row]]
            return x, (jnp.log(height) <= logit - roof[row, cell]) & (logit < jnp.inf)

        draws = first_accepted(key, propose, self._positions(), shape=shape)
        return numerical.with_slopes(self, draws)

    def _likeliest(self) -> Array:
        return Distribution._likeliest(self)

    def _tails(self) -> Tails:
        return Distribution._tails(self)

    def _is_discrete(self) -> bool:
        return False

    def _landmarks(self) -> Any:
        return self._edges


@compiled(static_argnums=3)
def _place(low: Array, high: Array, t: Array, step: float) -> tuple[Array, Array]:
    """The point for t, and the log of the length that one step there stands for."""
    s = math.pi / 2 * jnp.sinh(t)
    inset = (high - low) * jax.nn.sigmoid(-abs(s))
    x = jnp.where(s < 0, low + inset, high - inset)
    log_slope = jnp.log(high - low) - jax.nn.softplus(s) - jax.nn.softplus(-s)
    x = jnp.where(high == np.inf, low + jnp.exp(s), jnp.where(low == -np.inf, high - jnp.exp(s), x))
    log_slope = jnp.where(high - low == np.inf, s, log_slope)
    return x, log_slope + jnp.log(math.pi / 2 * step * jnp.cosh(t))


def _tabulate(statistic: Any, log_base: Any, edges: np.ndarray, count: int) -> Table:
    step, low, high = 2 * _REACH / (count - 1), edges[:-1, None], edges[1:, None]
    t = ((np.arange(count) - count // 2) * step).astype(edges.dtype)
    placed = _place(low, high, t, step)
    x, log_width = (np.asarray(a).ravel() for a in placed)
    features, log_h = map(np.asarray, tabulate(statistic, log_base, jnp.asarray(x)))
    # Nodes that overflow, or round onto an edge where φ is infinite, are left out. The domain then
    # holds only members with no mass next to them.
    kept = np.all(abs(features) < np.finfo(x.dtype).max ** 0.45, axis=1) & np.isfinite(log_h)
    features, log_h = np.where(kept[:, None], features, 0), np.where(kept, log_h, 0)
    log_mass = np.where(kept, log_h + log_width, -np.inf)
    return Table(*map(jnp.asarray, (x, features, log_h, log_mass)))


@stored_as("interval_is_resolved")
@compiled
def _is_resolved(table: Table, edges: Array, eta: Array) -> Array:
    weights = table.weights(eta)
    pieces = weights.reshape(len(edges) - 1, -1)
    halved = abs(pieces[:, ::2].sum(axis=1) - pieces[:, 1::2].sum(axis=1)).sum()
    # Both halves agree on a peak midway between two nodes, however narrow it is.
    return (halved + _beyond_ends(table, edges, weights) < _goal(table)) & (weights.max() < 0.25)


def _beyond_ends(table: Table, edges: Array, weights: Array) -> Array:
    """About the mass past the last nodes that were kept."""
    kept = (table.log_mass > -np.inf).reshape(len(edges) - 1, -1)
    padded = jnp.pad(kept, [(0, 0), (1, 1)])
    last = ~(padded[:, 2:] & padded[:, :-2])
    return jnp.sum(jnp.where(last.ravel(), weights, 0)) * (kept.shape[1] / 32)


def _goal(table: Table) -> float:
    """By the precision that the nodes were placed in, which a wider η cannot improve."""
    return 1e-10 if table.points.dtype == np.float64 else 3e-5


def _is_between(edges: Array, x: Array) -> Array:
    return (x >= edges[0]) & (x <= edges[-1])
