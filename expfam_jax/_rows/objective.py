"""A loss over whitened rows plus a penalty, in the form that `optimize` minimises.

The unknown x holds an intercept, then a coefficient for each whitened column, flattened if a row
has several scores. Passes run on the raw columns where they can, and only their sums are whitened.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from expfam_jax._core.arrays import Array, Flag, dot
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._rows.blocks import Block
from expfam_jax._rows.fold import Rows, add
from expfam_jax._rows.losses import DIAGONAL, GRAM, Coefficients, Loss, Sums, sums_of, times
from expfam_jax._rows.whitening import BlockDiagonal
from expfam_jax.optimize._loop import Guess, Minimum, minimize
from expfam_jax.optimize._objective import Evaluation, Products
from expfam_jax.optimize._stopping import Stopping


class Penalty(Protocol):
    """A pytree: the part of an objective that needs no rows."""

    def __call__(self, x: jax.Array) -> jax.Array: ...

    def curvature(self, x: jax.Array, grad: jax.Array, v: jax.Array) -> Array:
        """The Hessian's product with v, where the whole objective has this gradient."""


class Coordinates(NamedTuple):
    """The whitened columns are (F − centre)·basis, after a constant if there is an `intercept`."""

    centre: Array
    basis: Any
    """None for the identity."""
    intercept: Flag | bool

    def lift(self, x: Array) -> Coefficients:
        """The coefficients of the raw columns."""
        slopes = x[1:] if self.basis is None else dot(self.basis, x[1:])
        return x[0] * self.intercept - dot(self.centre, slopes), slopes

    def pull(self, sums: Coefficients) -> jax.Array:
        """Sums over the whitened columns from those over the raw ones; the transpose of `lift`."""
        constant, columns = sums
        columns = columns - self.centre.reshape(-1, *[1] * constant.ndim) * constant
        if self.basis is not None:
            columns = dot(self.basis.T, columns)
        return jnp.concatenate([(constant * self.intercept)[None], columns])


class Terms(Pytree):
    """All of an objective that does not grow with the rows."""

    loss: Loss
    coordinates: Coordinates
    """With the centre measured from the rows' origin."""
    penalty: Penalty
    """Must also give curvature to any coordinate that stands for no column."""
    free: Array | None = None
    """Which entries of x may move, if not all."""
    scores: tuple[int, ...] = static(default=())
    """The shape of one row's scores."""

    def coefficients(self, x: Array) -> Coefficients:
        return self.coordinates.lift(x.reshape(-1, *self.scores))


class Objective:
    """Evaluates for `minimize`. Its `aux` is the loss's `Sums`, without the penalty.

    `data` is what the loss needs of each row. If `projected`, each block is whitened before it is
    summed, to keep its digits.
    """

    def __init__(self, rows: Rows, terms: Terms, data: Any, projected: Flag | bool) -> None:
        self.rows, self.terms, self.data = rows, terms, data
        centre, basis, intercept = terms.coordinates
        self.projected = True if rows.whole and basis is not None else projected
        self.matrix_free = isinstance(basis, BlockDiagonal)
        self.zeros = np.zeros((1 + rows.columns) * int(np.prod(terms.scores)), rows.dtype)
        if self.projected is not np.False_ and self.projected is not False:
            plain = terms._replace(coordinates=Coordinates(0 * centre, None, intercept))
            self._whitened = rows.project(centre, basis), plain

    def __call__(self, x: Array, hessian: bool) -> Evaluation:
        found = self._pass(_evaluate, x, hessian=hessian, scores=False)[0]
        if self.matrix_free:
            return found._replace(hessian=lambda: self._products(x, found.grad))
        return found

    def with_scores(self, x: Array, hessian: bool) -> tuple[Evaluation, Array]:
        return self._pass(_evaluate, x, hessian=hessian, scores=True)

    def fold_scores(self, x: Array, fn: Partial) -> tuple[Any, Any]:
        """The sums of `fn(scores, data, mask)` over the blocks, and what it gives for each row."""
        return self._pass(_fold_scores, x, fn)

    def minimize(
        self, x: Array, stopping: Stopping, reuse: float, guess: Guess | None = None
    ) -> Minimum[Array]:
        """As one stage."""
        given = self.terms, x, stopping.under(self.rows, x.size), guess
        flags = {"projected": self.projected, "reuse": reuse}
        return self.rows.stage(_minimize, self.data, *given, **flags)[0]

    def _pass(self, fn: Any, *arguments: Any, **flags: Any) -> tuple[Any, Any]:
        def over(rows: Rows, terms: Terms) -> tuple[Any, Any]:
            return rows.stage(fn, self.data, terms, *arguments, **flags)

        return self.rows.branch(
            self.projected, lambda: over(*self._whitened), lambda: over(self.rows, self.terms)
        )

    def _products(self, x: Array, grad: Array) -> Products[Array]:
        """Each costs one pass."""
        diagonal = self._pass(_diagonal, x, grad)[0]
        return Products(lambda v: self._pass(_product, x, grad, v)[0], diagonal)


def reuse_for(rows: Rows) -> float:
    """Recycle Hessians where one costs several passes, and the more so the more it costs."""
    if rows.count * rows.columns**2 <= 10_000_000:
        return 0.0
    return 0.25 if rows.columns < 40 else 0.7


def _minimize(
    rows: Rows, data: Any, terms: Terms, *given: Any, projected: Flag | bool, reuse: float
) -> tuple[Minimum[Array], None]:
    objective, (x, stopping, guess) = Objective(rows, terms, data, projected), given
    options: Any = {"reuse": reuse, "guess": guess}
    options = {"matrix_free": True} if objective.matrix_free else options
    return minimize(rows, objective, x, stopping, **options), None


def _evaluate(
    rows: Rows, data: Any, terms: Terms, x: Array, *, hessian: bool, scores: bool
) -> tuple[Evaluation, Array]:
    second = GRAM if hessian else None
    sums, each = sums_of(rows, terms.loss, data, terms.coefficients(x), second, scores=scores)
    return rows.run(_whitened, terms, sums, x), each


def _whitened(terms: Terms, sums: Sums, x: jax.Array) -> Evaluation:
    """Whiten the sums, and add the penalty."""
    own, free = terms.coordinates.pull(sums.grad).ravel(), terms.free
    value, slope = jax.value_and_grad(terms.penalty)(x)
    grad, hessian = own + slope, None
    if sums.second is not None:
        identity = jnp.eye(x.size, dtype=x.dtype)
        hessian = _whitened_gram(terms.coordinates, *sums.second).reshape(x.size, x.size)
        hessian += jax.vmap(lambda v: terms.penalty.curvature(x, grad, v))(identity)
        hessian = hessian - jnp.outer(own, own) if terms.loss.normalised else hessian
        hessian = hessian if free is None else jnp.where(free & free[:, None], hessian, identity)
    grad = grad if free is None else grad * free
    return Evaluation(sums.value + value, grad, hessian, sums._replace(second=None))


def _whitened_gram(
    to: Coordinates, mass: jax.Array, first: jax.Array, gram: jax.Array
) -> jax.Array:
    if mass.ndim:  # one for each pair of a row's scores
        each = jax.vmap(jax.vmap(lambda *sums: _whitened_gram(to, *sums)))
        return each(mass, first, gram).transpose(2, 0, 3, 1)
    half = to.pull((jnp.append(mass, first), jnp.column_stack([first, gram]))).T
    return to.pull((half[0], half[1:]))


def _diagonal(rows: Rows, data: Any, terms: Terms, x: Array, grad: Array) -> tuple[Array, None]:
    sums = sums_of(rows, terms.loss, data, terms.coefficients(x), DIAGONAL)[0]
    return rows.run(_whitened_diagonal, terms, sums.second, x, grad), None


def _whitened_diagonal(
    terms: Terms, sums: Coefficients, x: jax.Array, grad: jax.Array
) -> jax.Array:
    (mass, squares), basis = sums, terms.coordinates.basis
    diagonal = (basis.diagonal**2 * squares).at[basis.places].set(mass)
    return jnp.append(mass, diagonal) + abs(terms.penalty.curvature(x, grad, jnp.ones_like(x)))


def _product(rows: Rows, data: Any, terms: Terms, x: Array, grad: Array, v: Array) -> Any:
    sums = sums_of(rows, terms.loss, data, terms.coefficients(x), times(terms.coefficients(v)))[0]
    return rows.run(_whitened_product, terms, sums, x, grad, v), None


def _whitened_product(
    terms: Terms, sums: Sums, x: jax.Array, grad: jax.Array, v: jax.Array
) -> Array:
    product = terms.coordinates.pull(sums.second) + terms.penalty.curvature(x, grad, v)
    own = terms.coordinates.pull(sums.grad)
    return product - own * dot(own, v) if terms.loss.normalised else product


def _fold_scores(rows: Rows, data: Any, terms: Terms, x: Array, fn: Partial) -> tuple[Any, Any]:
    return rows.fold(_of_scores, add, data, terms.coefficients(x), fn)


def _of_scores(
    block: Block, data: Any, mask: jax.Array, at: tuple[jax.Array, jax.Array], fn: Partial
) -> Any:
    return fn(at[0] + block.matvec(at[1]), data, mask)
