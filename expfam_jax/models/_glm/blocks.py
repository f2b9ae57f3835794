"""A GLM's passes over host data, a block of rows at a time."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from expfam_jax import families
from expfam_jax._core.blocks import aligned, reduce_blocks
from expfam_jax.maxent._features import Features
from expfam_jax.models._glm import terms
from expfam_jax.models._glm.objective import bordered
from expfam_jax.models._glm.response import Response

# For many rows, a Hessian is kept while no row's curvature has moved by more than this share.
_DRIFT = 1e-4


def _logistic(eta: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sign = 1 - 2 * y
    odds = np.exp(sign * eta)
    return np.log1p(odds), sign * odds / (1 + odds)


def _log_linear(eta: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = np.exp(eta)
    return mean - y * eta, mean - y


# A loss and slope in NumPy let a step read the columns once, not twice; see benchmarks/glm.py.
_IN_NUMPY: dict[type, Any] = {families.Bernoulli: _logistic, families.Poisson: _log_linear}


class Blocks:
    """The products with the columns run in NumPy's blocks, and the family's terms in JAX.

    One compiled call for all rows costs a quarter of one for each block.
    """

    def __init__(self, features: Features, cases: terms.Cases, *, exact: bool = True) -> None:
        self.features, self.cases, self._exact = features, cases, exact
        self._eta, self._at = np.empty(0), np.empty(0)
        self._last = np.empty(0), np.empty(0)

    def predictor(self, coefficients: np.ndarray) -> np.ndarray:
        if not np.array_equal(coefficients, self._at):
            self._predict(coefficients, lambda *_: 0)
        return self._eta

    def loss_and_sums(self, response: Response, coefficients: np.ndarray) -> tuple[Any, np.ndarray]:
        if response.family._member in _IN_NUMPY:
            found = self._in_one_pass(_IN_NUMPY[response.family._member], coefficients)
            if np.isfinite(found).all():  # what overflows is left to the general way
                return found[0], found[1:, None]
        eta = self.predictor(coefficients)
        loss, total, slopes = map(np.asarray, terms.slopes(response, self.cases, eta))
        sums = self._sum(lambda rows, block: block.rmatvec(slopes[rows].T))
        return loss, np.vstack([total, sums.T])

    def moments(self, weights: np.ndarray) -> np.ndarray:
        def one(rows: slice, block: Any) -> np.ndarray:
            def second(w: np.ndarray) -> np.ndarray:  # a single curvature is never negative
                return block.gram(w) if len(weights) == 1 else (block.values.T * w) @ block.values

            each = np.ascontiguousarray(weights[:, rows])
            return np.stack([bordered(w.sum(), block.rmatvec(w), second(w)) for w in each])

        before, answer = self._last
        if self._exact or not before.size or not _is_close(weights, before):
            self._last = weights, (answer := self._sum(one))
        return answer

    def _in_one_pass(self, formula: Any, coefficients: np.ndarray) -> np.ndarray:
        y, shares, offset, _ = jax.tree.map(np.asarray, self.cases)

        def one(rows: slice, block: Any) -> np.ndarray:
            eta = self._eta[rows, 0]
            loss, slope = formula(eta if offset is None else eta + offset[rows, 0], y[rows])
            slope *= shares[rows]
            return np.concatenate([(np.dot(shares[rows], loss), slope.sum()), block.rmatvec(slope)])

        return self._predict(coefficients, one)

    def _predict(self, coefficients: np.ndarray, then: Callable[[slice, Any], Any]) -> Any:
        """Fill in η, and sum `then` over the blocks while each is in cache."""

        def fill(rows: slice, block: Any) -> Any:
            np.add(block.matvec(coefficients[1:]), coefficients[0], out=self._eta[rows])
            return then(rows, block)

        count = self.features.shape[0]
        if not self._eta.size:
            self._eta = aligned((_padded(count), coefficients.shape[1]))
        total = self._sum(fill)
        self._eta[count:], self._at = self._eta[0], coefficients
        return total

    def _sum(self, fn: Callable[[slice, Any], Any]) -> Any:
        features, count = self.features, self.features.shape[0]
        return reduce_blocks(
            lambda rows: fn(rows, features.take(rows)), operator.add, count, features.width
        )


@jax.jit
def _is_close(weights: jax.Array, before: jax.Array) -> jax.Array:
    return (abs(weights - before) <= _DRIFT * abs(before)).all()


def place(cases: terms.Cases) -> terms.Cases:
    """In float64 and in JAX's memory, padded without weight so that few lengths compile."""

    def pad(leaf: np.ndarray) -> np.ndarray:
        out = aligned((_padded(len(leaf)), *leaf.shape[1:]))
        out[: len(leaf)], out[len(leaf) :] = leaf, 0 if leaf is cases.shares else leaf[0]
        return out

    return jax.device_put(jax.tree.map(pad, cases))


def _padded(rows: int) -> int:
    """A power of two, or for many rows a multiple of an eighth of one."""
    power = max(1024, 1 << (rows - 1).bit_length())
    return power if rows <= 2**16 else rows + -rows % (power // 8)
