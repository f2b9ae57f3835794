"""A GLM on weighted rows, and how its coefficients depend on the weights."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from expfam_jax._glm import terms
from expfam_jax._glm.fit import fit_glm
from expfam_jax._glm.problem import DesignWarning, Problem
from expfam_jax._glm.result import GLMFit
from expfam_jax._inference import unseen
from expfam_jax._inference.design import Design
from expfam_jax._inference.estimate import Figure
from expfam_jax._inference.wald import Covariance
from expfam_jax._rows import passes
from expfam_jax._rows.fold import add
from expfam_jax._rows.sources import as_array
from expfam_jax._rows.streamed import Streamed
from expfam_jax._tables.tables import Table, as_names, is_name, some
from expfam_jax.maxent._survey.domains import Domains


class WeightedFit:
    """`rows` is a mask of those that it is fitted to. `numbers` gives the "outcome", the "offset"
    and the "total_count", in that order."""

    def __init__(
        self,
        table: Table,
        domains: Domains,
        weights: np.ndarray,
        family: Any,
        predictors: Sequence[Any],
        numbers: dict[str, Any],
        intercept: bool,
    ) -> None:
        names, outcome = as_names("predictors", predictors), numbers["outcome"]
        if not table.is_numeric(outcome):
            raise TypeError(
                "`outcome` must hold numbers. For two levels, pass a comparison such as "
                'table["awards"] == "Yes"; for more, code them as 0, 1, 2 and so on.'
            )
        if is_name(outcome) and outcome in names:
            raise ValueError(f"`predictors` must not include the outcome, {outcome!r}.")
        self.rows = domains.rows & (weights != 0)
        for name in names:
            self.rows &= domains.answered(name, "predictors")
        columns = {}
        for argument, given in numbers.items():
            if isinstance(given, str) or np.ndim(given) or argument == "outcome":
                columns[argument], answered = domains.numbers(given, argument)
                self.rows &= answered
        if not self.rows.any() or weights[self.rows].min() < 0:
            raise ValueError(
                "A regression needs rows that have all its columns, and no negative weights. Drop "
                "a predictor that is mostly missing, or calibrate with `ratio_bounds`."
            )
        numbers = numbers | {argument: values[self.rows] for argument, values in columns.items()}
        kept = table.take(np.flatnonzero(self.rows))
        self._x = {name: kept.column(name) for name in names} or np.zeros((kept.rows, 0))
        self._family, self._intercept = family, intercept
        self._y, self._offset, trials = numbers.values()
        self._known = {} if trials is None else {"total_count": trials}
        self._weights, self._mass = weights[self.rows], weights[self.rows].mean()
        fit: Any
        self.fit = fit = self.under(weights)
        used = fit._basis.any(axis=0)  # the whitened coordinates that are not padding
        self._basis = fit._basis[:, used]
        self._inverse = fit._white[np.ix_(used, used)] / (fit.dispersion * self._mass)
        """Of the Hessian, in those coordinates."""
        self._predictors, response, cases = fit._read(self._x, self._offset, self._known)
        data = cases._replace(y=self._y), fit._eta_on_host(self._predictors)
        rows = Streamed(self._predictors.source).bare()
        self._slopes, self._curvatures = rows.fold(terms.derivatives, add, data, response)[1]

    def under(self, weights: np.ndarray) -> GLMFit:
        """With these weights, one for each row of the table."""
        problem = Problem(
            self._family, self._x, self._y, self._known, weights=weights[self.rows] / self._mass,
            weight_kind="frequency", offset=self._offset, intercept=self._intercept, absorb=False,
        )  # fmt: skip
        if problem.fits_count:
            raise TypeError("A survey's negative binomial needs `total_count`. Or use 'poisson'.")
        fit = fit_glm(problem, (1e-11, 200))
        errors = np.reshape(fit.standard_errors, (len(fit.terms), fit._response.core._size))
        if not (fit.ok and np.isfinite(errors).all() and fit.dispersion > 0):
            loose = [t for t, e in zip(fit.terms, errors, strict=True) if not np.isfinite(e).all()]
            raise ValueError(
                f"The rows do not determine {some(loose) or 'the fit'}, so there are no standard "
                "errors. Drop predictors that are collinear or that predict the outcome perfectly, "
                "or merge rare levels."
            )
        return fit

    def changes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each coefficient: its slope in every row's weight, which is −H⁻¹ times the row's
        score, and how large the model expects that to be."""
        for along in self._along(self._basis @ self._inverse):
            change, expected = np.zeros((2, len(self.rows)))
            change[self.rows] = -np.sum(self._slopes * along, axis=1)
            expected[self.rows] = abs(self._square(along)) ** 0.5
            yield change, expected

    def leverage(self) -> np.ndarray:
        """Of each row, per unit of its weight."""
        out, root = np.zeros(len(self.rows)), np.linalg.cholesky(self._inverse)
        out[self.rows] = sum(map(self._square, self._along(root.T)))
        return out

    def unless_single(self, design: Design, leverage: np.ndarray) -> np.ndarray:
        """For each coefficient zero; or NaN, with a warning, if it rests on a single unit.

        Such a unit has a `leverage` of 1 or more.
        """
        root, sampled = np.linalg.cholesky(self._inverse), design.left[design.strata] > 0
        if not np.any(sampled & (leverage > 1 - 1e-6)):
            return np.zeros(len(self._basis))
        units, white = design.units[self.rows], np.stack(list(self._along(root.T)), axis=-1)
        pulled = self._curvatures @ white * self._weights[:, None, None]

        def information(factors: np.ndarray) -> np.ndarray:
            return np.tensordot(white * factors[:, None, None], pulled, ((0, 1), (0, 1)))

        lost = unseen.within_one_cluster(information, units, sampled[: units.max() + 1])
        unknown = unseen.is_unseen(self._basis @ root, np.eye(len(lost)), lost)
        if unknown.any():
            marks = unknown.reshape(len(self.fit.terms) + 1, -1).any(axis=1)
            names = list(compress(("intercept", *self.fit.terms), marks))
            unit = "row" if design.count == len(self.rows) else "cluster"
            unseen.warn_of(some(names), unit, DesignWarning)
        return np.where(unknown, np.nan, 0)

    def with_errors(self, figures: list[Figure], freedom: int) -> GLMFit:
        fit, covariance = self.fit, Covariance.of(np.array([f.deviations for f in figures]))
        errors = np.sqrt(np.diagonal(covariance.matrix)).reshape(-1, *np.shape(fit.intercept))  # type: ignore[arg-type]
        left = max(freedom - np.size(fit.coefficients) + (not self._intercept), 1)
        widened = np.array([(u.spread, min(u.freedom, left)) for _, _, u in figures]).T
        return fit._replace(
            _covariance=covariance.matrix, _intercept_error=errors[0], _standard_errors=errors[1:],
            log_likelihood=np.float64(np.nan), _degrees_of_freedom=np.float64(left),
            _by_design=True, _widened=widened, _basis=covariance.basis, _white=covariance.white,
        )  # fmt: skip

    def _square(self, change: np.ndarray) -> np.ndarray:
        return np.einsum("ia,iab,ib->i", change, self._curvatures, change)

    def _along(self, directions: np.ndarray) -> Iterator[np.ndarray]:
        """The change in each row's η, for each direction in the whitened coordinates.

        It is measured from one of the rows, so that columns far from zero cost no digits.
        """
        x, size = self._predictors, self.fit._response.core._size
        fitted, origin = x.fitted(self._intercept), as_array(x.source.take(slice(0, 1)))[0]
        basis = self._basis.reshape(-1, size, len(self._inverse))
        there = np.tensordot(np.append(1, origin[fitted]), basis, 1)
        slopes = np.zeros((len(fitted), size))
        for direction in directions:
            slopes[fitted] = basis[1:] @ direction
            yield passes.scores(x.source, origin, slopes) + there @ direction
