"""A CRF's loss, Σ A − ηᵀφ over its sequences, with unary potentials that are linear in features."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import in_float64, in_threads, is_accelerated, threads
from expfam_jax._core.padding import padded, padded_size, padded_sizes
from expfam_jax.families._structured import recursion
from expfam_jax.models._crf.matrices import Matrix, both_ways, map_entries, times
from expfam_jax.optimize._drivers import Eager
from expfam_jax.optimize._objective import Evaluation, Products

# Fewer tokens than this are not worth a thread.
_TOKENS_PER_THREAD = 4096
# A token costs about as much as so many rows of a simple fit.
_TOKEN = 16


class Lanes(NamedTuple):
    """Some sequences, packed side by side so that each step of the recursion serves many."""

    x: Matrix
    """The features, with a row for each entry of `first`."""
    transposed: Matrix
    first: Array
    """Of shape (steps, lanes): where a sequence starts."""
    used: Array
    size: Array | np.floating
    """That of the largest feature."""


class Objective:
    """Of a table with the transitions above the weights, flattened.

    A constant added to a feature's weights changes no chance. The penalty is on the centred
    weights, so that such directions have no curvature at all, and cost the solver nothing.
    """

    def __init__(self, x: Any, y: np.ndarray, lengths: np.ndarray, alpha: float) -> None:
        self.alpha, self.labels, self.width = alpha, y.max() + 1, padded_size(x.shape[1], len(y))
        starts, order = lengths.cumsum() - lengths, np.argsort(lengths, kind="stable")
        count = 1 if is_accelerated() else min(threads(), len(y) // _TOKENS_PER_THREAD + 1)
        # Like lengths go together, so that little is padding.
        cuts = np.searchsorted(lengths[order].cumsum(), np.arange(1, count) * len(y) / count)
        parts = list(filter(len, np.split(order, cuts)))
        self.parts = _each(lambda i: _packed(x, starts[i], lengths[i], self.width), parts)
        follows, pairs = np.ones(len(y), bool), np.zeros((self.labels,) * 2)
        follows[starts] = False
        np.add.at(pairs, (np.roll(y, 1)[follows], y[follows]), 1)
        self.observed = np.append(pairs, x.T @ np.eye(self.labels)[y])

    def split(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights and the transitions."""
        return _potentials(v.reshape(-1, self.labels))

    def __call__(self, v: np.ndarray, _: bool) -> Evaluation:
        table, run = self._table(v), Eager().run
        scaled, roughly_scaled = (
            bool(recursion.is_scalable(table[: self.labels].astype(dtype))) for dtype in "df"
        )
        found = _each(lambda lanes: _log_partition(lanes, table, scaled), self.parts)
        values, grads, chances = zip(*found, strict=True)
        value, grad, loss = run(_loss, values, grads, self._table(self.observed), table, self.alpha)

        def hessian() -> Products[np.ndarray]:
            pairs = list(zip(self.parts, chances, strict=True))
            found = _each(lambda part: _hessian(*part, table, roughly_scaled), pairs)

            def product(u: np.ndarray) -> np.ndarray:
                along = self._table(u)
                images = _each(lambda part: _product(*part[1:], along, roughly_scaled), found)
                return run(_with_penalty, images, along, self.alpha)[: len(v)]

            diagonal = run(_diagonal, [part[0] for part in found], grads, self.alpha)
            return Products(product, diagonal[: len(v)])

        return Evaluation(value, grad[: len(v)], hessian, loss)

    def _table(self, v: np.ndarray) -> np.ndarray:
        return padded(v.reshape(-1, self.labels), self.labels + self.width, 0)


def _each(fn: Callable[[Any], Any], parts: list[Any]) -> list[Any]:
    with in_float64():
        return list(in_threads(fn, parts)) if len(parts) > 1 else [fn(parts[0])]


def _packed(x: Any, starts: np.ndarray, lengths: np.ndarray, width: int) -> Lanes:
    """On the default device."""
    offsets, span = lengths.cumsum() - lengths, max(min(6 * lengths.max(), 256), lengths.max(), 32)
    lane = offsets // span
    position = offsets - offsets[np.searchsorted(lane, lane)]
    within = np.arange(lengths.sum()) - offsets.repeat(lengths)
    step, lane = position.repeat(lengths) + within, lane.repeat(lengths)
    # Few shapes, so that folds of one data set share their programs.
    counts = [int(step.max()) + 1, int(lane.max()) + 1][: 1 + lane.any()]
    shape = (*padded_sizes(*counts, width=_TOKEN, degree=len(counts)), 1)[:2]
    used, first = np.zeros(shape, bool), np.ones(shape, bool)
    used[step, lane], first[step, lane] = True, within == 0
    own = x[starts.repeat(lengths) + within]
    matrices = both_ways(own, step * shape[1] + lane, (used.size, width))
    return jax.device_put(Lanes(*matrices, first, used, abs(own).max() or np.float64(1)))


def _potentials(table: Any) -> tuple[Any, Any]:
    weights, pairwise = table[table.shape[1] :], table[: table.shape[1]]
    return weights - weights.mean(axis=1, keepdims=True), pairwise - pairwise.mean()


def _centred(table: Array) -> jax.Array:
    return jnp.vstack(_potentials(table)[::-1]).ravel()


def _loss(values: Any, grads: Any, observed: Array, table: Array, alpha: float) -> Any:
    """With the penalty, its gradient, and without the penalty."""
    centred = _centred(table)
    loss, grad = sum(values) - centred @ observed.ravel(), [*grads, -observed]
    return loss + alpha * (centred @ centred) / 2, _with_penalty(grad, table, alpha), loss


def _with_penalty(parts: list[Array], table: Array, alpha: float) -> Array:
    return _centred(sum(parts, alpha * table))


def _diagonal(spreads: list[Array], grads: list[Array], alpha: float) -> Array:
    """A transition's expected count stands for its variance."""
    counts = sum(grad[: grad.shape[1]] for grad in grads)
    return jnp.append(counts, sum(spreads)) + alpha


def _expected(lanes: Lanes, scaled: bool, scores: jax.Array, pairwise: jax.Array) -> Any:
    """The gradient of A in the potentials, and A."""
    unary, used = scores.reshape(*lanes.first.shape, -1).mT, lanes.used[:, None]
    unary = jnp.where(used, unary, recursion.idle(len(pairwise), unary.dtype)[:, None])
    found = (recursion.in_chances if scaled else recursion.expected)(unary, pairwise, lanes.first)
    return ((found.unary * used).mT.reshape(scores.shape), found.pairwise), found.value


@compiled(static_argnums=2)
def _log_partition(lanes: Lanes, table: jax.Array, scaled: bool) -> Any:
    """A, its gradient, and the tokens' scores with the chance of each label."""
    weights, pairwise = _potentials(table)
    scores = times(lanes.x, weights, lanes.first.size)
    (nodes, pairs), value = _expected(lanes, scaled, scores, pairwise)
    return value, jnp.vstack([pairs, times(lanes.transposed, nodes, len(weights))]), (scores, nodes)


def _linear(lanes: Lanes, scaled: bool, *potentials: jax.Array) -> Any:
    return jax.linearize(lambda *a: _expected(lanes, scaled, *a)[0], *potentials)[1]


@compiled(static_argnums=3)
def _hessian(
    lanes: Lanes, tokens: tuple[jax.Array, jax.Array], table: jax.Array, scaled: bool
) -> Any:
    """About its diagonal in the weights, and what `_product` needs.

    Newton's direction needs few digits, and float32 halves the time of finding it. Of the linear
    map only the arrays are given, since its structure is a trace, which no stored program can hold.
    """
    (scores, nodes), (weights, pairwise) = tokens, _potentials(table)
    spread = times(map_entries(jnp.square, lanes.transposed), nodes * (1 - nodes), len(weights))
    x, transposed = (map_entries(lambda a: jnp.float32(a / lanes.size), m) for m in lanes[:2])
    linear = _linear(lanes, scaled, jnp.float32(scores), jnp.float32(pairwise))
    return spread, lanes._replace(x=x, transposed=transposed), jax.tree.leaves(linear)


@compiled(static_argnums=3)
def _product(rough: Lanes, arrays: list[jax.Array], along: jax.Array, scaled: bool) -> jax.Array:
    """The map is traced again for its structure alone, and the compiler drops the rest."""
    weights, pairwise = _potentials(along)
    scores = times(rough.x, jnp.float32(weights * rough.size), rough.first.size)
    change = scores, jnp.float32(pairwise)
    structure = jax.tree.structure(_linear(rough, scaled, *change))
    nodes, pairs = jax.tree.unflatten(structure, arrays)(*change)
    return jnp.vstack([pairs, times(rough.transposed, nodes, len(weights)) * rough.size])
