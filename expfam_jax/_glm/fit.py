"""`glm`: read the data, hand them to the solver, and report how the fit ended."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import as_float, is_traced, on_host, require_finite
from expfam_jax._core.counts import as_limits
from expfam_jax._core.errors import ConvergenceError, Status, nan_unless, warn
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax._core.rounding import computes_as_given
from expfam_jax._glm import dispersion, effects, host, inputs, solver
from expfam_jax._glm.figures import ByTerm, Figures, Totals
from expfam_jax._glm.links import search_information
from expfam_jax._glm.model import Limits, no_start
from expfam_jax._glm.problem import DesignWarning, Problem
from expfam_jax._glm.result import GLMFit
from expfam_jax._glm.weights import UNSTATED
from expfam_jax._inference import unseen
from expfam_jax._inference.wald import Covariance
from expfam_jax._rows.resident import Resident
from expfam_jax._tables.tables import some


@on_any_mesh
@computes_as_given
def glm(
    family: Any,
    x: Any,
    y: Any,
    *,
    link: str | None = None,
    predictors: Any = None,
    interactions: Any = (),
    weights: Any = None,
    weight_kind: str | None = None,
    offset: Any = None,
    exposure: Any = None,
    errors: str | None = None,
    cluster: Any = None,
    alpha: Any = 0.0,
    l1_ratio: float = 0.0,
    shared: Any = (),
    intercept: bool = True,
    tolerance: float = 1e-9,
    max_steps: int = 200,
    progress: ProgressOption = False,
    throw: bool = True,
    **known: Any,
) -> GLMFit:
    """Fit y by a family with the linear predictor η = intercept + x·coefficients + offset.

    Tables and NumPy arrays are fitted in float64, without a copy. JAX arrays give results in their
    own dtype, and work under jit, vmap and grad; failure and separation are then NaN and a status.
    Separation and collinear columns otherwise raise a `DesignWarning` that names the columns.

    Args:
        family: A name such as "poisson", a class of the catalogue, or a `Family`. Also "tweedie"
            with `power=`, "quasipoisson" and "quasibinomial". "negative_binomial" with no
            `total_count` fits that too. For Normal, Gamma and InverseGaussian, all rows share a
            dispersion.
        x: Shape (rows, columns), dense or sparse, or a table. `y`, `weights`, `offset` and the
            known parameters may then be its columns, by name or as Series, and all other columns
            are the predictors. A text or categorical column is a factor, whose first level is the
            reference. Without an intercept, the first factor keeps all its levels.
        y: One point of the family per row. With a table, it may be a formula such as
            "claims ~ bs(age, df=5) + region * power", which needs the extra `formula`.
        link: "identity", "log", "sqrt", "inverse" or "inverse_squared"; for chances "logit",
            "probit", "cloglog", "log" or "identity". The default is the canonical link, but "log"
            for "tweedie" and for a fitted `total_count`.
        predictors: The names of a table's columns to use, in place of all the others.
        interactions: Groups of a table's predictors to multiply, as in [("age", "region")].
        weights: Of each row's term in the loss. A row with no weight or no trials is left out.
        weight_kind: "frequency" if a row stands for so many identical observations, "precision" if
            its variance is the dispersion over its weight, or "sampling" for inverse chances of
            selection, which get robust errors. Without it, a weighted fit has no errors, tests or
            intervals.
        offset: Added to η.
        exposure: Multiplies the mean, under the log link, or the hazard under "cloglog".
        errors: "robust" for sandwich errors, which hold where the family's variance is wrong.
        cluster: A label for each row, or a column's name. Gives robust errors that allow the rows
            of a cluster to be dependent.
        alpha: Adds alpha·‖coefficients‖²/2 to the mean loss, which is half the mean deviance.
        l1_ratio: The share of that penalty to replace by alpha·‖coefficients‖₁; 1 is the lasso.
        shared: Entries of a longer η, by position, that are the same in all rows.
        intercept: Whether to fit one. It is never penalised.
        tolerance: On the whitened gradient. In float32, rounding comes first.
        max_steps: Of the solver.
        progress: Report each step of a fit in float64 on stderr, or to a function of the step's
            number and error.
        throw: If False, a fit that stops short gives NaN and its `status`, and no error.
        **known: Parameters outside η, one in all or one per row, such as `total_count`.

    Raises:
        ValueError: An argument is misshapen or not finite, or `y` is outside the family's support.
        ConvergenceError: The solver stopped short of a maximum.
    """
    limits = as_limits(tolerance, max_steps)
    problem = Problem(
        family, x, y, known, link=link, interactions=interactions, weights=weights,
        weight_kind=weight_kind, offset=offset, exposure=exposure, errors=errors, cluster=cluster,
        predictors=predictors, shared=shared, intercept=intercept, throw=throw,
    )  # fmt: skip
    return fit_glm(problem, limits, alpha, l1_ratio, progress)


def fit_glm(
    problem: Problem, limits: Limits, alpha: Any = 0.0, l1_ratio: Any = 0.0, progress: Any = False
) -> GLMFit:
    alpha, l1_ratio = inputs.read_alpha(alpha), inputs.read_ratio(l1_ratio)
    sparse = l1_ratio > 0 and (is_traced(alpha) or alpha > 0)
    if sparse or problem.fits_count or (problem.errors and problem.errors.clusters is not None):
        problem.require_host("A fit with `l1_ratio`, `cluster` or no `total_count`", alpha)
    if is_traced(alpha) or not problem.on_host:
        problem.on_host = False
        return finish(problem, _on_device(problem, alpha, limits))
    with reporting(progress) as on_step:

        def solve() -> Figures:
            if sparse:
                return next(host.lasso_of(problem, l1_ratio).path([float(alpha)], limits, on_step))
            return host.fit(problem, alpha, limits, on_step)

        try:
            figures = _with_count(problem, solve) if problem.fits_count else solve()
        except ConvergenceError:
            if problem.throw:
                raise
            figures = _stalled(problem)
        return finish(problem, figures)


def _stalled(problem: Problem) -> Figures:
    """For a fit that ended with no figures at all."""
    count, nan = 1 + problem.predictors.fitted(problem.intercept).sum(), np.float64(np.nan)
    by_term = ByTerm.without_errors(np.full((count, problem.response.core._size), nan))
    return Figures(by_term, Totals(*[nan] * 6), nan, np.int32(Status.STALLED), np.int32(0))


def finish(problem: Problem, figures: Figures) -> GLMFit:
    """Report how the fit ended, and make the result."""
    x, dtype = problem.predictors, problem.dtype
    if problem.on_host:  # arrays of the caller's own, and scalars
        figures = jax.tree.map(lambda v: np.array(v)[()], figures)
    if is_traced(figures):
        ok = figures.status == Status.OK
        figures = jax.tree.map(lambda v: nan_unless(ok, v) if v.dtype == dtype else v, figures)
    elif int(figures.status) in (Status.OK, Status.INFEASIBLE):
        _warn_of(figures, problem)
    elif problem.throw:
        raise _stopped_short(figures, problem)
    else:
        figures = jax.tree.map(lambda v: _nan(v) if v.dtype.kind == "f" else v, figures)
        if problem.fits_count:
            problem.response = problem.response.knowing({"total_count": np.float64(np.nan)})
    fit = _assemble(figures, problem)
    if problem.on_host and isinstance(x.values, jax.Array):
        moved = jax.tree.map(
            lambda v: jax.device_put(v.astype(dtype) if v.dtype == float else v),
            fit._replace(_response=None),
        )
        fit = moved._replace(_response=fit._response, _unheld=False)  # the warning below tells
    fit._warn_if_cancelling(fit.coefficients.dtype)
    effects.remember(fit, problem)
    return fit


def _with_count(problem: Problem, solve: Callable[[], Figures]) -> Figures:
    cases = jax.tree.map(np.asarray, problem.cases)

    def fit_at(count: float) -> tuple[Figures, np.ndarray]:
        problem.response = problem.response.knowing({"total_count": np.float64(count)})
        figures = solve()
        fit = _assemble(figures, problem)
        return figures, fit._means(problem.predictors, problem.response, cases)

    weights = np.ones(len(cases.y)) if cases.shares is None else cases.shares
    figures = dispersion.in_turns(fit_at, cases.y, weights / weights.sum())
    if problem.response.family._known["total_count"] == dispersion.POISSON:
        warn(
            "The counts vary no more than Poisson counts, so `total_count` has no maximum and this "
            "is the Poisson fit. For less variance, use 'quasipoisson'.",
            DesignWarning,
        )
    return figures


def _on_device(problem: Problem, alpha: Any, limits: Limits) -> Figures:
    dtype, cases = problem.dtype, problem.cases
    known = {n: jnp.asarray(v, dtype) for n, v in problem.response.family._known.items()}
    problem.response = response = problem.response.knowing(known)
    values = as_float("x", problem.predictors.array(problem.intercept), dtype)
    y = as_float("y", cases.y, dtype)
    rest = cases._replace(y=None)
    cases = jax.tree.map(lambda a: as_float("offset", a, dtype, advice=None), rest)._replace(y=y)
    alpha, limits = jnp.asarray(alpha, dtype), (jnp.asarray(limits[0], dtype), jnp.int32(limits[1]))
    kind = "frequency" if problem.weight_kind == UNSTATED else problem.weight_kind
    form = {"intercept": problem.intercept, "sandwich": problem.errors is not None, "kind": kind}
    figures = solver.fit_resident(values, response, cases, alpha, limits, **form)
    if not is_traced(figures.status):
        if figures.status.item() == Status.INVALID_INPUT:
            require_finite("x", values)
            cases = cases._replace(shares=jnp.zeros_like(y, shape=len(y)))
            host.require_support(Resident(values), response, cases)
        stuck = figures.status.item() == Status.STALLED and figures.steps.item() == 0
        if stuck and problem.throw and not is_traced(figures):
            raise no_start()
    return figures


def _stopped_short(figures: Figures, problem: Problem) -> Exception:
    cause = (
        "The best η may lie on the edge of the family's domain, or span more than the precision "
        "resolves. Try a small `alpha`, more `max_steps`, or float64. An `offset` is on the scale "
        "of η, so an exposure needs its logarithm."
        if problem.response.canonical is problem.response
        or search_information(problem.response) == "convex"
        else "Under this link, a fitted mean has likely reached the edge of what the family "
        "allows, such as 0. Use a link that cannot: 'log' for positive means, and 'logit' or "
        "'probit' for chances. Or raise `max_steps`."
    )
    status, steps = Status(int(figures.status)), int(figures.steps)
    message = f"The GLM stopped short of a maximum after {steps} steps ({status.name}). {cause}"
    return ConvergenceError(message, status=status, steps=steps)


def _warn_of(figures: Figures, problem: Problem) -> None:
    x, intercept, totals = problem.predictors, problem.intercept, figures.totals
    collinear, separating, unknown = map(np.asarray, figures.by_term[2:])

    def listed(marks: Any) -> str:
        names = x._replace(names=x.names or (*range(x.values.shape[1]),)).labels(intercept)
        chosen = [names[j] for j in np.flatnonzero(marks[1:])]
        if not chosen:
            return "the intercept"
        text = f"column{'s' * (len(chosen) > 1)} {some(chosen)} of `x`"
        return f"{text} and the intercept" if marks[0] and intercept else text

    if collinear.any():
        warn(
            f"Collinear or constant: {listed(collinear)}. Predictions stand, but these "
            "coefficients are one solution of many, and their standard errors are NaN. Drop one "
            "column of each dependent set, or set `alpha` above 0.",
            DesignWarning,
        )
    if int(figures.status) == Status.INFEASIBLE:
        cause = "the intercept alone"
        cure = "Some outcome never occurs in `y`; add rows that differ"
        if separating[1:].any():
            cause, cure = listed(separating), "Set `alpha` above 0, or drop or merge such columns"
            cure += ". If all levels of a factor are named, look at its first" * bool(x.factors)
        warn(
            f"Perfect separation: some rows are predicted exactly, mainly by {cause}, so the "
            "likelihood has no maximum. The coefficients that run off to infinity stand where the "
            f"solver stopped, and their standard errors are inf. {cure}.",
            DesignWarning,
        )
    stated = problem.weight_kind != UNSTATED
    if np.any(edge := figures.edge):
        fixed = f", and are NaN for {listed(unknown)}" if stated and unknown.any() else ""
        warn(
            "The likelihood is greatest where some fitted means are at the edge of what the family "
            f"allows, such as 0: {np.sum(edge):,} of them, first in row {np.argmax(edge)}. "
            f"Standard errors take those means as known{fixed}. To stay inside, use link='log' for "
            "counts or 'logit' for chances.",
            DesignWarning,
        )
    elif unknown.any():
        unit = "cluster" if problem.errors and problem.errors.groups else "row"
        unseen.warn_of(listed(unknown), unit, DesignWarning)
    if stated and np.isnan(totals.dispersion):
        warn(
            f"{float(totals.observations):g} observations leave no degrees of freedom for the "
            "dispersion, so it and the standard errors are NaN. Use fewer columns, or if the "
            "weights do not count observations, another `weight_kind`.",
            DesignWarning,
        )
    elif stated and problem.cases.shares is not None and totals.freedom < -1e-6:
        warn(
            f"The weights stand for {float(totals.observations):g} observations, which is fewer "
            "than the parameters. If they do not count observations, use another `weight_kind`.",
            DesignWarning,
        )


def _nan(value: Any) -> Any:
    return on_host(lambda value: value * np.nan, value)


def _assemble(figures: Figures, problem: Problem) -> GLMFit:
    response, x, robust = problem.response, problem.predictors, problem.errors
    response = jax.tree.map(np.asarray, response) if problem.on_host else response
    errors: Any
    coefficients, errors = figures.by_term.coefficients, figures.by_term.errors
    totals, covariance = figures.totals, figures.covariance
    if response.core._size == 1:
        coefficients, errors = coefficients[:, 0], errors[:, 0]
    intercept_error, errors = errors[0], errors[1:]
    if problem.weight_kind == UNSTATED:
        intercept_error = errors = None
        totals, covariance = totals._replace(overdispersion=None), Covariance()
    if problem.weight_kind == "sampling":  # such rows have no likelihood
        totals = totals._replace(log_likelihood=_nan(totals.log_likelihood))
    return GLMFit._unchecked(
        coefficients=coefficients[1:], intercept=coefficients[0],
        _standard_errors=errors, _intercept_error=intercept_error,
        _covariance=covariance.matrix, _basis=covariance.basis, _white=covariance.white,
        deviance=totals.deviance, log_likelihood=totals.log_likelihood,
        dispersion=totals.dispersion, _overdispersion=totals.overdispersion,
        _count=totals.observations, _degrees_of_freedom=totals.freedom,
        status=figures.status, steps=figures.steps, _cancellation=figures.cancellation,
        _response=response, _names=x.names, _factors=x.factors, _interactions=x.interactions,
        _formula=x.formula,
        _has_intercept=problem.intercept, _has_offset=problem.has_offset,
        _has_exposure=problem.has_exposure, _fits_count=problem.fits_count,
        _clusters=None if robust is None else robust.groups, _weight_kind=problem.weight_kind,
    )  # fmt: skip
