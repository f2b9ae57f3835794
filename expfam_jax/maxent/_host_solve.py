"""Solving a host problem: whiten, minimise the dual, and renew either as the weights demand."""

import numpy as np

from expfam_jax._core.errors import Status
from expfam_jax.maxent import _passes, _whiten
from expfam_jax.maxent._dual import RENEWALS, ROUND_STEPS, Dual, floor
from expfam_jax.maxent._host_dual import HostDual
from expfam_jax.maxent._host_whiten import Frame, whiten
from expfam_jax.maxent._penalty import Penalty
from expfam_jax.maxent._problem import Fit, Problem, Settings
from expfam_jax.optimize._loop import Stopping, minimize_on_host


def attempt(problem: Problem, settings: Settings, start: Fit | None = None) -> Fit:
    """Minimise the dual, from the multipliers of `start` if given. Failure is only a status."""
    features, bounds, link = problem.features, problem.bounds, problem.link
    loose = problem.constrained & (bounds.lower < bounds.upper)
    relaxed = bool(loose.any() or bounds.standard_error.any())
    log_prior = -np.log(problem.rows) if problem.prior is None else np.log(problem.prior)

    def frame_under(weights: np.ndarray) -> Frame:
        columns = problem.constrained
        return whiten(features, weights, columns, loose=loose, softness=bounds.standard_error)

    # Rank belongs to the rows and not to the prior, so the first whitening is unweighted.
    first = frame = frame_under(np.full(problem.rows, 1 / problem.rows))
    scale = _whiten.scale(first.size, first.spread)
    centre = bounds.lower
    if not np.array_equal(bounds.lower, bounds.upper):
        centre = bounds.nearest(_passes.total(features, problem.shares / problem.shares.sum()))
    penalty = Penalty.start(bounds, centre, scale) if relaxed else None
    low, high = (e - centre for e in _passes.extent(features)) if relaxed else (None, None)

    dual, scores = Dual(link, penalty, frame.basis, np.zeros(len(centre)), 0.0), None
    if start is not None:
        intercept = start.intercept + (centre - start.centre) @ start.multipliers
        dual = dual._replace(multipliers=start.multipliers, intercept=link.intercepts * intercept)
        scores = _passes.scores(features, centre, dual.multipliers) + dual.intercept

    steps, renewals, renewed, ever_distorted = 0, 0, False, False
    while True:
        white = scores is None and problem.prior is None and not (relaxed or link.intercepts)
        objective = HostDual(
            dual, features, centre, log_prior, scores, delicate=frame.delicate, white=white
        )
        origin = np.zeros(dual.size)
        noise = _whiten.leeway(frame.size) @ np.abs(dual.padded_basis())
        if renewed:  # chasing a miss that is only rounding would fit the rows' rounding
            objective.tilt = np.clip(objective.value_and_grad(origin)[1], -noise, noise)
        stopping = Stopping(
            tolerance=settings.tolerance / 2,  # a sampled Hessian only estimates the error
            gradient_tolerance=settings.tolerance / 2,
            gradient_noise=noise,
            floor=floor(np.min(log_prior), dual.penalty, low, high),
            max_steps=min(ROUND_STEPS, settings.max_steps - steps),
        )
        result = minimize_on_host(
            objective.value_and_grad,
            origin,
            stopping,
            objective.hessian,
            reuse=_reuse(problem),
            on_step=settings.on_step,
        )
        steps, status = steps + result.steps, result.status
        scores, weights = objective.rows(result.x)
        dual, delicate = dual.moved(result.x), frame.delicate
        distorted = bool(_whiten.distorted(result.whitener))
        ever_distorted |= distorted
        if status == Status.INFEASIBLE or not np.isfinite(weights).all():
            break

        following, force = (
            (None, 0) if dual.penalty is None else dual.penalty.advance(dual.multipliers)
        )
        moving = status == Status.OK and force > settings.tolerance
        renewed = not moving and (distorted or status != Status.OK) and renewals < RENEWALS
        if not (moving or renewed or status == Status.MAX_STEPS):
            break
        if steps >= settings.max_steps:
            status = Status.MAX_STEPS if moving else status
            break
        if moving:
            dual = dual._replace(penalty=following)
        elif renewed:
            frame, renewals = frame_under(weights / weights.sum()), renewals + 1
            dual = dual._replace(basis=frame.basis)

    with np.errstate(all="ignore"):
        moments = _passes.total(features, weights) if delicate else objective.raw_moments(result.x)
        heaviest = np.argmax(weights)
        log_ratio = np.log(weights[heaviest] / problem.shares[heaviest])
    intercept = dual.intercept if link.intercepts else log_ratio - scores[heaviest]
    multipliers, binding, aim = dual.multipliers, problem.constrained, centre
    if dual.penalty is not None:
        binding, aim = (
            binding & ~dual.penalty.slack(multipliers),
            centre + dual.penalty.aim(multipliers),
        )

    # The solve never looks along the null directions, so check the raw moments too.
    miss = np.where(problem.constrained, aim - moments, 0)
    allowed = _whiten.slack(np.maximum(first.size, frame.size), first.spread, settings.tolerance)
    if status == Status.OK and not np.all(np.abs(miss) <= allowed):
        status = Status.STALLED
        along = miss @ first.null
        if np.any(np.abs(along) > _whiten.leeway(first.size) @ np.abs(first.null)):
            status, multipliers = Status.INFEASIBLE, first.null @ along
    return Fit(
        status, steps, weights, multipliers, float(intercept), centre, moments, binding,
        first.size, scale, ever_distorted,
    )  # fmt: skip


def _reuse(problem: Problem) -> float:
    """Recycle Hessians where one costs several passes."""
    n, k = problem.features.shape
    return 0.25 if n * k * k > 2_000_000 else 0.0
