"""Families whose A is a sum over a table of points, and so needs no formula."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax._core.arrays import (
    HIGHEST,
    as_float,
    dot,
    is_traced,
    on_host,
    require,
    require_finite,
)
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape
from expfam_jax._core.names import stored_as
from expfam_jax._special import samplers
from expfam_jax.families._base.batching import over_batch
from expfam_jax.families._base.definition import as_function
from expfam_jax.families._family import Family, NaturalMember
from expfam_jax.families._scalar.tails import Tails, of_points


@stored_as("PointTable")
class Table(NamedTuple):
    points: Array
    features: Array
    log_base: Array
    log_mass: Array
    """log h, plus the log of a quadrature weight; −inf for a row that does not count."""

    def weights(self, eta: Array) -> Array:
        return jax.nn.softmax(row_logits(self.features, self.log_mass, eta)[0])


def on_points(
    statistic: Callable[..., Any], points: Any, *, log_base: Callable[..., Any] | None = None
) -> Family:
    """The family h(x) exp(ηᵀφ(x) − A(η)) on finitely many points, where A is a sum.

    Its members have `mean`, `variance`, `entropy` and `sample`. Build it outside `jax.jit`.

    Args:
        statistic: φ of one point, which reaches it as floats.
        points: Distinct points along the first axis.
        log_base: log h of one point; zero by default.
    """
    if is_traced(points):
        raise TypeError("`points` is traced. Build the family outside the transform.")
    points = as_float("points", points)
    if points.ndim == 0 or len(points) < 2:
        raise ValueError(f"`points` must have two or more rows, but has shape {points.shape}.")
    require_finite("points", points)
    first = np.unique(np.asarray(points), axis=0, return_index=True)[1]
    cure = "Count a repeated point through `log_base`."
    require("points", np.isin(np.arange(len(points)), first), "be distinct", points, cure)
    points = on_host(lambda a: a[first], points)  # in order, for the search in `_is_listed`
    features, log_h = tabulate(statistic, log_base, points)
    usable = np.isfinite(features).all(axis=1) & np.isfinite(log_h)
    cure = "Leave out points that cannot occur."
    require("points", usable[np.argsort(first)], "give a finite φ and log h", cure=cure)
    table = Table(points, features, log_h, log_h)
    init, support = np.zeros(features.shape[1]), Partial(_is_listed, points)
    family = table_family(table, statistic, log_base, init, support=support)
    return family._replace(_member=TableMember, _data=(table,))


def tabulate(statistic: Any, log_base: Any, points: Array) -> tuple[Array, Array]:
    def at_points(name: str, fn: Any) -> Array:
        checked = as_function(name, fn)
        return compiled(jax.vmap(lambda x: jnp.asarray(checked(x), x.dtype).ravel()))(points)

    features = at_points("statistic", statistic)
    if log_base is None:
        return features, jnp.zeros(len(points), points.dtype)
    log_h = at_points("log_base", log_base)
    if log_h.shape[1] != 1:
        raise ValueError(f"`log_base` must return a scalar, but returns {log_h.shape[1]} entries.")
    return features, log_h[:, 0]


def table_family(table: Table, statistic: Any, log_base: Any, init: Any, **more: Any) -> Family:
    _require_independent(table, np.asarray(init, float).ravel())
    return Family(
        log_partition=Partial(_log_partition, table),
        statistic=statistic,
        init=init,
        log_base=log_base,
        event_shape=table.points.shape[1:],
        **more,
    )


def _require_independent(table: Table, init: np.ndarray) -> None:
    features, log_mass = np.asarray(table.features, float), np.asarray(table.log_mass, float)
    scores = features @ init + log_mass
    weights = np.exp(scores - np.logaddexp.reduce(scores))
    centred = features - features[np.argmax(weights)]
    centred = (centred - weights @ centred) * np.sqrt(weights)[:, None]
    rounding = np.finfo(table.features.dtype).eps * np.sqrt(weights @ features**2)
    spreads = np.linalg.svd(centred / np.where(rounding > 0, rounding, 1), compute_uv=False)
    if len(spreads) < features.shape[1] or spreads[-1] < 10:
        raise ValueError(
            "`statistic` must have independent entries, but on this support one is constant or a "
            f"combination of the others, within the rounding of {table.features.dtype}. Drop it, "
            "or subtract the support's offset from x inside `statistic`."
        )


class TableMember(NaturalMember):
    _never_redundant: ClassVar = True
    _numerical: ClassVar = False

    @property
    def _table(self) -> Table:
        return self._family._data[0]

    def _safe_point(self, x: Array) -> Array:
        return self._table.points[jnp.argmax(self._table.log_mass)]

    def _log_prob(self, x: Array, supported: Array) -> Array:
        """Against the likeliest row, as an offset in φ would cancel in ηᵀφ − A."""
        family, table, dtype = self._family, self._table, self._eta.dtype

        def one(eta: Array) -> tuple[Array, Array]:
            logits = row_logits(table.features, table.log_mass, eta)[0]
            top = jnp.argmax(logits)
            return table.features[top], jax.nn.logsumexp(logits) - logits[top] + table.log_mass[top]

        origin, log_total = over_batch(one, (self._eta, 1))
        phi, log_h = family._terms(x, dtype, table.points.ndim - 1)
        return jnp.sum(self._eta * (phi - origin), axis=-1) + log_h - log_total

    def _entropy(self) -> Array:
        def one(eta: Array) -> Array:
            table = self._table
            log_weights = jax.nn.log_softmax(row_logits(table.features, table.log_mass, eta)[0])
            log_density = log_weights - (table.log_mass - table.log_base)
            return -dot(jnp.exp(log_weights), jnp.where(log_weights > -jnp.inf, log_density, 0))

        return over_batch(one, (self._eta, 1))

    def _mean(self) -> Array:
        return self._moments()[0]

    def _variance(self) -> Array:
        return self._moments()[1]

    def _likeliest(self) -> Array:
        return self._table.points[jnp.argmax(self._log_masses(), axis=-1)]

    def _tails(self) -> Tails:
        return of_points(self._table.points, self._log_masses())

    def _classified(self) -> Self:
        return self

    def _is_discrete(self) -> bool:
        return True

    def _log_masses(self) -> Array:
        table = self._table
        return over_batch(
            lambda e: row_logits(table.features, table.log_mass, e)[0], (self._eta, 1)
        )

    def _moments(self) -> tuple[Array, Array]:
        def one(eta: Array) -> tuple[Array, Array]:
            weights = self._table.weights(eta)
            likeliest = self._table.points[jnp.argmax(weights)]
            steps = self._table.points - likeliest
            shift = self._expect(weights, steps, 1)
            return likeliest + shift, self._expect(weights, steps - shift, 2)

        return over_batch(one, (self._eta, 1))

    def _expect(self, weights: Array, values: Array, power: int) -> Array:
        return jnp.tensordot(weights, values**power, 1, precision=HIGHEST)

    def _sample(self, key: Array, shape: Shape) -> Array:
        weights = jax.vmap(self._table.weights)(self._eta.reshape(-1, self._family._size))
        u = samplers.uniform(key, shape, weights.dtype)
        return self._table.points[chooser(weights)(self._positions(), u)]

    def _positions(self) -> Array:
        return jnp.arange(math.prod(self.batch_shape), dtype=np.int32).reshape(self.batch_shape)


def row_logits(features: Array, log_mass: Array, eta: Array) -> tuple[Array, Array]:
    """The rows' logits less that of the likeliest row, and that one.

    Measured from that row, the derivatives of A have no large terms to cancel.
    """
    features = jnp.where((log_mass > -jnp.inf)[:, None], features, 0)
    rough = jnp.argmax(dot(features, eta) + log_mass)  # an offset may swamp the differences
    top = jnp.argmax(dot(features - features[rough], eta) + log_mass)
    logits = dot(features - features[top], eta) + (log_mass - log_mass[top])
    return logits, dot(features[top], eta) + log_mass[top]


def sum_over_rows(features: Array, log_mass: Array, eta: Array) -> Array:
    """A(η)."""
    logits, top = row_logits(features, log_mass, eta)
    return top + jnp.log(jnp.sum(jnp.exp(logits)))


def chooser(weights: Array) -> Callable[[Array, Array], Array]:
    """A function from rows of `weights` and draws on (0, 1] to columns, by a binary search.

    The lightest columns come first, where both the draws and the running sums are finest.
    """
    order = jnp.argsort(weights, axis=1)
    running = jnp.cumsum(jnp.take_along_axis(weights, order, axis=1), axis=1)
    last = weights.shape[1] - 1

    def choose(row: Array, u: Array) -> Array:
        goal, place = u * running[row, last], jnp.zeros(u.shape, np.int32)
        for bit in reversed(range(last.bit_length())):
            further = jnp.minimum(place + (1 << bit), last)
            place = jnp.where(running[row, further - 1] < goal, further, place)
        return order[row, place]

    return choose


@stored_as("table_log_partition")
def _log_partition(table: Table, eta: Array) -> Array:
    return sum_over_rows(table.features, table.log_mass, eta)


def _is_listed(points: Array, x: Array) -> Array:
    if points.ndim == 1:
        return points[jnp.searchsorted(points, x)] == x
    return jnp.any(jnp.all((points == x).reshape(len(points), -1), axis=1))
