"""Fitting a GLM on any rows with the library's one solver, and what its minimum tells."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.errors import Status
from expfam_jax._rows.fold import Rows, add
from expfam_jax._rows.objective import Coordinates, Objective, pilot_of, reuse_for
from expfam_jax._rows.resident import Resident
from expfam_jax._rows.rounding import epsilon
from expfam_jax._rows.sources import Source
from expfam_jax._rows.whitening import Frame, Roles, gain_limit, whiten
from expfam_jax.families._glm import terms
from expfam_jax.families._glm.design import Design, Ridge, Scale, scale_of
from expfam_jax.families._glm.refine import refine
from expfam_jax.families._glm.response import Response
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


def fit(
    model: Model,
    survey: terms.Survey,
    roles: Roles,
    tolerance: Array,
    max_steps: Array,
    live: Model | None = None,
    source: Source | None = None,
    on_step: Callable[[float], None] | None = None,
) -> dict[str, Array]:
    """The fit's figures. They are differentiable in `live`, of which `model` is a stopped copy.

    Rows on the host come with their `source`, on which least squares are refined.
    """
    rows, response, cases, _, alpha = model
    scale, pilot = rows.run(scale_of, response, survey), pilot_of(rows)
    roles = roles._replace(softness=roles.active * alpha**0.5 * scale.softness)
    frame = whiten(rows, cases.shares, roles, sample=pilot, exact=True)
    offsets: Any = (survey.offset,)
    if cases.offset is not None:  # one of these keeps η in a domain with one end
        offsets += cases.offset.min(axis=0), cases.offset.max(axis=0)
    design, ridge, starts, noise = rows.run(_plan, frame, scale, roles, response, alpha, offsets)

    def objective_of(model: Model, ridge: Ridge) -> Objective:
        loss = terms.Likelihood(model.response, scale.whitener, scale.spread)
        centre = frame.mean * roles.centred - rows.origin
        coordinates = Coordinates(centre, design.given[1:, 1:], roles.centred)
        # Whitening a block would make its factors dense, so those get more latitude.
        projected = frame.gain > min(gain_limit(rows.dtype), _GAIN if rows.dense else np.inf)
        shape = () if len(scale.eta) == 1 else scale.eta.shape
        return Objective(model.rows, loss, model.cases, coordinates, projected, ridge, shape)

    def outside(i: Array) -> Array:
        return (i < len(starts) - 1) & ~(abs(objective(starts[i], False).value) < np.inf)

    objective = objective_of(model, ridge)
    start = starts[rows.loop(outside, lambda i: i + 1, np.int32(0)) if len(starts) > 1 else 0]
    # Without a dispersion, the likelihood itself says what is small.
    unit = 1 if response.dispersed else scale.spread**0.5
    stopping = Stopping(tolerance=tolerance / unit, gradient_noise=noise, max_steps=max_steps)
    reuse, guess = reuse_for(rows), None
    if pilot is not None:
        guess = objective.guess(pilot, _inflate, start, stopping.floor)
    result = minimize(
        rows,
        objective,
        start,
        stopping,
        reuse=reuse,
        guess=guess,
        aux=objective.aux(),
        on_step=on_step,
    )

    x, final = result.x, objective
    if live is not None:
        final = objective_of(live, Ridge.of(design, live.response, live.alpha))
        x = implicit_root(lambda x: final(x, False).grad, x)
    end, model = final(x, True), live or model
    fixed = end if live is None else jax.lax.stop_gradient(end)
    verdict = _judge(objective, start, result.x, fixed, result.status)

    bare, data = model.rows.bare(), (model.cases, end.aux[0])
    deviance, pearson, likelihood = bare.fold(terms.misfit, add, data, final.loss)[0]
    refined = {}
    if response.quadratic and source is not None and verdict.status == Status.OK:
        refined["coefficients"], deviance = refine(
            source, cases, alpha, design, end.hessian, x, deviance
        )
        pearson = deviance
    if response.dispersed:
        likelihood = bare.fold(terms.peak, add, model.cases, model.response, deviance)[0] - 0.5
    means = deviance, pearson if response.dispersed else None, likelihood
    figures = rows.run(
        _conclude, design, final.penalty, x, end.hessian, verdict, means, model.count
    )
    return figures | refined | {"status": verdict.status, "steps": result.steps}


@jax.jit(static_argnames="intercept")
def fit_resident(
    x: Array,
    response: Response,
    cases: terms.Cases,
    alpha: Array,
    intercept: bool,
    tolerance: Array,
    max_steps: Array,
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
        model, survey, roles, tolerance, jnp.where(valid, max_steps, 1), Model(Resident(x), *given)
    )
    status = jnp.where(valid, figures["status"], Status.INVALID_INPUT).astype(np.int32)
    return only(figures, active) | {"status": status}


def only(figures: dict[str, Array], active: np.ndarray) -> dict[str, Array]:
    """Leave out the columns that were not fitted."""
    if active.all():
        return figures
    kept = np.flatnonzero(np.append(True, active))
    each = {n: figures[n][kept] for n in ("coefficients", "errors", "collinear", "separating")}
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


class _Verdict(NamedTuple):
    status: Array
    runaway: Array
    """A direction in which the likelihood rises for ever, or zeros."""
    flat: Array
    """The projector onto the directions that are then without curvature."""


def _spectrum(hessian: Array) -> tuple[Array, Array]:
    curvatures, vectors = jnp.linalg.eigh(jnp.where(jnp.isfinite(hessian), hessian, 0))
    return curvatures / jnp.maximum(curvatures[-1], 1), vectors


def _judge(
    objective: Objective, start: Array, x: Array, end: Evaluation, status: Array
) -> _Verdict:
    """Tell a minimum from separation, where the gradient vanishes only as x goes to infinity."""
    rows, eps = objective.rows, epsilon(x)
    curvatures, vectors = rows.run(_spectrum, end.hessian)
    plain = _Verdict(status, np.zeros(x.shape, x.dtype), np.zeros(vectors.shape, x.dtype))

    def along(cut: float, otherwise: _Verdict) -> _Verdict:
        flat = dot(vectors * (curvatures < cut), vectors.T)
        move = dot(flat, x - start)
        rise = objective(x + _PROBE * move, False).value - end.value
        slack = 64 * eps * (1 + abs(end.value)) + _PROBE * dot(abs(end.grad), abs(move))
        endless = _Verdict(np.int32(Status.INFEASIBLE), move, flat)
        return rows.branch(
            (rise <= slack) & (curvatures[0] < cut), lambda: endless, lambda: otherwise
        )

    def probe() -> _Verdict:
        unresolved = (status == Status.OK) & (curvatures[0] < 16 * eps)
        verdict = plain._replace(status=status + unresolved * np.int32(Status.STALLED))
        # The stricter cut leaves out directions that are merely weak, and would hide the rise.
        return along(eps**0.5, along(100 * eps, verdict))

    return rows.branch(curvatures[0] < eps**0.5, probe, lambda: plain)


def _conclude(
    design: Design,
    ridge: Ridge,
    x: Array,
    hessian: Array,
    verdict: _Verdict,
    means: Any,
    count: Array,
) -> dict[str, Array]:
    """The figures in the caller's units. Pearson's statistic is None without a dispersion."""
    scale, flat, (deviance, pearson, likelihood) = design.scale, verdict.flat, means
    inverse = jnp.linalg.inv(hessian + flat)
    parameters = x.size - jnp.sum(inverse * ridge.hessian)
    freedom, dispersion = count - parameters, jnp.ones((), x.dtype)
    if pearson is not None:
        dispersion = pearson * count / jnp.where(freedom > 1e-6 * count, freedom, jnp.nan)
        likelihood = jnp.where(deviance > 0, likelihood, jnp.inf)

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
    return {
        "coefficients": coefficients,
        "_cancellation": jnp.max(summands / jnp.linalg.norm(scale.whitener, axis=1)),
        "errors": errors.reshape(-1, k),
        "covariance": covariance / size / size[:, None] + (undefined + undefined[:, None]),
        "dispersion": dispersion,
        "deviance": deviance * count,
        "log_likelihood": likelihood * count,
        "count": count,
        "degrees_of_freedom": freedom,
        "collinear": design.collinear,
        "separating": design.culprits(verdict.runaway),
    }
