"""A CRF's loss, Σ A − ηᵀφ over its sequences, with unary potentials that are linear in features."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import host_float64, threads
from expfam_jax._core.padding import padded_sizes
from expfam_jax.families._structured import recursion
from expfam_jax.optimize._objective import Evaluation, Products

# Fewer tokens than this are not worth a thread.
_TOKENS_PER_THREAD = 4096
# A token costs about as much as so many rows of a simple fit.
_TOKEN = 16


class Lanes:
    """Some sequences, packed side by side so that each step of the recursion serves many.

    A sequence's potentials are not those of one block of rows, so the products with the features
    stay outside the compiled call.
    """

    def __init__(self, x: Any, starts: np.ndarray, lengths: np.ndarray) -> None:
        offsets, span = (
            lengths.cumsum() - lengths,
            max(min(6 * lengths.max(), 256), lengths.max(), 32),
        )
        lane = offsets // span
        position = offsets - offsets[np.searchsorted(lane, lane)]
        within = np.arange(lengths.sum()) - offsets.repeat(lengths)
        step, lane = position.repeat(lengths) + within, lane.repeat(lengths)
        # Few shapes, so that folds of one data set share their programs.
        counts = [int(step.max()) + 1, int(lane.max()) + 1][: 1 + lane.any()]
        shape = (*padded_sizes(*counts, width=_TOKEN, degree=len(counts)), 1)[:2]
        rows, self.used, self.first = (
            np.zeros(shape, int),
            np.zeros(shape, bool),
            np.ones(shape, bool),
        )
        rows[step, lane], self.used[step, lane] = starts.repeat(lengths) + within, True
        self.first[step, lane] = within == 0
        self.x = x[rows.ravel()]
        # Newton's direction needs few digits, and float32 halves the time of finding it.
        self.size = abs(self.x).max() or 1.0
        self.rough = (self.x / self.size).astype(np.float32)
        self.squares = self.x**2

    def look(self, weights: np.ndarray, pairwise: np.ndarray) -> tuple[Any, ...]:
        """A, its gradient in both arguments, and the chance of each label."""
        with host_float64():
            (nodes, pairs), value = _gradient(*self._chain(weights, pairwise, np.float64))
        nodes = np.asarray(nodes)
        return float(value), self.x.T @ nodes, np.asarray(pairs), nodes

    def hessian(self, weights: np.ndarray, pairwise: np.ndarray) -> Any:
        """In the potentials: the point, and the arrays of the linear map there."""
        chain = self._chain(weights, pairwise, np.float32)
        with host_float64():
            return _hessian(*chain), *chain

    def product(self, hessian: Any, weights: np.ndarray, pairwise: np.ndarray) -> Any:
        scores = self.rough @ np.float32(weights * self.size)
        with host_float64():
            nodes, pairs = _apply((scores, np.float32(pairwise)), *hessian)
        return np.float64(self.rough.T @ np.asarray(nodes)) * self.size, np.asarray(pairs)

    def _chain(self, weights: np.ndarray, pairwise: np.ndarray, dtype: Any) -> tuple[Any, ...]:
        scores, pairwise = (np.asarray(a, dtype) for a in (self.x @ weights, pairwise))
        return scores, pairwise, self.first, self.used, bool(recursion.is_scalable(pairwise))


@compiled(static_argnums=4)
def _gradient(scores: Array, pairwise: Array, first: Array, used: Array, scaled: bool) -> Any:
    unary = scores.reshape(*first.shape, -1).mT
    unary = jnp.where(used[:, None], unary, recursion.idle(len(pairwise), unary.dtype)[:, None])
    found = recursion.expected(unary, pairwise, first, scaled=scaled)
    return ((found.unary * used[:, None]).mT.reshape(scores.shape), found.pairwise), found.value


def _linear(scores: Array, pairwise: Array, first: Array, used: Array, scaled: bool) -> Any:
    return jax.linearize(lambda *a: _gradient(*a, first, used, scaled)[0], scores, pairwise)[1]


@compiled(static_argnums=4)
def _hessian(scores: Array, pairwise: Array, first: Array, used: Array, scaled: bool) -> Any:
    """Only the map's arrays, since its structure is a trace, which no stored program can hold."""
    return jax.tree.leaves(_linear(scores, pairwise, first, used, scaled))


@compiled(static_argnums=6)
def _apply(
    along: Any, arrays: Any, scores: Array, pairwise: Array, first: Array, used: Array, scaled: bool
) -> Any:
    """The map is traced again for its structure alone, and the compiler drops the rest."""
    structure = jax.tree.structure(_linear(scores, pairwise, first, used, scaled))
    return jax.tree.unflatten(structure, arrays)(*along)


class Objective:
    """Of the weights with the transitions below them, flattened.

    A constant added to a feature's weights changes no chance. The penalty is on the centred
    weights, so that such directions have no curvature at all, and cost the solver nothing.
    """

    def __init__(
        self, x: Any, y: np.ndarray, lengths: np.ndarray, alpha: float, pool: Executor
    ) -> None:
        self.alpha, self.pool, self.labels = alpha, pool, y.max() + 1
        starts, order = lengths.cumsum() - lengths, np.argsort(lengths, kind="stable")
        count = min(threads(), len(lengths), len(y) // _TOKENS_PER_THREAD + 1)
        # Like lengths go together, so that little is padding.
        parts = np.split(
            order, np.searchsorted(lengths[order].cumsum(), np.arange(1, count) * len(y) / count)
        )
        self.parts = list(pool.map(lambda i: Lanes(x, starts[i], lengths[i]), filter(len, parts)))
        follows, pairs = np.ones(len(y), bool), np.zeros((self.labels,) * 2)
        follows[starts] = False
        np.add.at(pairs, (np.roll(y, 1)[follows], y[follows]), 1)
        self.observed = np.append(x.T @ np.eye(self.labels)[y], pairs)

    def split(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table = v.reshape(-1, self.labels)
        weights, pairwise = table[: -self.labels], table[-self.labels :]
        return weights - weights.mean(axis=1, keepdims=True), pairwise - pairwise.mean()

    def __call__(self, v: np.ndarray, _: bool) -> Evaluation:
        potentials = self.split(v)
        centred = np.append(*potentials)
        found = list(self.pool.map(lambda part: part.look(*potentials), self.parts))
        value, weights, pairs = (sum(each[i] for each in found) for i in range(3))
        loss = value - centred @ self.observed

        def over_parts(fn: Callable[[Lanes, Any], Any], each: list[Any]) -> list[Any]:
            return list(self.pool.map(fn, self.parts, each))

        def curvature() -> Products:
            hessians = over_parts(lambda part, _: part.hessian(*potentials), found)

            def product(u: np.ndarray) -> np.ndarray:
                along = self.split(u)
                images = over_parts(lambda part, own: part.product(own, *along), hessians)
                image = self.split(np.sum([np.append(*image) for image in images], axis=0))
                return np.append(*image) + self.alpha * np.append(*along)

            spreads = over_parts(lambda part, own: part.squares.T @ (own[3] * (1 - own[3])), found)
            return Products(product, np.append(sum(spreads), pairs) + self.alpha)

        grad = (
            np.append(*self.split(np.append(weights, pairs) - self.observed)) + self.alpha * centred
        )
        return Evaluation(loss + self.alpha * (centred @ centred) / 2, grad, curvature, loss)
