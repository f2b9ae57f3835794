"""A GLM under the lasso or the elastic net, for one penalty after another.

The solver is handed the least subgradient, and the step of proximal Newton. The Hessian is kept
from one penalty to the next, with BFGS's updates, until forming it again would pay.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from expfam_jax._core.memory import require_room
from expfam_jax._glm import terms
from expfam_jax._glm.design import Scale
from expfam_jax._glm.figures import ByTerm, Figures, means_of, totals_of
from expfam_jax._glm.model import Model, no_start
from expfam_jax._rows import sources
from expfam_jax._rows.fold import add
from expfam_jax._rows.losses import DIAGONAL, GRAM, Squares, sums_of
from expfam_jax._rows.sources import Columns, Dense, Source, Sparse
from expfam_jax._rows.streamed import Streamed
from expfam_jax.optimize._drivers import OnStep
from expfam_jax.optimize._newton import damping
from expfam_jax.optimize._objective import Evaluation, Solved
from expfam_jax.optimize._products import minimize_by_products
from expfam_jax.optimize._proximal import bfgs, least_subgradient, proximal_step
from expfam_jax.optimize._stopping import Stopping

# A Hessian of k columns costs as much as k / this many passes.
_COLUMNS_PER_PASS = 32
_ROWS_PER_COLUMN = 40


class Lasso:
    """x holds the intercept and the coefficients, for centred columns of unit spread."""

    def __init__(
        self,
        model: Model,
        scale: Scale,
        source: Source,
        fitted: np.ndarray,
        intercept: bool,
        l1_ratio: float,
    ) -> None:
        if model.response.core._size > 1:
            raise ValueError(
                "`l1_ratio` needs a family with one linear predictor. For classes, fit each "
                "against the rest, or leave `l1_ratio` at 0."
            )
        self.origin: Any = 0.0
        self.source, self.origin = _near_zero(source) if intercept else (source, 0.0)
        self.rows, self.ratio, self.fitted = Streamed(self.source, padded=False), l1_ratio, fitted
        self.model, shares = model._replace(rows=self.rows), model.cases.shares
        self.loss = terms.Likelihood(model.response, scale.whitener, scale.spread)
        self.unit, self.noise = scale.whitener[0, 0], scale.noise[0]
        sums = sums_of(
            self.rows, Squares(), (shares, self.rows.full(-1)), self._zeros(self.rows), DIAGONAL
        )[0]
        self.centre, square = sums.grad[1] * intercept, sums.second[1]
        if not np.isfinite(square).all():
            raise no_start()
        varies = square - self.centre**2 > 1e-13 * square
        self.spread = np.sqrt(np.where(varies, square - self.centre**2, 1))
        self.free = np.append(intercept, fitted & varies)
        self.x = np.append((scale.eta - scale.offset) / self.unit * intercept, 0 * square)
        self.slope = self.ridge = 0 * self.x
        self.working, self.hessian = np.arange(0), np.zeros((0, 0))
        self._last: Any = None
        self._previous: Any = None
        self._miss: Any = None
        self._passes, self._error = 0, np.inf
        if not np.isfinite(self._smooth(self.x)[0]):
            raise no_start()

    def greatest_alpha(self, limits: tuple[Any, Any]) -> float:
        """The least at which all coefficients are zero."""
        free, self.free = self.free, self.free & (np.arange(len(self.x)) == 0)
        self.solve(0.0, limits)
        self.free, self.working, self._miss = free, np.arange(0), None
        pull = abs(self._smooth(self.x)[1] * free)[1:] * self.spread
        return float(
            pull.max(initial=0) * self.loss.spread / abs(self.unit) / self.ratio * (1 + 1e-9)
        )

    def path(self, alphas: Any, limits: tuple[Any, Any], on_step: OnStep) -> Iterator[Figures]:
        """The figures of a fit at each."""
        sizes = np.append(1, np.hypot(self.centre + self.origin, self.spread))
        for alpha in alphas:
            result = self.solve(alpha, limits, on_step)
            slopes = self.x[1:] / self.spread * self.unit
            coefficients = np.append(
                self.x[0] * self.unit - (self.centre + self.origin) @ slopes, slopes
            )
            means = means_of(self.rows, self.model.cases, self.loss, self._smooth(self.x)[2])
            freedom = self.model.size.count - np.count_nonzero(slopes) - self.free[0]
            yield Figures(
                ByTerm.without_errors(coefficients[:, None]),
                totals_of(self.model, means, freedom),
                sizes @ abs(coefficients) / abs(self.unit),
                np.int32(result.status),
                result.steps,
            ).only(self.fitted)

    def solve(self, alpha: float, limits: tuple[Any, Any], on_step: OnStep = None) -> Any:
        size, self._forms = np.append(0, abs(self.unit) / self.spread), 0
        self.slope = alpha * self.ratio * size / self.loss.spread
        self.ridge, self._error = alpha * (1 - self.ratio) * size**2 / self.loss.spread, np.inf
        noise = 4 * self.noise * np.append(1, 1 + abs(self.centre) / self.spread)
        start = first = self.x
        if self._miss is not None and (here := self(start)).grad.any():
            # Along a path, the first step misses the answer by about what it did the last time.
            first = self.x - here.hessian().direction
            start = np.where(first * (first + self._miss) > 0, first + self._miss, first)
            start = start if self(start).value < here.value else self.x
        result = minimize_by_products(
            self, start, Stopping(limits[0], gradient_noise=noise, max_steps=limits[1]), on_step
        )
        self.x, self._miss = result.x, (result.x - first) * (self._miss is not None)
        return result

    def __call__(self, x: np.ndarray, _: bool = False) -> Evaluation:
        value, smooth, scores = self._smooth(x)
        grad = smooth + self.ridge * x
        least = least_subgradient(x, grad, self.slope) * self.free

        def solved() -> Solved:
            self._update(x, smooth, least, scores)
            own, direction, diagonal = self.working, 0 * x, np.ones(len(x))
            shift = (self.ridge + damping(x, least) + 1e-12)[own]
            given = self.hessian, shift, grad[own], self.slope[own], x[own]
            direction[own], length = self.rows.run(proximal_step, *given)
            diagonal[own] = self.hessian.diagonal() + shift
            return Solved(direction, length, diagonal)

        return Evaluation(value + self.slope @ abs(x) + self.ridge @ x**2 / 2, least, solved)

    def _smooth(self, x: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        """The mean loss, its gradient and the rows' scores."""
        if self._last is None or not np.array_equal(x, self._last[0]):
            slopes = x[1:] / self.spread
            sums, scores = sums_of(
                self.rows,
                self.loss,
                self.model.cases,
                (x[0] - self.centre @ slopes, slopes),
                scores=True,
            )
            first, rest = sums.grad
            self._last = (
                x,
                (sums.value, np.append(first, (rest - self.centre * first) / self.spread), scores),
            )
            self._passes += 1
        return self._last[1]

    def _update(
        self, x: np.ndarray, smooth: np.ndarray, least: np.ndarray, scores: np.ndarray
    ) -> None:
        own, error = self.working, float(np.linalg.norm(least))
        slow = error > 0.2 * self._error and self._passes * _COLUMNS_PER_PASS > len(own)
        left_out = np.delete(abs(least), own).max(initial=0) > 0.1 * abs(least[own]).max(initial=0)
        if left_out or slow or len(own) < _COLUMNS_PER_PASS:
            self._forms += 1
            self._form(x, smooth, scores, sampled=self._forms <= 2)
        else:
            move, change = (x - self._previous[0])[own], (smooth - self._previous[1])[own]
            self.hessian = self.rows.run(bfgs, self.hessian, move, change)
        self._previous, self._error = (x, smooth), error

    def _form(self, x: np.ndarray, smooth: np.ndarray, scores: np.ndarray, sampled: bool) -> None:
        source, columns = self.source, np.arange(len(x) - 1)
        # The Hessian covers only the columns in use, and those that are about to be.
        count = 1 << int(1.5 * np.count_nonzero(x) + 50).bit_length()  # few sizes, few programs
        if len(columns) > 1.5 * count:
            pull = self.free * abs(smooth) * np.append(0, self.spread)
            columns = np.sort(
                np.argsort(-np.where(x != 0, np.inf, pull)[1:], kind="stable")[:count]
            )
            require_room("The Hessian", (len(columns),) * 2, float, "Raise `alpha`.", 16, host=True)
        data = self.model.cases, self.unit * scores[:, None]
        each = self.rows.bare().fold(terms.derivatives, add, data, self.model.response)[1][1][
            :, 0, 0
        ]
        weights = np.nan_to_num(each) * self.model.cases.shares * (self.unit**2 / self.loss.spread)
        # A sample of dense rows will do, unless the search is slow even with a new Hessian.
        stride = max(len(weights) // (_ROWS_PER_COLUMN * len(columns) + 10_000), 1)
        if self.rows.dense and stride > 1 and sampled:
            index = np.sort(
                np.random.default_rng(0).choice(len(weights), len(weights) // stride, False)
            )
            source, weights = source.take(index), weights[index] * stride
        rows = Streamed(
            source if len(columns) == len(x) - 1 else _some_columns(source, columns), padded=False
        )
        mass, first, gram = sums_of(
            rows, Squares(), (weights, rows.full(0)), self._zeros(rows), GRAM
        )[0].second
        centre, spread = self.centre[columns], np.append(1, self.spread[columns])
        cross = first - mass * centre
        gram = gram - np.outer(centre, first) - np.outer(cross, centre)
        hessian = np.block([[mass, cross], [cross[:, None], gram]]) / spread / spread[:, None]
        kept = self.free[listed := np.append(0, columns + 1)]
        self.working, self.hessian, self._passes = listed[kept], hessian[np.ix_(kept, kept)], 0

    @staticmethod
    def _zeros(rows: Streamed) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(()), np.zeros(rows.columns)


def _near_zero(source: Source) -> tuple[Source, Any]:
    """Shift columns that lie far from zero, as timestamps do."""
    if not isinstance(source, Dense | Columns):
        rows = Streamed.near_zero(source)
        return rows.source, rows.origin
    first = sources.as_array(source.take(slice(0, 1000)))
    origin = np.where(abs(first[0]) > 100 * np.ptp(first, axis=0), first[0], 0)
    if not origin.any():
        return source, origin
    columns = (
        source
        if isinstance(source, Columns)
        else Columns(list(source.values.T), len(source.values))
    )
    return sources.shifted(columns, origin), origin


def _some_columns(source: Source, index: np.ndarray) -> Source:
    if isinstance(source, Dense):
        return Dense(source.values.take(index, axis=1))
    if isinstance(source, Columns):
        return Columns([source.columns[j] for j in index], source.rows)
    return Sparse(sources.as_csr(source)[:, index])
