"""Fitting a GLM on any rows with the library's one solver, and what its minimum tells."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import ConvergenceError, Status
from expfam_jax._rows.fold import Rows, add
from expfam_jax._rows.objective import Coordinates, Objective, pilot_of, reuse_for
from expfam_jax._rows.resident import Resident
from expfam_jax._rows.rounding import epsilon
from expfam_jax._rows.whitening import Frame, Roles, gain_limit, whiten
from expfam_jax.families._glm import terms
from expfam_jax.families._glm.design import Design, Ridge, Scale, scale_of
from expfam_jax.families._glm.refine import refine
from expfam_jax.families._glm.response import Response
from expfam_jax.families._glm.sandwich import Errors, clustered
from expfam_jax.optimize._implicit import implicit_root
from expfam_jax.optimize._loop import Evaluation, Stopping, minimize

# Sums of raw squares lose the square of this factor, which standard errors can still spare.
_GAIN = 300.0
# A direction of no return is followed this many times further, to see that the loss stays down.
_PROBE = 4.0


class Model(NamedTuple):
    """What a fit is a function of."""

    rows: Rows
    response: Response
    cases: terms.Cases
    count: Array
    """The total weight."""
    alpha: Array


def survey_of(model: Model) -> terms.Survey:
    return model.rows.bare().fold(terms.survey, add, model.cases, model.response)[0]


def no_start() -> Exception:
    return ConvergenceError(
        "No coefficients were found at which every row's η is in the family's domain and its loss "
        "is finite. Fit an intercept, and check the scale of `y` and `offset`."
    )


class Setup:
    """The coordinates, the objective in them, and a start at which it is finite."""

    def __init__(self, model: Model, survey: terms.Survey, roles: Roles) -> None:
        rows, response, cases, _, alpha = model
        scale, self.pilot = rows.run(scale_of, response, survey), pilot_of(rows, factors=True)
        roles = roles._replace(softness=roles.active * alpha**0.5 * scale.softness)
        frame = whiten(rows, cases.shares, roles, sample=self.pilot, exact=True)
        offsets: Any = (survey.offset,)
        if cases.offset is not None:  # one of these keeps η in a domain with one end
            offsets += cases.offset.min(axis=0), cases.offset.max(axis=0)
        planned = rows.run(_plan, frame, scale, roles, response, alpha, offsets)
        self.design, self.ridge, starts, self.noise = planned
        self.loss = terms.Likelihood(response, scale.whitener, scale.spread)
        centre = frame.mean * roles.centred - rows.origin
        self._coordinates = Coordinates(centre, self.design.given[1:, 1:], roles.centred)
        # Whitening a block would make its factors dense, so those get more latitude.
        self._projected = frame.gain > min(gain_limit(rows.dtype), _GAIN if rows.dense else np.inf)
        self.free = None
        if response.shared:
            slopes = ~np.isin(np.arange(len(scale.eta)), response.shared)
            self.free = np.append(slopes | True, np.tile(slopes, rows.columns))
        self.objective = self.objective_of(model)

        def outside(i: Array) -> Array:
            return (i < len(starts) - 1) & ~(abs(self.objective(starts[i], False).value) < np.inf)

        first = rows.loop(outside, lambda i: i + 1, np.int32(0)) if len(starts) > 1 else 0
        self.start = starts[first]

    def objective_of(self, model: Model, ridge: Ridge | None = None, loss: Any = None) -> Objective:
        loss, size = (
            (loss or self.loss)._replace(response=model.response),
            self.design.scale.eta.shape,
        )
        given = self._coordinates, self._projected, ridge or self.ridge
        return Objective(
            model.rows, loss, model.cases, *given, () if size == (1,) else size, self.free
        )

    def stopping(self, tolerance: Array, max_steps: Array) -> Stopping:
        # Without a dispersion, the likelihood itself says what is small.
        unit = 1 if self.loss.response.dispersed else self.loss.spread**0.5
        return Stopping(tolerance=tolerance / unit, gradient_noise=self.noise, max_steps=max_steps)


def fit(
    model: Model,
    survey: terms.Survey,
    roles: Roles,
    tolerance: Array,
    max_steps: Array,
    live: Model | None = None,
    source: Any = None,
    on_step: Any = None,
    errors: Any = None,
) -> dict[str, Array]:
    """The fit's figures. They are differentiable in `live`, of which `model` is a stopped copy.

    Rows on the host come with their `source`, on which least squares are refined.
    """
    (rows, response, cases, _, alpha), setup = model, Setup(model, survey, roles)
    objective, start, design = setup.objective, setup.start, setup.design
    stopping, guess = setup.stopping(tolerance, max_steps), None
    if setup.pilot is not None:
        guess = objective.guess(setup.pilot, _inflate, start, stopping.floor)
    options: Any = {"reuse": reuse_for(rows), "guess": guess, "on_step": on_step}
    result = minimize(rows, objective, start, stopping, aux=objective.aux(), **options)

    x, final = result.x, objective
    if live is not None:
        final = setup.objective_of(live, Ridge.of(design, live.response, live.alpha))
        x = implicit_root(lambda x: final(x, False).grad, x)
    end, model = final(x, True), live or model
    fixed = end if live is None else jax.lax.stop_gradient(end)
    verdict = _judge(objective, start, result.x, fixed, result.status)

    refined = {}

    def refining(deviance: Array) -> Array:
        refined["coefficients"], deviance = refine(
            source, cases, alpha, design, end.hessian, x, deviance
        )
        return deviance

    refines = response.quadratic and source is not None and verdict.status == Status.OK
    means = means_of(model, final.loss, end.aux[0], refining if refines else None)
    bread, meat = (
        (end.hessian, None)
        if errors is None
        else _sandwich(setup, model, final, x, end, source, errors)
    )
    given = design, final.penalty, x, bread, verdict, means, model.count, meat, 0.0, setup.free
    figures = corrected(rows.run(conclude, *given), errors)
    return figures | refined | {"status": verdict.status, "steps": result.steps}


class Means(NamedTuple):
    """Of the rows' terms. Pearson's statistic has its place by what it estimates, if anything."""

    deviance: Array
    likelihood: Array
    dispersion: Array
    overdispersion: Array


def means_of(model: Model, loss: Any, scores: Array, refining: Any = None) -> Means:
    bare, response = model.rows.bare(), model.response
    deviance, pearson, likelihood = bare.fold(terms.misfit, add, (model.cases, scores), loss)[0]
    if refining is not None:
        deviance = pearson = refining(deviance)
    if not response.has_likelihood:
        likelihood = likelihood * np.nan
    elif response.dispersed:
        likelihood = bare.fold(terms.peak, add, model.cases, response, deviance)[0] - 0.5
    return Means(
        deviance,
        likelihood,
        pearson if response.dispersed else None,
        pearson if terms.is_counted(response) else None,
    )


def totals(means: Means, count: Array, freedom: Array) -> dict[str, Array]:
    deviance, likelihood, pearson, excess = means
    per_freedom, dispersion = (
        count / jnp.where(freedom > 1e-6 * count, freedom, jnp.nan),
        jnp.ones_like(deviance),
    )
    if pearson is not None:
        dispersion = pearson * per_freedom
        likelihood = jnp.where(deviance > 0, likelihood, jnp.inf)
    return {
        "dispersion": dispersion,
        "overdispersion": None if excess is None else excess * per_freedom,
        "deviance": deviance * count,
        "log_likelihood": likelihood * count,
        "count": count,
        "degrees_of_freedom": freedom,
    }


def corrected(figures: dict[str, Array], errors: Errors | None) -> dict[str, Array]:
    if errors is None or errors.clusters is None:
        return figures
    factor = errors.correction(figures["count"], figures["degrees_of_freedom"])
    return figures | {
        "errors": figures["errors"] * factor**0.5,
        "covariance": figures["covariance"] * factor,
    }


def _sandwich(
    setup: Setup, model: Model, final: Any, x: Array, end: Evaluation, source: Any, errors: Errors
) -> tuple[Array, Array]:
    """The loss's own Hessian, and the mean square of the scores."""

    def information(kind: str, ridge: Ridge) -> Array:
        return setup.objective_of(model, ridge, setup.loss._replace(information=kind))(
            x, True
        ).hessian

    response, scale = model.response, setup.design.scale
    bread = (
        end.hessian if response.canonical is response else information("observed", final.penalty)
    )
    if errors.clusters is None:
        return bread, information("scores", Ridge(0 * final.penalty.hessian))
    data = model.cases, end.aux[0].reshape(model.rows.count, -1) @ scale.whitener.T
    slopes = model.rows.bare().fold(terms.derivatives, add, data, response)[1][0]
    scores = np.nan_to_num(slopes) @ scale.whitener * model.cases.shares[:, None]
    return bread, clustered(source, errors, scores, setup.design.given) * (
        model.count / scale.spread
    )


@compiled(static_argnames=("intercept", "errors"))
def fit_resident(
    x: Array,
    response: Response,
    cases: terms.Cases,
    alpha: Array,
    intercept: bool,
    tolerance: Array,
    max_steps: Array,
    errors: Errors | None,
) -> dict[str, Array]:
    """The same under any transform. `cases.shares` holds the weights as given, or None."""
    weights = jnp.ones_like(x, shape=len(x)) if cases.shares is None else cases.shares
    count, active = weights.sum(), np.arange(max(x.shape[1], 1)) < x.shape[1]
    x = x if active.all() else jnp.zeros_like(weights)[:, None]
    given = response, cases._replace(shares=weights / count), count, alpha
    model = Model(Resident(jax.lax.stop_gradient(x)), *jax.lax.stop_gradient(given))
    survey = survey_of(model)
    valid = (survey.unsupported == 0) & (alpha >= 0) & jnp.all(weights >= 0) & (count > 0)
    for leaf in jax.tree.leaves((x, given[1:])):
        valid &= jnp.all(jnp.isfinite(leaf))
    roles = Roles.of(active, None)._replace(centred=intercept)
    figures = fit(
        model,
        survey,
        roles,
        tolerance,
        jnp.where(valid, max_steps, 1),
        Model(Resident(x), *given),
        errors=errors,
    )
    status = jnp.where(valid, figures["status"], Status.INVALID_INPUT).astype(np.int32)
    return only(figures, active) | {"status": status}


def only(figures: dict[str, Array], active: np.ndarray) -> dict[str, Array]:
    """Leave out the columns that were not fitted."""
    if active.all():
        return figures
    kept = np.flatnonzero(np.append(True, active))
    each = {n: figures[n][kept] for n in ("coefficients", "errors", "collinear", "separating")}
    if figures["covariance"] is None:
        return figures | each
    k = each["errors"].shape[1]
    flat = (kept[:, None] * k + np.arange(k)).ravel()
    return figures | each | {"covariance": figures["covariance"][flat[:, None], flat]}


def _plan(
    frame: Frame, scale: Scale, roles: Roles, response: Response, alpha: Array, offsets: Any
) -> tuple[Design, Ridge, Array, Array]:
    design = Design.of(frame, scale, roles.centred)
    return design, Ridge.of(design, response, alpha), *design.starts(offsets)


def _inflate(cases: terms.Cases, times: float) -> terms.Cases:
    return cases._replace(shares=cases.shares * times)


class Verdict(NamedTuple):
    status: Array
    runaway: Array
    """A direction in which the likelihood rises for ever, or zeros."""
    flat: Array
    """The projector onto the directions that are then without curvature."""


def _spectrum(hessian: Array) -> tuple[Array, Array]:
    curvatures, vectors = jnp.linalg.eigh(jnp.where(jnp.isfinite(hessian), hessian, 0))
    return curvatures / jnp.maximum(curvatures[-1], 1), vectors


def _judge(objective: Objective, start: Array, x: Array, end: Evaluation, status: Array) -> Verdict:
    """Tell a minimum from separation, where the gradient vanishes only as x goes to infinity."""
    rows, eps = objective.rows, epsilon(x)
    curvatures, vectors = rows.run(_spectrum, end.hessian)
    plain = Verdict(status, np.zeros(x.shape, x.dtype), np.zeros(vectors.shape, x.dtype))

    def along(cut: float, otherwise: Verdict) -> Verdict:
        flat = dot(vectors * (curvatures < cut), vectors.T)
        move = dot(flat, x - start)
        rise = objective(x + _PROBE * move, False).value - end.value
        slack = 64 * eps * (1 + abs(end.value)) + _PROBE * dot(abs(end.grad), abs(move))
        endless = Verdict(np.int32(Status.INFEASIBLE), move, flat)
        return rows.branch(
            (rise <= slack) & (curvatures[0] < cut), lambda: endless, lambda: otherwise
        )

    def probe() -> Verdict:
        unresolved = (status == Status.OK) & (curvatures[0] < 16 * eps)
        verdict = plain._replace(status=status + unresolved * np.int32(Status.STALLED))
        # The stricter cut leaves out directions that are merely weak, and would hide the rise.
        return along(eps**0.5, along(100 * eps, verdict))

    return rows.branch(curvatures[0] < eps**0.5, probe, lambda: plain)


def conclude(
    design: Design,
    ridge: Ridge,
    x: Array,
    hessian: Array,
    verdict: Verdict,
    means: Means,
    count: Array,
    meat: Array,
    more: Array,
    free: Array = None,
) -> dict[str, Array]:
    """The figures in the caller's units, with `more` parameters than x has. `meat` may be None."""
    scale, flat = design.scale, verdict.flat
    inverse = jnp.linalg.inv(hessian + flat)
    if free is not None:
        inverse, more = inverse * (free & free[:, None]), more - jnp.sum(~free)
    figures = totals(means, count, count - (x.size + more - jnp.sum(inverse * ridge.hessian)))
    dispersion = figures["dispersion"]
    if meat is not None:
        inverse, dispersion = dot(inverse, dot(meat, inverse)), 1

    # Relative to the columns' sizes, so that no square of a size is formed.
    back = jnp.kron(design.given * design.size[:, None], scale.whitener / jnp.sqrt(scale.spread))
    covariance = dot(back, dot(inverse, back.T)) * (dispersion / count)
    lost = jnp.sum(dot(back, flat) ** 2, axis=1) > epsilon(x) ** 0.5 * jnp.sum(back**2, axis=1)
    k = len(scale.whitener)
    undefined = jnp.where(jnp.repeat(design.collinear, k), jnp.nan, jnp.where(lost, jnp.inf, 0))
    undefined, size = undefined.astype(x.dtype), jnp.repeat(design.size, k)
    variance = jnp.diagonal(covariance)
    errors = jnp.sqrt(jnp.where(variance == 0, 1, variance)) * (variance != 0) / size + undefined
    coefficients = design.coefficients(x)
    summands = dot(design.magnitude, abs(coefficients))
    return figures | {
        "coefficients": coefficients,
        "_cancellation": jnp.max(summands / jnp.linalg.norm(scale.whitener, axis=1)),
        "errors": errors.reshape(-1, k),
        "covariance": covariance / size / size[:, None] + (undefined + undefined[:, None]),
        "collinear": design.collinear,
        "separating": design.culprits(verdict.runaway),
    }
