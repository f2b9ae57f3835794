"""A GLM's fit to rows on the host, in float64, by the solver that its columns and penalty need."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from expfam_jax._core.arrays import require, require_finite
from expfam_jax._core.errors import ConvergenceError, Status
from expfam_jax._core.memory import require_room
from expfam_jax._glm import absorbed, solver, terms
from expfam_jax._glm.lasso import Lasso
from expfam_jax._glm.problem import Problem
from expfam_jax._glm.response import Response
from expfam_jax._glm.weights import Size
from expfam_jax._rows import passes
from expfam_jax._rows.fold import add
from expfam_jax._rows.sources import Columns, Dense, Joined, Source
from expfam_jax._rows.streamed import MANY_COLUMNS, Streamed
from expfam_jax._rows.whitening import Roles
from expfam_jax.families import Bernoulli, Binomial, Poisson

Figures = dict[str, Any]
_CURES = {
    Poisson: " For rates, pass the counts with `exposure`, or use 'quasipoisson'.",
    Bernoulli: " For shares, use 'quasibinomial'.",
    Binomial: " For shares, use 'quasibinomial'.",
}


def fit(
    problem: Problem, alpha: Any, limits: tuple[Any, Any], on_step: Any, *, absorb: bool
) -> Figures:
    x, intercept, size = problem.predictors, problem.intercept, problem.response.core._size
    source, fitted, levels = x.source, x.fitted(intercept), None
    if absorb and size == 1 and (largest := x.largest_factor(MANY_COLUMNS)) is not None:
        source, codes, place = largest
        levels, fitted = absorbed.Levels(codes, fitted[place]), np.delete(fitted, place)
    size *= source.shape[1] + 1
    require_room(
        "The Hessian", (size, size), float, "Use fewer columns or levels.", copies=16, host=True
    )
    model, survey = _model(problem, source, alpha)
    rows: Any = model.rows
    active = rows.pad(fitted)
    roles = Roles(active, active & False, None, rows.pad(_in_float32(source)), intercept)
    with np.errstate(all="ignore"):
        if levels is None:
            options = {"source": source, "on_step": on_step, "errors": problem.errors}
            figures = solver.only(solver.fit(model, survey, roles, *limits, **options), active)
        else:
            require_finite_columns(source)
            figures, own = absorbed.fit(
                model, survey, roles, limits, source, levels, problem.errors, on_step
            )
            figures, at = (
                solver.only(figures | dict.fromkeys(("covariance", "_basis", "_white")), active),
                1 + fitted[: place.start].sum(),
            )
            figures |= {
                n: np.insert(figures[n], at, v[levels.fitted], axis=0) for n, v in own.items()
            }
    if figures["status"] == Status.STALLED and figures["steps"] == 0:
        require_finite_columns(source)
        raise solver.no_start()
    return jax.tree.map(lambda value: np.array(value)[()], figures)


class Path:
    """Fits under an L1 penalty, each of which starts from the last."""

    def __init__(self, problem: Problem, l1_ratio: float, limits: tuple[Any, Any]) -> None:
        if problem.errors is not None:
            raise ValueError(
                "A fit with `l1_ratio` has no standard errors. Drop `errors` and `cluster`."
            )
        source, self._fitted = (
            problem.predictors.source,
            problem.predictors.fitted(problem.intercept),
        )
        model, survey = _model(problem, source, 0.0)
        try:
            self._lasso = Lasso(model, survey, source, self._fitted, problem.intercept, l1_ratio)
        except ConvergenceError:
            require_finite_columns(source)
            raise
        self._limits = limits

    def greatest_alpha(self) -> float:
        return self._lasso.greatest_alpha(self._limits)

    def at(self, alphas: Any, on_step: Any) -> Iterator[Figures]:
        for figures in self._lasso.path(alphas, self._limits, on_step):
            yield jax.tree.map(
                lambda value: np.array(value)[()], solver.only(figures, self._fitted)
            )


def require_support(rows: Any, response: Response, cases: terms.Cases) -> None:
    cure = "Drop such rows, or choose another family."
    cure += _CURES.get(response.family._member, "") * response.has_likelihood
    if response.family._known or cases.known:
        cure = f"Check `{next(iter(response.family._known | cases.known))}`. If it is right: {cure}"
    unsupported = rows.bare().fold(terms.unsupported, add, cases, response)[1]
    require("y", ~unsupported, "lie in the family's support", cases.y, cure)


def require_finite_columns(source: Source) -> None:
    if isinstance(source, Dense):
        require_finite("x", source.values)
    elif found := passes.first_not_finite(source):
        where = "x[{0}, {1}] (row {0}, column {1}) is {2}".format(*found)
        raise ValueError(f"`x` must be finite, but {where}. Drop or fill such entries first.")


def _model(problem: Problem, source: Source, alpha: Any) -> tuple[solver.Model, terms.Survey]:
    response, cases = jax.tree.map(np.asarray, (problem.response, problem.cases))
    rows = Streamed.near_zero(source) if problem.intercept else Streamed(source)
    rows.wide = False  # standard errors need the whole Hessian
    if cases.shares is None:
        count = np.float64(rows.count)
        shares, size = rows.full(1 / count), Size(count, count, True)
    else:
        total = cases.shares.sum(dtype=np.float64)
        shares = np.divide(cases.shares, total, dtype=np.float64)
        size = Size.of(cases.shares, total, problem.weight_kind)
    model = solver.Model(rows, response, cases._replace(shares=shares), size, np.float64(alpha))
    survey = solver.survey_of(model)
    if survey.unsupported:
        require_support(rows, response, model.cases)
    return model, survey


def _in_float32(source: Any) -> np.ndarray:
    """Such columns are collinear within their own rounding, which float64 would take for signal."""
    if isinstance(source, Joined):
        single = np.zeros(source.shape[1], bool)
        single[source.is_dense] = _in_float32(source.dense)
        return single
    if isinstance(source, Columns):
        return np.array([getattr(c, "dtype", None) == np.float32 for c in source.columns], bool)
    return np.full(source.shape[1], hasattr(source, "values") and source.values.dtype == np.float32)
