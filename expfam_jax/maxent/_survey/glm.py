"""A GLM on weighted rows, and how its coefficients depend on the weights."""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np

from expfam_jax._core.devices import in_threads
from expfam_jax._core.errors import withheld_warnings
from expfam_jax._core.progress import ProgressOption
from expfam_jax._core.public import Late
from expfam_jax._glm import terms
from expfam_jax._glm.fit import fit_glm
from expfam_jax._glm.kept import kept_by
from expfam_jax._glm.model import Limits
from expfam_jax._glm.problem import DesignWarning, Problem
from expfam_jax._glm.result import GLMFit
from expfam_jax._inference import unseen
from expfam_jax._inference.design import Design, numbered
from expfam_jax._inference.estimate import Figure
from expfam_jax._inference.wald import Covariance
from expfam_jax._rows.fold import add
from expfam_jax._rows.sources import as_array
from expfam_jax._rows.streamed import Streamed
from expfam_jax._tables.formula import columns_used, is_formula
from expfam_jax._tables.tables import Table, as_names, is_name, some
from expfam_jax.maxent._survey.domains import Domains

sparse = Late("scipy.sparse")

_ENTRIES, _KEPT = 2**18, 2**25


def pose(
    table: Table,
    domains: Domains,
    weights: np.ndarray,
    family: Any,
    outcome: Any,
    predictors: Sequence[Any] | None,
    others: dict[str, Any],
    form: dict[str, Any],
    taken: list[Any],
) -> tuple[np.ndarray, Problem]:
    """The rows that have weight and all that the model reads, and the GLM on them.

    `others` may hold a value for each row, and `form` cannot. A `.` leaves out the columns `taken`.
    """
    if is_formula(outcome, table):
        taken = [*taken, *(value for value in others.values() if isinstance(value, str))]
        names = columns_used(outcome, table, taken)
        table = table.without(set(taken) - set(names))
    elif predictors is None:
        raise TypeError('Name the `predictors`, or give a formula such as "pay ~ age + sex".')
    elif table.is_numeric(outcome):
        names, others = as_names("predictors", predictors), others | {"outcome": outcome}
        if is_name(outcome) and outcome in names:
            raise ValueError(f"`predictors` must not include the outcome, {outcome!r}.")
    else:
        raise TypeError(
            "`outcome` must hold numbers. For two levels, pass a comparison such as "
            'table["awards"] == "Yes"; for more, code them as 0, 1, 2 and so on.'
        )
    used, columns = domains.rows & (weights != 0), {}
    for name in names:
        used &= domains.answered(name, "predictors")
    for argument, given in others.items():
        if isinstance(given, str) or np.ndim(given) or argument == "outcome":
            columns[argument], answered = domains.numbers(given, argument)
            used &= answered
    rows = np.flatnonzero(used)
    if not len(rows) or weights[rows].min() < 0:
        raise ValueError(
            "A regression needs rows that have all its columns, and no negative weights. Drop "
            "a predictor that is mostly missing, or calibrate with `ratio_bounds`."
        )
    known: dict[str, Any] = {
        n: columns[n][rows] if n in columns else v for n, v in others.items() if v is not None
    }
    y, linear = (
        known.pop("outcome", outcome),
        {n: known.pop(n, None) for n in ("offset", "exposure")},
    )
    return rows, Problem(
        family, table if used.all() else table.take(rows), y, known, predictors=predictors,
        weights=weights[rows] / weights[rows].mean(), weight_kind="frequency", absorb=False,
        **linear, **form,
    )  # fmt: skip


class WeightedFit:
    """`rows` are the positions of the problem's rows, among those that have `weights`."""

    def __init__(
        self,
        problem: Problem,
        rows: np.ndarray,
        weights: np.ndarray,
        limits: Limits,
        progress: ProgressOption,
    ) -> None:
        self._problem, self._limits, self.rows = problem, limits, rows
        self._weights, self._mass = weights[rows], weights[rows].mean()
        fit: Any
        self.fit = fit = self._fitted(problem, progress)
        used = fit._basis.any(axis=0)  # the whitened coordinates that are not padding
        inverse = fit._white[np.ix_(used, used)] / (fit.dispersion * self._mass)
        self._basis, self._root = fit._basis[:, used], np.linalg.cholesky(inverse)
        """The root is that of the Hessian's inverse, in those coordinates."""
        x, cases = problem.predictors, jax.tree.map(np.asarray, problem.cases)
        data = cases._replace(shares=None), fit._eta_on_host(x)
        found = Streamed(x.source).bare().fold(terms.derivatives, add, data, fit._response)[1]
        self._slopes, self._curvatures = found
        self.determined = np.isfinite(_errors_of(fit))
        """Whether each coefficient is neither collinear nor separating."""

    def under(self, weights: np.ndarray) -> np.ndarray:
        """The coefficients, or NaN if undetermined, with other weights for the table's rows."""
        if (own := weights[self.rows]).min() < 0:
            raise ValueError("A regression needs weights that are not negative.")
        problem = copy.copy(self._problem)
        shares = own / self._mass * (problem.cases.shares > 0)  # a row with no trials has none
        problem.cases, problem.fits_count = problem.cases._replace(shares=shares), False
        with withheld_warnings():
            fit = self._fitted(problem, False)
        return np.where(np.isfinite(_errors_of(fit)), fit._stacked(np).ravel(), np.nan)

    def named(self, marks: np.ndarray) -> str:
        """The terms of some coefficients."""
        by_term = map(np.any, marks.reshape(len(self.fit.terms) + 1, -1))
        return some(list(compress(("intercept", *self.fit.terms), by_term)))

    def _fitted(self, problem: Problem, progress: ProgressOption) -> GLMFit:
        fit = fit_glm(problem, self._limits, progress=progress)
        if not fit.dispersion > 0:
            raise ValueError(
                "The terms fit the outcome exactly, so there are no standard errors. Drop some."
            )
        return fit

    def changes(
        self, units: np.ndarray, count: int, weights: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each coefficient, two weighted sums over each unit's rows.

        The first is of its slope in a row's weight, which is −H⁻¹ times the row's score. The
        second is of how large the model expects that to be.
        """

        def terms(along: np.ndarray, part: slice, summed: Any) -> np.ndarray:
            own, curvatures = weights[self.rows[part]], self._curvatures[part]
            pairs = zip(along.swapaxes(0, 1), self._slopes[part].T, strict=True)
            change = sum(summed(each, -own * slopes) for each, slopes in pairs)
            if along.shape[1] == 1:  # the same, with no pass for the squares
                loads = summed(abs(along[:, 0]), own * np.sqrt(abs(curvatures[:, 0, 0])))
            else:
                loads = summed(np.sqrt(abs(np.sum(curvatures @ along * along, axis=1))), own)
            return np.stack([change, loads], axis=1)

        directions, step = self._basis @ self._root @ self._root.T, max(_KEPT // count, 1)
        for start in range(0, len(directions), step):
            some = directions[start : start + step]
            yield from self._sums(terms, some, units, count).T  # type: ignore[misc]

    def leverage(self, units: np.ndarray, count: int) -> np.ndarray:
        """Of each unit."""

        def terms(along: np.ndarray, part: slice, summed: Any) -> np.ndarray:
            products = np.einsum("iap,ibp->iab", along, along)
            return summed(
                np.sum(products * self._curvatures[part], axis=(1, 2)), self._weights[part]
            )

        return self._sums(terms, self._root.T, units, count)

    def unless_single(self, design: Design, leverage: np.ndarray) -> np.ndarray:
        """For each coefficient zero; or NaN, with a warning, if it rests on a single unit.

        Such a unit has a `leverage` of 1 or more.
        """
        root, sampled = self._root, design.left[design.strata] > 0
        if not np.any(sampled & (leverage > 1 - 1e-6)):
            return np.zeros(len(self._basis))
        units, white = design.units[self.rows], self._along(root.T)(slice(None))
        pulled = self._curvatures @ white * self._weights[:, None, None]

        def information(factors: np.ndarray) -> np.ndarray:
            return np.tensordot(white * factors[:, None, None], pulled, ((0, 1), (0, 1)))

        lost = unseen.within_one_cluster(information, units, sampled[: units.max() + 1])
        unknown = unseen.is_unseen(self._basis @ root, np.eye(len(lost)), lost) & self.determined
        if unknown.any():
            unit = "row" if design.count == len(design.units) else "cluster"
            unseen.warn_of(self.named(unknown), unit, DesignWarning)
        return np.where(unknown, np.nan, 0)

    def with_errors(self, figures: list[Figure], freedom: int) -> GLMFit:
        fit, covariance = self.fit, Covariance.of(np.array([f.deviations for f in figures]))
        void = np.where(self.determined, 0, _errors_of(fit))
        matrix = covariance.matrix + void + void[:, None]  # type: ignore[operator]
        errors = np.sqrt(np.diagonal(matrix)).reshape(-1, *np.shape(fit.intercept))
        left = max(
            freedom
            - len(self._root)
            + self._slopes.shape[1] * fit._has_intercept
            + (not fit._has_intercept),
            1,
        )
        widened = np.array([(u.spread, min(u.freedom, left)) for _, _, u in figures]).T
        found = fit._replace(
            _covariance=matrix, _intercept_error=errors[0], _standard_errors=errors[1:],
            log_likelihood=np.float64(np.nan), _degrees_of_freedom=np.float64(left),
            _by_design=True, _widened=widened, _basis=covariance.basis, _white=covariance.white,
        )  # fmt: skip
        found._cached("rows", lambda: kept_by(fit))
        found._cached("whitening", lambda: self._basis)
        return found

    def _sums(
        self, terms: Any, directions: np.ndarray, units: np.ndarray, count: int
    ) -> np.ndarray:
        """`terms` gets `_along` for some rows, their slice, and their weighted sum by unit."""
        along, units = self._along(directions), units[self.rows]
        step = max(_ENTRIES // (len(directions) * self._slopes.shape[1]), 256)

        def sums(start: int) -> tuple[np.ndarray, np.ndarray]:
            present, own = numbered(units[(part := slice(start, start + step))])

            def summed(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
                return sparse.csc_array((weights, own, np.arange(len(own) + 1))) @ values

            return present, terms(along(part), part, summed)

        total = None
        for present, found in in_threads(sums, range(0, len(units), step)):
            total = np.zeros((count, *found.shape[1:])) if total is None else total
            total[present] += found
        return total  # type: ignore[return-value]

    def _along(self, directions: np.ndarray) -> Callable[[slice], np.ndarray]:
        """The change in some rows' η, with a last axis of directions in the whitened coordinates.

        It is measured from one of the rows, so that columns far from zero cost no digits.
        """
        x, size = self._problem.predictors, self._slopes.shape[1]
        fitted, origin = x.fitted(self._problem.intercept), as_array(x.source.take(slice(0, 1)))[0]
        basis = self._basis.reshape(-1, size * len(self._root))
        there = (np.append(1, origin[fitted]) @ basis).reshape(size, -1) @ directions.T
        slopes = np.zeros((len(fitted), there.size))
        slopes[fitted] = (self._basis[size:] @ directions.T).reshape(-1, there.size)

        def along(part: slice) -> np.ndarray:
            rows = as_array(x.source.take(part))
            found = np.subtract(rows, origin, out=rows) @ slopes
            return np.add(found, there.ravel(), out=found).reshape(-1, *there.shape)

        return along


def _errors_of(fit: GLMFit) -> np.ndarray:
    return np.append(fit.intercept_error, fit.standard_errors)
