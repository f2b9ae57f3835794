"""A GLM's fit to rows on the host, in float64, by the solver that its columns and penalty need."""

from typing import Any

import jax
import numpy as np

from expfam_jax._core.arrays import require, require_finite
from expfam_jax._core.errors import ConvergenceError, Status
from expfam_jax._core.memory import require_room
from expfam_jax._glm import absorbed, edge, robust, solver, terms
from expfam_jax._glm.design import Scale
from expfam_jax._glm.figures import ByTerm, Figures, Means, conclude, means_of
from expfam_jax._glm.lasso import Lasso
from expfam_jax._glm.levels import LevelObjective, Levels
from expfam_jax._glm.links import Barrier
from expfam_jax._glm.model import Limits, Model, no_start, set_up
from expfam_jax._glm.problem import Problem
from expfam_jax._glm.refine import refine
from expfam_jax._glm.response import Response
from expfam_jax._glm.verdict import Solution
from expfam_jax._glm.weights import Size
from expfam_jax._inference.sandwich import Robust
from expfam_jax._rows import passes
from expfam_jax._rows.fold import add
from expfam_jax._rows.sources import Columns, Dense, Joined, Source
from expfam_jax._rows.streamed import MANY_COLUMNS, Streamed
from expfam_jax._rows.whitening import Roles
from expfam_jax.families import Bernoulli, Binomial, Poisson
from expfam_jax.optimize._drivers import OnStep

_CURES = {
    Poisson: " For rates, pass the counts with `exposure`, or use 'quasipoisson'.",
    Bernoulli: " For shares, use 'quasibinomial'.",
    Binomial: " For shares, use 'quasibinomial'.",
}


def fit(problem: Problem, alpha: Any, limits: Limits, on_step: OnStep) -> Figures:
    x, intercept, size = problem.predictors, problem.intercept, problem.response.core._size
    source, fitted, levels = x.source, x.fitted(intercept), None
    if problem.absorb and size == 1 and (largest := x.largest_factor(MANY_COLUMNS)) is not None:
        source, codes, place = largest
        levels, fitted = Levels(source, codes, fitted[place]), np.delete(fitted, place)
    size *= source.shape[1] + 1
    cure = "Use fewer columns or levels."
    require_room("The Hessian", (size, size), float, cure, copies=16, host=True)
    model, scale = _model(problem, source, alpha)
    rows: Any = model.rows
    active, rows.on_step = rows.pad(fitted), on_step
    roles = Roles(active, active & False, None, rows.pad(_in_float32(source)), intercept)  # type: ignore[arg-type]
    with np.errstate(all="ignore"):
        if levels is None:
            solution, means = solver.solve(model, scale, roles, limits)
            if solution.verdict.status != Status.OK and (barrier := Barrier.around(model.response)):
                model = model._replace(response=barrier)
                model, solution = edge.solve(model, solution.setup, limits)
                means = means_of(rows, model.cases, solution.setup.loss(model), solution.scores)
            figures = _conclude(model, solution, means, source, problem.errors).only(active)
        else:
            require_finite_columns(source)
            objective = LevelObjective(model, set_up(model, scale, roles)[0], levels)
            figures, by_level = absorbed.fit(objective, limits, problem.errors, on_step)
            at = 1 + fitted[: place.start].sum()
            pairs = zip(figures.only(active).by_term, by_level, strict=True)
            joined = (np.insert(rest, at, own[levels.fitted], axis=0) for rest, own in pairs)
            figures = figures._replace(by_term=ByTerm._make(joined))
    if figures.status == Status.STALLED and figures.steps == 0:
        require_finite_columns(source)
        if problem.throw or problem.fits_count:
            raise no_start()
    return figures


def _conclude(
    model: Model, solution: Solution, means: Means, source: Source, design: Robust | None
) -> Figures:
    refined = None
    if model.response.quadratic and solution.verdict.status == Status.OK:
        refined, deviance = refine(source, model, solution, means.deviance)
        means = means._replace(deviance=deviance, dispersion=deviance)
    if design is not None and design.clusters is not None:
        figures = robust.by_clusters(model, solution, means, source, design)
    else:
        figures = (conclude if design is None else robust.by_rows)(model, solution, means)
    if refined is not None:
        figures = figures._replace(by_term=figures.by_term._replace(coefficients=refined))
    if solution.barrier is not None:
        figures = figures._replace(edge=edge.rows_on_edge(model, solution))
    return figures


def lasso_of(problem: Problem, l1_ratio: float) -> Lasso:
    if problem.errors is not None:
        raise ValueError(
            "A fit with `l1_ratio` has no standard errors. Drop `errors` and `cluster`."
        )
    source, fitted = problem.predictors.source, problem.predictors.fitted(problem.intercept)
    model, scale = _model(problem, source, 0.0)
    try:
        return Lasso(model, scale, source, fitted, problem.intercept, l1_ratio)
    except ConvergenceError:
        require_finite_columns(source)
        raise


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


def _model(problem: Problem, source: Source, alpha: Any) -> tuple[Model, Scale]:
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
    model = Model(rows, response, cases._replace(shares=shares), size, np.float64(alpha))
    scale, unsupported = model.survey()
    if unsupported:
        require_support(rows, response, model.cases)
    return model, scale


def _in_float32(source: Any) -> np.ndarray:
    """Such columns are collinear within their own rounding, which float64 would take for signal."""
    if isinstance(source, Joined):
        single = np.zeros(source.shape[1], bool)
        single[source.is_dense] = _in_float32(source.dense)
        return single
    if isinstance(source, Columns):
        return np.array([getattr(c, "dtype", None) == np.float32 for c in source.columns], bool)
    return np.full(source.shape[1], hasattr(source, "values") and source.values.dtype == np.float32)
