"""A loss over whitened rows plus a penalty, in the form that `optimize` minimises.

The unknown x holds an intercept, then a coefficient for each whitened column, flattened if a row
has several scores. Passes run on the raw columns where they can, and only their sums are whitened.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._rows.fold import Rows
from expfam_jax._rows.losses import DIAGONAL, GRAM, Coefficients, Loss, Sums, sums_of, times
from expfam_jax._rows.whitening import BlockDiagonal
from expfam_jax.optimize._loop import Evaluation, Guess, Stopping, minimize
from expfam_jax.optimize._newton import Solved
from expfam_jax.optimize._products import newton_direction

# Rows with more entries than this are first solved on a sample.
_SAMPLED_ENTRIES = 2**21
_PILOT_ENTRIES = 3_000_000


class Penalty(Protocol):
    """A pytree: the part of an objective that needs no rows."""

    def __call__(self, x: Array) -> Array: ...

    def curvature(self, x: Array, grad: Array, v: Array) -> Array:
        """The Hessian's product with v, where the whole objective has this gradient."""


class Coordinates(NamedTuple):
    """The whitened columns are (F − centre)·basis, after a constant if there is an `intercept`."""

    centre: Array
    basis: Any
    """None for the identity."""
    intercept: Any

    def lift(self, x: Array) -> Coefficients:
        """The coefficients of the raw columns."""
        slopes = x[1:] if self.basis is None else dot(self.basis, x[1:])
        return x[0] * self.intercept - dot(self.centre, slopes), slopes

    def pull(self, sums: Coefficients) -> Array:
        """Sums over the whitened columns from those over the raw ones; the transpose of `lift`."""
        constant, columns = sums
        columns = columns - self.centre.reshape(-1, *[1] * constant.ndim) * constant
        if self.basis is not None:
            columns = dot(self.basis.T, columns)
        return jnp.concatenate([(constant * self.intercept)[None], columns])


class Objective:
    """Evaluates for `minimize`. Its `aux` is the rows' scores, the loss, and the loss's gradient.

    Attributes:
        data: What the loss needs of each row.
        coordinates: With the centre measured from the rows' origin.
        projected: Whether each block must be whitened before it is summed, to keep its digits.
        penalty: Must also give curvature to any coordinate that stands for no column.
        scores: The shape of one row's scores.
        free: Which entries of x may move, if not all.
    """

    def __init__(
        self,
        rows: Rows,
        loss: Loss,
        data: Any,
        coordinates: Coordinates,
        projected: Array,
        penalty: Penalty,
        scores: tuple[int, ...] = (),
        free: np.ndarray | None = None,
    ) -> None:
        self.free = free
        self.rows, self.loss, self.data, self.penalty = rows, loss, data, penalty
        self.coordinates, self.projected = coordinates, projected
        if rows.whole and coordinates.basis is not None:
            self.projected = True
        self.formed = not isinstance(coordinates.basis, BlockDiagonal)
        self.zeros = np.zeros((1 + rows.columns, *scores), rows.dtype)
        if self.projected is not np.False_ and self.projected is not False:
            self._whitened = rows.project(coordinates.centre, coordinates.basis)

    def __call__(self, x: Array, hessian: bool) -> Evaluation:
        def over(rows: Rows, coordinates: Coordinates) -> Evaluation:
            coefficients = coordinates.lift(x.reshape(self.zeros.shape))
            second = (GRAM if self.formed else DIAGONAL) if hessian else None
            sums, scores = sums_of(rows, self.loss, self.data, coefficients, second)
            found = rows.run(_finish, sums, x, coordinates, self.penalty, self.loss)
            if hessian and not self.formed:
                found = found._replace(hessian=self._solve(x, coefficients, found))
            if (free := self.free) is not None:
                held = found.hessian * (free & free[:, None]) + np.diag(~free) if hessian else None
                found = Evaluation(found.value, found.grad * free, held)
            return found._replace(aux=(scores, sums.value, sums.grad))

        plain = Coordinates(0 * self.coordinates.centre, None, self.coordinates.intercept)
        return self.rows.branch(
            self.projected,
            lambda: over(self._whitened, plain),
            lambda: over(self.rows, self.coordinates),
        )

    def aux(self) -> Any:
        """Zeros in the shapes of an evaluation's `aux`."""
        scores = self.rows.full(0).reshape(-1, *[1] * (self.zeros.ndim - 1))
        scores = scores + self.zeros[0] if self.zeros.ndim > 1 else scores
        return scores, np.zeros((), self.zeros.dtype), (self.zeros[0], self.zeros[1:])

    def on(self, sample: tuple[Rows, np.ndarray], inflate: Callable[[Any, float], Any]) -> Any:
        """The same on a sample. `inflate` makes its data stand for so many times as many rows."""
        some, index = sample
        data = inflate(jax.tree.map(lambda a: a[index], self.data), self.rows.count / some.count)
        shape = self.zeros.shape[1:]
        return Objective(
            some, self.loss, data, self.coordinates, False, self.penalty, shape, self.free
        )

    def guess(
        self, pilot: Any, inflate: Callable[[Any, float], Any], x: Array, floor: Array
    ) -> Guess:
        """Solve roughly on the `pilot` sample, and take the Hessian there from a larger one."""
        rows, identity = self.rows, np.eye(x.size, dtype=x.dtype)

        def solve() -> Guess:
            rough = self.on(pilot, inflate)
            stopping = Stopping(tolerance=0.03, floor=floor, max_steps=15)
            start = Guess(x, identity, np.True_)
            found = minimize(rows, rough, x, stopping, reuse=0.95, guess=start, aux=rough.aux())
            larger = _sample(rows, min(rows.count // 5, 1000 * rows.columns), keep=False)
            hessian = self.on(larger, inflate)(found.x, True).hessian
            return Guess(found.x, hessian, found.status == 0)

        return rows.branch(self.projected, lambda: Guess(x, identity, np.False_), solve)

    def _solve(self, x: Array, coefficients: Coefficients, found: Evaluation) -> Solved:
        """Newton's direction by conjugate gradients, each product being one pass."""
        rows, grad = self.rows, found.grad

        def product(v: Array) -> Array:
            along = times(self.coordinates.lift(v))
            sums = sums_of(rows, self.loss, self.data, coefficients, along)[0]
            given = sums, x, grad, v, self.coordinates, self.penalty, self.loss
            return rows.run(_finish_product, *given)

        return newton_direction(x, grad, found.hessian, product)


def pilot_of(rows: Rows, *, factors: bool = False) -> tuple[Rows, np.ndarray] | None:
    """A sample that saves many rows their first passes, and its index; or None.

    Unless they are dense, it is only for a solver that can do without their rare `factors`' levels.
    """
    k = rows.columns
    size = min(rows.count // 5, 500 * k, max(_PILOT_ENTRIES // max(k, 1), 60 * k))
    size = size if rows.dense else min(rows.count // 10, 200 * k)
    worth = (
        (rows.dense or factors)
        and not rows.whole
        and rows.count * k > _SAMPLED_ENTRIES
        and size >= 60 * k
    )
    return _sample(rows, size, keep=True) if worth else None


def reuse_for(rows: Rows) -> float | None:
    """Recycle Hessians where one costs several passes."""
    return 0.25 if rows.count * rows.columns**2 > 10_000_000 else None


def _sample(rows: Rows, size: int, *, keep: bool) -> tuple[Rows, np.ndarray]:
    """One row from each equal slice. The seed is fixed: a call always gives the same answer."""
    marks = np.arange(size) + np.random.default_rng(0).random(size)
    index = np.minimum((marks * (rows.count / size)).astype(np.intp), rows.count - 1)
    return rows.take(index, keep=keep), index


def _finish(
    sums: Sums, x: Array, coordinates: Coordinates, penalty: Penalty, loss: Loss
) -> Evaluation:
    """Whiten the sums, and add the penalty."""
    own = coordinates.pull(sums.grad).ravel()
    value, slope = jax.value_and_grad(penalty)(x)
    found = Evaluation(sums.value + value, own + slope)
    if sums.second is None:
        return found
    if isinstance(basis := coordinates.basis, BlockDiagonal):
        mass, squares = sums.second
        diagonal = (basis.diagonal**2 * squares).at[basis.places].set(mass)
        added = abs(penalty.curvature(x, found.grad, jnp.ones_like(x)))
        return found._replace(hessian=jnp.append(mass, diagonal) + added)

    def whitened(mass: Array, first: Array, gram: Array) -> Array:
        half = coordinates.pull((jnp.append(mass, first), jnp.column_stack([first, gram]))).T
        return coordinates.pull((half[0], half[1:]))

    if sums.second[0].ndim:
        hessian = jax.vmap(jax.vmap(whitened))(*sums.second).transpose(2, 0, 3, 1)
    else:
        hessian = whitened(*sums.second)
    added = jax.vmap(lambda v: penalty.curvature(x, found.grad, v))(jnp.eye(x.size, dtype=x.dtype))
    hessian = hessian.reshape(x.size, x.size) + added
    return found._replace(hessian=hessian - jnp.outer(own, own) if loss.normalised else hessian)


def _finish_product(
    sums: Sums, x: Array, grad: Array, v: Array, to: Coordinates, penalty: Penalty, loss: Loss
) -> Array:
    product, own = to.pull(sums.second) + penalty.curvature(x, grad, v), to.pull(sums.grad)
    return product - own * dot(own, v) if loss.normalised else product
