"""A function of one block's scores, and its derivatives in the coefficients behind them."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from expfam_jax._core.arrays import Array
from expfam_jax._core.pytree import Pytree
from expfam_jax._rows.blocks import Block, rmatvec
from expfam_jax._rows.fold import Rows, add

Coefficients = tuple[Array, Array]
"""An intercept and a slope per column. For several scores per row, both have one more axis."""


class Sums(NamedTuple):
    value: Array
    grad: Coefficients
    second: Any
    """A sum over the rows' curvatures: `GRAM`, `DIAGONAL` or `times`, if one was asked for."""


class Loss(Pytree):
    """A convex function of the rows' scores. Unless it says otherwise, a sum over the rows."""

    normalised: ClassVar[bool] = False
    """Whether it is the logarithm of such a sum, whose Hessian lacks the gradient's square."""

    def __call__(self, scores: jax.Array, data: Any, mask: jax.Array) -> jax.Array:
        raise NotImplementedError

    def curvatures(self, scores: jax.Array, data: Any, mask: jax.Array) -> Array:
        """Each row's second derivative in its own score."""
        slopes = jax.grad(lambda scores: self(scores, data, mask))
        return jax.jvp(slopes, (scores,), (jnp.ones_like(scores),))[1]

    @staticmethod
    def merge(a: Sums, b: Sums) -> Sums:
        return add(a, b)


class Squares(Loss):
    """Least squares. The data are the weights and the responses."""

    def __call__(self, scores: jax.Array, data: Any, mask: jax.Array) -> jax.Array:
        weights, responses = data
        return jnp.sum(jnp.where(mask, weights, 0) * (scores - responses) ** 2) / 2


def sums_of(
    rows: Rows,
    loss: Loss,
    data: Any,
    coefficients: Coefficients,
    second: Any = None,
    *,
    scores: bool = False,
) -> tuple[Sums, Array]:
    """One pass: the loss over all rows with its derivatives, and if asked the rows' `scores`."""
    fn = _with_scores if scores else _without_scores
    return rows.fold(fn, type(loss).merge, data, loss, coefficients, second)


def _without_scores(*given: Any) -> tuple[Sums, None]:
    return _with_scores(*given)[0], None


def _with_scores(
    block: Block,
    data: Any,
    mask: jax.Array,
    loss: Loss,
    coefficients: tuple[jax.Array, jax.Array],
    second: Any,
) -> tuple[Sums, jax.Array]:
    def objective(coefficients: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        intercept, slopes = coefficients
        scores = intercept + block.matvec(slopes)
        return loss(scores, data, mask), scores

    (value, scores), grad = jax.value_and_grad(objective, has_aux=True)(coefficients)
    summed = None if second is None else second(block, loss.curvatures(scores, data, mask))
    return Sums(value, grad, summed), scores


def _gram(block: Block, curvatures: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Their moments of order 0, 1 and 2. A matrix per row gives one set for each of its entries."""
    if curvatures.ndim == 1:
        return curvatures.sum(), rmatvec(block, curvatures), block.gram(curvatures)
    (a, b), place = np.triu_indices(curvatures.shape[1]), np.zeros(curvatures.shape[1:], np.int32)
    place[a, b] = place[b, a] = range(len(a))
    upper = jax.lax.map(lambda each: _gram(block, each), curvatures[:, a, b].T)
    return jax.tree.map(lambda moments: moments[place], upper)


def _diagonal(block: Block, curvatures: jax.Array) -> Coefficients:
    return curvatures.sum(), block.squares(curvatures, jnp.zeros(block.columns))


def _times(
    vector: tuple[jax.Array, jax.Array], block: Block, curvatures: jax.Array
) -> Coefficients:
    changes = curvatures * (vector[0] + block.matvec(vector[1]))
    return changes.sum(), rmatvec(block, changes)


GRAM, DIAGONAL = Partial(_gram), Partial(_diagonal)


def times(vector: Coefficients) -> Partial:
    """The Gram matrix's product with a vector, without the matrix."""
    return Partial(_times, vector)
