"""Fitting a GLM on any rows with the library's one solver, and what its minimum tells."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import ConvergenceError, Status
from expfam_jax._glm import terms, unseen
from expfam_jax._glm.design import Design, Ridge, Scale, scale_of
from expfam_jax._glm.links import Barrier
from expfam_jax._glm.refine import refine
from expfam_jax._glm.response import Response
from expfam_jax._glm.sandwich import Errors, clustered
from expfam_jax._glm.weights import Size
from expfam_jax._rows.fold import Rows, add
from expfam_jax._rows.objective import Coordinates, Objective, pilot_of, reuse_for
from expfam_jax._rows.resident import Resident
from expfam_jax._rows.rounding import epsilon
from expfam_jax._rows.whitening import Frame, Roles, gain_limit, whiten
from expfam_jax.optimize._implicit import implicit_root
from expfam_jax.optimize._loop import Evaluation, Minimum, Stopping, minimize

# Sums of raw squares lose the square of this factor, which standard errors can still spare.
_GAIN = 300.0
# A direction of no return is followed this many times further, to see that the loss stays down.
_PROBE = 4.0
# The last leaves a mean about so far from its edge, where the errors still keep seven digits.
_BARRIERS = 1e-3, 1e-5, 1e-7, 1e-9


class Model(NamedTuple):
    """What a fit is a function of."""

    rows: Rows
    response: Response
    cases: terms.Cases
    size: Size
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

    def information(self, model: Model, x: Array, kind: str, *, penalised: bool = False) -> Array:
        """A Hessian at x, of a kind that `terms.Likelihood` names."""
        ridge = self.ridge if penalised else Ridge(0 * self.ridge.hessian)
        return self.objective_of(model, ridge, self.loss._replace(information=kind))(
            x, True
        ).hessian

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
    verdict, edge = _judge(objective, start, result.x, fixed, result.status), {}
    if (barrier := Barrier.around(response)) is not None and source is None:
        # Beside the endless curvature at an edge, every other direction would pass for flat.
        stiff = jnp.trace(fixed.hessian) > x.size * epsilon(x) ** -0.25
        verdict = verdict._replace(
            status=jnp.where(stiff & (verdict.status != Status.OK), Status.STALLED, verdict.status)
        )
    elif barrier is not None and verdict.status != Status.OK:
        model, result = _behind_barrier(setup, model._replace(response=barrier), stopping, on_step)
        x, final = result.x, setup.objective_of(model)
        end = final(x, True)
        capped = end._replace(hessian=setup.information(model, x, "capped", penalised=True))
        verdict = _judge(final, start, x, capped, result.status)
        data, unit = [cases, setup.loss.eta(end.aux[0])], abs(design.scale.whitener[0, 0])
        gaps = rows.bare().fold(terms.gaps, add, data, model.response)[1]
        edge = {"edge": (gaps < _BARRIERS[-1] ** 0.5 * unit) & (cases.shares > 0)}

    refined = {}

    def refining(deviance: Array) -> Array:
        refined["coefficients"], deviance = refine(
            source, cases, alpha, design, end.hessian, x, deviance
        )
        return deviance

    refines = response.quadratic and source is not None and verdict.status == Status.OK
    means = means_of(model, final.loss, end.aux[0], refining if refines else None)
    bread, middle = end.hessian, None
    if errors is not None:
        bread, middle = _sandwich(setup, model, final, x, end, source, errors, verdict, means)
    given = design, final.penalty, x, bread, verdict, means, model.size, middle, 0.0, setup.free
    figures = corrected(rows.run(conclude, *given, np.True_ if edge else None), errors)
    return figures | refined | edge | {"status": verdict.status, "steps": result.steps}


def _behind_barrier(
    setup: Setup, model: Model, stopping: Stopping, on_step: Any
) -> tuple[Model, Minimum]:
    """Reach a maximum on the edge of the domain from inside, as the barrier falls."""
    x, steps, loss = setup.start, np.int32(0), setup.loss._replace(information="convex")
    for height in _BARRIERS:
        model = model._replace(response=model.response._replace(height=height * loss.spread))
        objective = setup.objective_of(model, loss=loss)
        limits = stopping._replace(max_steps=stopping.max_steps - steps)
        if height > _BARRIERS[-1]:
            limits = limits._replace(tolerance=height)
        found = minimize(model.rows, objective, x, limits, aux=objective.aux(), on_step=on_step)
        x, steps = found.x, steps + found.steps
        if found.status != Status.OK:
            break
    return model, found._replace(steps=steps)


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
        peak = bare.fold(terms.peak, add, model.cases, response, deviance, model.size)[0]
        likelihood = (peak - 0.5) * (model.size.count / model.size.total)
    return Means(
        deviance,
        likelihood,
        pearson if response.dispersed else None,
        pearson if terms.is_counted(response) else None,
    )


def totals(means: Means, size: Size, freedom: Array) -> dict[str, Array]:
    (deviance, likelihood, pearson, excess), count = means, size.count
    per_freedom, dispersion = (
        size.total / jnp.where(freedom > 1e-6 * count, freedom, jnp.nan),
        jnp.ones_like(deviance),
    )
    if pearson is not None:
        dispersion = pearson * per_freedom
        likelihood = jnp.where(deviance > 0, likelihood, jnp.inf)
    return {
        "dispersion": dispersion,
        "overdispersion": None if excess is None else excess * per_freedom,
        "deviance": deviance * size.total,
        "log_likelihood": likelihood * size.total,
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
        "_white": figures["_white"] * factor,
    }


class Middle(NamedTuple):
    """Of a sandwich."""

    meat: Array
    """The mean square of the scores."""
    unseen: Array
    """The part of the Hessian whose variance they do not show."""


def _sandwich(
    setup: Setup,
    model: Model,
    final: Objective,
    x: Array,
    end: Evaluation,
    source: Any,
    errors: Errors,
    verdict: "Verdict",
    means: Means,
) -> tuple[Array, Middle]:
    """The loss's own Hessian, and what lies between two of its inverses."""

    def information(kind: str, shares: Array) -> Array:
        return setup.information(model._replace(cases=cases._replace(shares=shares)), x, kind)

    response, cases, scale, bread = model.response, model.cases, setup.design.scale, end.hessian
    if response.canonical is not response:
        bread = information("observed", cases.shares) + final.penalty.hessian  # type: ignore[attr-defined]
    if errors.clusters is None:
        meat = information("scores", model.size.squared(cases.shares))
    else:
        data = cases, end.aux[0].reshape(model.rows.count, -1) @ scale.whitener.T
        slopes = model.rows.bare().fold(terms.derivatives, add, data, response)[1][0]
        scores = np.nan_to_num(slopes) @ scale.whitener * cases.shares[:, None]
        meat = clustered(source, errors, scores, setup.design.given)
        meat *= model.size.total / scale.spread
    if (free := setup.free) is not None:
        meat = meat * (free & free[:, None])
    given = bread + verdict.flat, meat, verdict.flat, means, errors
    return bread, middle_of(
        setup, model, *given, lambda f: information("expected", cases.shares * f)
    )


def middle_of(
    setup: Setup,
    model: Model,
    hessian: Array,
    meat: Array,
    flat: Array,
    means: Means,
    errors: Errors,
    information: Callable[[np.ndarray], np.ndarray],
) -> Middle:
    """`information` is the Hessian of the rows alone, with a factor on each."""
    idle = setup.ridge.hessian + flat
    if setup.free is not None:
        idle = idle + np.diag(~setup.free)
    usual = model.size.total / model.size.count
    usual = usual if means.dispersion is None else usual * means.dispersion
    lost, least = model.rows.run(unseen.without_scores, hessian, meat, idle, usual)
    if errors.clusters is not None:
        # With few clusters, the scores vanish in some directions merely for want of rank.
        fitted = setup.design.given.any(axis=0).sum() * len(setup.design.scale.eta)
        lost = lost * (2 * fitted <= errors.groups())
        if least < 1e-3 or model.alpha > 0:
            lost = lost + unseen.within_one_cluster(information, errors.clusters)
    return Middle(meat, lost)


@compiled(static_argnames=("intercept", "errors", "kind"))
def fit_resident(
    x: Array,
    response: Response,
    cases: terms.Cases,
    alpha: Array,
    intercept: bool,
    tolerance: Array,
    max_steps: Array,
    errors: Errors | None,
    kind: str,
) -> dict[str, Array]:
    """The same under any transform. `cases.shares` holds the weights as given, or None."""
    weights = jnp.ones_like(x, shape=len(x)) if cases.shares is None else cases.shares
    total, active = weights.sum(), np.arange(max(x.shape[1], 1)) < x.shape[1]
    x = x if active.all() else jnp.zeros_like(weights)[:, None]
    given = response, cases._replace(shares=weights / total), Size.of(weights, total, kind), alpha
    model = Model(Resident(jax.lax.stop_gradient(x)), *jax.lax.stop_gradient(given))
    survey = survey_of(model)
    valid = (survey.unsupported == 0) & (alpha >= 0) & jnp.all(weights >= 0) & (total > 0)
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


MARKS = "collinear", "separating", "unseen"
"""Figures that flag terms for a warning."""


def only(figures: dict[str, Array], active: np.ndarray) -> dict[str, Array]:
    """Leave out the columns that were not fitted."""
    if active.all():
        return figures
    kept = np.flatnonzero(np.append(True, active))
    each = {n: figures[n][kept] for n in ("coefficients", "errors", *MARKS)}
    if figures["covariance"] is None:
        return figures | each
    k = each["errors"].shape[1]
    flat = (kept[:, None] * k + np.arange(k)).ravel()
    each |= {"covariance": figures["covariance"][flat[:, None], flat]}
    return figures | each | {"_basis": figures["_basis"][flat]}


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
    sample: Size,
    middle: Middle | None,
    more: Array,
    free: Array = None,
    edge: Array = None,
) -> dict[str, Array]:
    """The figures in the caller's units, with `more` parameters than x has.

    `edge` is given if some rows' means may lie on the edge of their domain.
    """
    scale, flat = design.scale, verdict.flat
    inverse = jnp.linalg.inv(hessian + flat)
    if free is not None:
        inverse, more = inverse * (free & free[:, None]), more - jnp.sum(~free)
    parameters = x.size + more - jnp.sum(inverse * ridge.hessian)
    figures = totals(means, sample, sample.count - parameters)
    dispersion, k = figures["dispersion"], len(scale.whitener)

    # Relative to the columns' sizes, so that no square of a size is formed.
    back = jnp.kron(design.given * design.size[:, None], scale.whitener / jnp.sqrt(scale.spread))
    influence, usual = dot(back, inverse), jnp.sum(back**2, axis=1)
    unknown = jnp.zeros(len(back), bool)
    if edge is not None:
        unknown = jnp.sum(influence * back, axis=1) < 1e3 * _BARRIERS[-1] * usual
    if middle is None:
        white = inverse * (dispersion / sample.total)
    else:
        white = dot(inverse, dot(middle.meat, inverse)) / sample.total + 0 * dispersion
        unknown |= unseen.is_unseen(influence, hessian + flat, middle.unseen)
    covariance = dot(back, dot(white, back.T))
    lost = jnp.sum(dot(back, flat) ** 2, axis=1) > epsilon(x) ** 0.5 * usual
    collinear = jnp.repeat(design.collinear, k)
    unknown &= ~(lost | collinear)
    undefined = jnp.where(collinear | unknown, jnp.nan, jnp.where(lost, jnp.inf, 0))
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
        "_basis": back / size[:, None],
        "_white": white,
        "collinear": design.collinear,
        "unseen": unknown.reshape(-1, k).any(axis=1),
        "separating": design.culprits(verdict.runaway),
    }
