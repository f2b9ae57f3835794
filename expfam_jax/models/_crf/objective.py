"""A CRF's loss, Σ A − ηᵀφ over its sequences, with unary potentials that are linear in features."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.devices import host_float64
from expfam_jax._rows.streamed import threads
from expfam_jax.families._structured import recursion
from expfam_jax.optimize._products import Local, Product

# Fewer tokens than this are not worth a thread.
_TOKENS_PER_THREAD = 4096


class Lanes:
    """Some sequences, packed side by side so that each step of the recursion serves many.

    A sequence's potentials are not those of one block of rows, so the products with the features
    stay outside the compiled call.
    """

    def __init__(self, x: Any, starts: np.ndarray, lengths: np.ndarray) -> None:
        offsets, span = lengths.cumsum() - lengths, max(3 * lengths.max(), 32)
        lane = offsets // span
        position = offsets - offsets[np.searchsorted(lane, lane)]
        within = np.arange(lengths.sum()) - offsets.repeat(lengths)
        step, lane = position.repeat(lengths) + within, lane.repeat(lengths)
        # Few shapes, so that folds of one data set share their programs.
        shape = 16 * (step.max() // 16 + 1), 4 * (lane.max() // 4 + 1) if lane.any() else 1
        rows, self.used, self.first = (
            np.zeros(shape, int),
            np.zeros(shape, bool),
            np.ones(shape, bool),
        )
        rows[step, lane], self.used[step, lane] = starts.repeat(lengths) + within, True
        self.first[step, lane] = within == 0
        self.x = x[rows.ravel()]
        self.squares = self.x**2

    def look(self, weights: np.ndarray, pairwise: np.ndarray) -> tuple[Any, ...]:
        """A, its gradient, and the linear map that is its Hessian in the potentials."""
        scaled = bool(recursion.is_scalable(pairwise))
        with host_float64():
            value, (nodes, pairs), hessian = _look(
                self.x @ weights, pairwise, self.first, self.used, scaled
            )
        nodes = np.asarray(nodes)
        return float(value), self.x.T @ nodes, np.asarray(pairs), nodes, hessian

    def product(self, hessian: Any, weights: np.ndarray, pairwise: np.ndarray) -> Any:
        with host_float64():
            nodes, pairs = _apply(hessian, self.x @ weights, pairwise)
        return self.x.T @ np.asarray(nodes), np.asarray(pairs)


@jax.jit(static_argnums=4)
def _look(scores: Array, pairwise: Array, first: Array, used: Array, scaled: bool) -> Any:
    def gradient(scores: Array, pairwise: Array) -> tuple[tuple[Array, Array], Array]:
        unary = scores.reshape(*first.shape, -1).mT
        unary = jnp.where(used[:, None], unary, recursion.idle(len(pairwise), unary.dtype)[:, None])
        found = recursion.expected(unary, pairwise, first, scaled=scaled)
        return ((found.unary * used[:, None]).mT.reshape(scores.shape), found.pairwise), found.value

    moments, hessian, value = jax.linearize(gradient, scores, pairwise, has_aux=True)
    return value, moments, hessian


@jax.jit
def _apply(hessian: Any, scores: Array, pairwise: Array) -> Any:
    return hessian(scores, pairwise)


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

    def __call__(self, v: np.ndarray) -> Local:
        potentials = self.split(v)
        centred = np.append(*potentials)
        found = list(self.pool.map(lambda part: part.look(*potentials), self.parts))
        value, weights, pairs = (sum(each[i] for each in found) for i in range(3))
        loss = value - centred @ self.observed

        def over_parts(fn: Callable[[Lanes, Any], Any]) -> list[Any]:
            return list(self.pool.map(fn, self.parts, found))

        def product(u: np.ndarray) -> np.ndarray:
            along = self.split(u)
            images = over_parts(lambda part, own: part.product(own[4], *along))
            return sum(np.append(*image) for image in images) + self.alpha * np.append(*along)

        def curvature() -> tuple[np.ndarray, Product]:
            spread = sum(over_parts(lambda part, own: part.squares.T @ (own[3] * (1 - own[3]))))
            return np.append(spread, pairs) + self.alpha, product

        grad = (
            np.append(*self.split(np.append(weights, pairs) - self.observed)) + self.alpha * centred
        )
        return Local(loss + self.alpha * (centred @ centred) / 2, grad, curvature, loss)
