"""The objective of a GLM with one factor of very many levels, in memory linear in them.

That factor's block of the Hessian is diagonal, so Newton's step and the standard errors need only
its Schur complement, a matrix over the other columns.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array
from expfam_jax._core.memory import require_room
from expfam_jax._core.padding import padded, padded_size
from expfam_jax._glm import terms
from expfam_jax._glm.model import Limits, Model, Setup, no_start
from expfam_jax._inference.sandwich import group_sums
from expfam_jax._rows.sources import Source
from expfam_jax.optimize._drivers import OnStep
from expfam_jax.optimize._factor import inverse_factor
from expfam_jax.optimize._loop import Minimum
from expfam_jax.optimize._newton import damping
from expfam_jax.optimize._objective import Evaluation, Solved
from expfam_jax.optimize._products import minimize_by_products


class Levels(NamedTuple):
    source: Source
    """The other columns."""
    codes: np.ndarray
    fitted: np.ndarray
    """Which levels have a coefficient."""


class Blocks(NamedTuple):
    """The Hessian [[rest, crossᵀ], [cross, diag(diagonal)]], with the levels last."""

    rest: Array
    cross: Array
    diagonal: Array

    def centres(self) -> Array:
        """Each level's mean of the other columns, weighted by curvature."""
        return self.cross / self.diagonal[:, None]

    def complement(self) -> Array:
        return self.rest - self.cross.T @ self.centres()


class Point(NamedTuple):
    x: np.ndarray
    model: Model
    """Of the other columns, with the levels' effects in its offset."""
    value: Any
    grad: np.ndarray
    scores: Array
    slopes: np.ndarray
    """Of each row's loss in its η, as are the `curvatures`."""
    curvatures: np.ndarray


class LevelObjective:
    """x holds the solver's `size` coordinates for the other columns, then one for each level."""

    def __init__(self, model: Model, setup: Setup, levels: Levels) -> None:
        self.model, self.setup, self.levels = model, setup, levels
        self.size, count, scale = len(setup.start), len(levels.fitted), setup.design.scale
        cure = "Use fewer other columns."
        require_room("The levels' sums", (count, self.size), float, cure, 6, host=True)
        self.unit, self.weights = scale.whitener[0, 0], model.cases.shares / scale.spread
        self.ridge, self.masses = model.alpha * self.unit**2 / scale.spread, self.sums(1.0)
        self.start = np.append(setup.start, np.zeros(count))
        self._last = self._evaluate(self.start)
        if not np.isfinite(self._last.value):
            raise no_start()
        self.pinned = flat_part(self.blocks(self._last).complement())
        """The directions of the other columns for which the levels can stand in."""

    def minimum(self, limits: Limits, on_step: OnStep) -> Minimum[np.ndarray]:
        def local(x: np.ndarray, _: bool) -> Evaluation:
            point = self.at(x)
            return Evaluation(point.value, point.grad, lambda: self._solved(point))

        noise = np.append(self.setup.noise, self.setup.noise[0] * np.sqrt(self.masses))
        stopping = self.setup.stopping(self.model, limits)._replace(gradient_noise=noise)
        return minimize_by_products(local, self.start, stopping, on_step)

    def at(self, x: np.ndarray) -> Point:
        if not np.array_equal(x, self._last.x):
            self._last = self._evaluate(x)
        return self._last

    def sums(self, values: Any) -> np.ndarray:
        """Over each level's rows, by their shares."""
        shares, (_, codes, fitted) = self.model.cases.shares, self.levels
        return np.bincount(codes, np.where(shares > 0, values * shares, 0), len(fitted))

    def blocks(self, point: Point, information: str = "expected", factors: Any = 1.0) -> Blocks:
        """With `factors` on the rows' weights."""
        (source, codes, fitted), each = self.levels, point.curvatures
        if information == "observed":
            each = point.model.at_rows(terms.observed, self.unit * point.scores[:, None])[:, 0, 0]
        each = np.nan_to_num(each) * self.weights * factors * self.unit**2
        others = self.setup.objective(point.model.weighted(factors), information)
        rest = others(point.x[: self.size], True).hessian
        sums = group_sums(source, codes, each[:, None], self.setup.design.given, len(fitted))
        diagonal = np.maximum(np.bincount(codes, each, len(fitted)) + self.ridge, 1e-300)
        return Blocks(rest, np.vstack(list(sums)) * fitted[:, None], np.where(fitted, diagonal, 1))

    def _evaluate(self, x: np.ndarray) -> Point:
        cases, effects = self.model.cases, x[self.size :]
        offset = (self.unit * effects)[self.levels.codes, None]
        offset = offset if cases.offset is None else offset + cases.offset
        model = self.model._replace(cases=cases._replace(offset=offset))
        found, scores = self.setup.objective(model).with_scores(x[: self.size], False)
        value = found.value + self.ridge * (effects @ effects) / 2
        slopes, curvatures = model.at_rows(terms.derivatives, self.unit * scores[:, None])
        own = self.sums(slopes[:, 0]) * self.unit / self.setup.design.scale.spread
        grad = np.append(found.grad, (own + self.ridge * effects) * self.levels.fitted)
        return Point(x, model, value, grad, scores, slopes, curvatures[:, 0, 0])

    def _solved(self, point: Point) -> Solved:
        """The levels are padded with ones that never move."""
        rest, cross, diagonal = self.blocks(point)
        count, size = len(point.x), padded_size(len(diagonal))
        blocks = Blocks(rest + self.pinned, padded(cross, size, 0), padded(diagonal, size, 1))
        x, grad = (padded(vector, self.size + size, 0) for vector in (point.x, point.grad))
        direction, length = self.model.rows.run(_direction, blocks, x, grad)
        return Solved(direction[:count], length, np.append(rest.diagonal(), diagonal))


def _direction(blocks: Blocks, x: jax.Array, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Newton's, and its length in the Hessian's norm."""
    k, added = len(blocks.rest), damping(x, grad)
    damped = blocks._replace(diagonal=blocks.diagonal + added[k:])
    factor = inverse_factor(damped.complement(), added[:k] + 1e-15)
    first = factor @ ((grad[:k] - grad[k:] @ damped.centres()) @ factor)
    direction = jnp.append(first, (grad[k:] - blocks.cross @ first) / damped.diagonal)
    return direction, abs(direction @ grad) ** 0.5


def flat_part(hessian: Array) -> np.ndarray:
    """The projector onto the directions without curvature."""
    curvatures, vectors = np.linalg.eigh(hessian)
    return vectors * (curvatures < 1e-11) @ vectors.T
