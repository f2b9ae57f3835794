"""Solving a host problem: whiten, minimise the dual, and renew either as the weights demand."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from expfam_jax._core.errors import Status
from expfam_jax.maxent import _passes, _whiten
from expfam_jax.maxent._dual import OFFSET, ROUND_STEPS, Dual, floor, next_round, reuse_for
from expfam_jax.maxent._host_dual import HostDual
from expfam_jax.maxent._host_whiten import Frame, whiten
from expfam_jax.maxent._penalty import Penalty
from expfam_jax.maxent._problem import Fit, Problem, Settings
from expfam_jax.optimize._loop import Stopping, minimize_on_host

_LARGE = 10_000_000
_GUESS_ENTRIES = 5_000_000


def attempt(
    problem: Problem,
    settings: Settings,
    start: Fit | None = None,
    until: Callable[[Fit], bool] = lambda _: False,
) -> Fit:
    """Minimise the dual, from the multipliers of `start` if given. Failure is only a status.

    Before the whitening is renewed, `until` may look at the fit and call the attempt off.
    """
    with np.errstate(all="ignore"):
        solver = _Rounds(problem, settings, start)
        solver.run(until)
        return solver.fit()


def stiffening(
    problem: Problem, scale: np.ndarray, settings: Settings, softened: np.ndarray
) -> Iterator[tuple[Fit, bool]]:
    """Solve with the `softened` targets very soft and then ever less so, each from the last fit.

    Targets far out of reach need huge multipliers, which only such a path finds. Yields each
    fit, and whether its targets are as stiff as the problem's own.
    """
    fit, errors = None, problem.bounds.standard_error
    for softness in 0.2 ** np.arange(16):
        widened = np.maximum(errors, softness * scale * softened)
        bounds = problem.bounds._replace(standard_error=widened)
        fit = attempt(replace(problem, bounds=bounds), settings, fit)
        final = np.array_equal(widened, errors)
        yield fit, final
        if final or fit.status != Status.OK:
            return


class _Rounds:
    """The state of one attempt. Each round starts where the last one ended."""

    status: Status
    scores: Any
    weights: np.ndarray
    moments: np.ndarray

    def __init__(self, problem: Problem, settings: Settings, start: Fit | None) -> None:
        self.problem, self.settings = problem, settings
        features, bounds, link = problem.features, problem.bounds, problem.link
        self.log_prior = -np.log(problem.rows) if problem.prior is None else np.log(problem.prior)
        # Rank belongs to the rows and not to the prior, so the first whitening is unweighted.
        self.first = self.frame = self._whiten(np.full(problem.rows, 1 / problem.rows))
        self.scale = _whiten.scale(self.first.size, self.first.spread)
        self.centre = bounds.lower
        if not np.array_equal(bounds.lower, bounds.upper):
            mean = _passes.total(features, problem.shares / problem.shares.sum())
            self.centre = bounds.nearest(mean)
        penalty, self.range = None, (None, None)
        if problem.loose.any() or bounds.standard_error.any():
            penalty = Penalty.start(bounds, self.centre, self.scale)
            self.range = tuple(end - self.centre for end in _passes.extent(features))

        multipliers, intercept, self.scores = np.zeros(len(self.centre)), 0.0, None
        if start is not None:
            multipliers = start.multipliers
            intercept = link.intercepts * (
                start.intercept + (self.centre - start.centre) @ multipliers
            )
            self.scores = _passes.scores(features, self.centre, multipliers) + intercept
        self.dual = Dual(link, penalty, self.frame.basis, multipliers, intercept)
        self.steps, self.distorted = 0, False

    def run(self, until: Callable[[Fit], bool]) -> None:
        renewals, renewed = 0, False
        while True:
            distorted = self._round(renewed)
            self.distorted |= distorted
            if self.status == Status.INFEASIBLE or not np.isfinite(self.weights).all():
                return
            following, moving = None, False
            if self.dual.penalty is not None and self.status == Status.OK:
                following, force = self.dual.penalty.advance(self.dual.multipliers)
                moving = force > self.settings.tolerance
            renewed, again = next_round(self.status, np.bool_(moving), distorted, renewals)
            if not again:
                return
            if self.steps >= self.settings.max_steps:
                self.status = Status.MAX_STEPS if moving else self.status
                return
            if renewed and until(self.fit()):
                return
            if moving:
                self.dual = self.dual._replace(penalty=following)
            elif renewed:
                self.frame, renewals = self._whiten(self.weights), renewals + 1
                self.dual = self.dual._replace(basis=self.frame.basis)

    def fit(self) -> Fit:
        problem, dual, first, status = self.problem, self.dual, self.first, self.status
        multipliers, intercept = dual.multipliers, dual.intercept
        if not dual.link.intercepts:
            top = np.argmax(self.weights)
            log_prior = self.log_prior if problem.prior is None else self.log_prior[top]
            intercept = np.log(self.weights[top]) - log_prior - self.scores[top]
        binding, aim = problem.constrained, self.centre
        if dual.penalty is not None:
            binding = binding & ~dual.penalty.slack(multipliers)
            aim = aim + dual.penalty.aim(multipliers)

        # The solve never looks along the null directions, so check the raw moments too.
        miss = np.where(problem.constrained, aim - self.moments, 0)
        size = np.maximum(first.size, self.frame.size)
        spread = np.hypot(first.spread, problem.bounds.standard_error)
        allowed = _whiten.slack(size, spread, self.settings.tolerance)
        if status == Status.OK and not np.all(np.abs(miss) <= allowed):
            status, along = Status.STALLED, miss @ first.null
            if np.any(np.abs(along) > _whiten.leeway(first.size) @ np.abs(first.null)):
                status, multipliers = Status.INFEASIBLE, first.null @ along
        return Fit(
            status, self.steps, self.weights, multipliers, float(intercept), self.centre,
            self.moments, binding, first.size, self.scale, self.distorted,
        )  # fmt: skip

    def _whiten(self, weights: np.ndarray) -> Frame:
        problem = self.problem
        softness = problem.bounds.standard_error
        return whiten(
            problem.features, weights, problem.constrained, loose=problem.loose, softness=softness
        )

    def _guess(self) -> np.ndarray | None:
        """Solve roughly on a sample of the rows, which saves large data their first passes."""
        problem = self.problem
        if problem.rows * problem.features.width < _LARGE:
            return None
        # A sample's own Hessians cost the square of the columns, so with many it goes without.
        wide = problem.features.width > 100
        drawn = _passes.sample(
            problem.features, problem.shares, least=100, most=120 if wide else 500
        )
        if drawn is None:
            return None
        rows, log_prior = _passes.kept(drawn[0], most=_GUESS_ENTRIES), np.log(drawn[1])
        white = problem.prior is None
        small = HostDual(
            self.dual, rows, self.centre, log_prior, None, frame=self.frame, white=white
        )
        stopping = Stopping(
            tolerance=0.03, floor=floor(log_prior.min(), None, None, None), max_steps=12
        )
        result = minimize_on_host(
            small.value_and_grad,
            np.zeros(self.dual.size),
            stopping,
            small.hessian,
            reuse=0.95 if wide else 0.6,
        )
        return result.x if result.status == Status.OK else None

    def _round(self, renewed: bool) -> bool:
        """Minimise in these coordinates, and return whether the weights have outgrown them."""
        problem, dual, settings = self.problem, self.dual, self.settings
        plain = dual.penalty is None and not dual.link.intercepts
        opening = plain and self.scores is None
        guess = self._guess() if opening and not self.frame.delicate else None
        white = opening and problem.prior is None and guess is None
        objective = HostDual(
            dual, problem.features, self.centre, self.log_prior, self.scores,
            frame=self.frame, white=white,
        )  # fmt: skip
        origin = np.zeros(dual.size)
        noise = _whiten.leeway(self.frame.size) @ np.abs(dual.padded_basis())
        if renewed:  # chasing a miss that is only rounding would fit the rows' rounding
            objective.tilt = np.clip(objective.value_and_grad(origin)[1], -noise, noise)
        stopping = Stopping(
            tolerance=settings.tolerance / 2,  # a sampled Hessian only estimates the error
            gradient_tolerance=settings.tolerance / 2,
            gradient_noise=noise,
            floor=floor(np.min(self.log_prior), dual.penalty, *self.range),
            max_steps=min(ROUND_STEPS, settings.max_steps - self.steps),
        )
        if guess is not None:  # rows that the sample missed can make it worse than no guess
            value, grad = objective.value_and_grad(guess)
            origin = guess if value < OFFSET and np.isfinite(grad).all() else origin
        result = minimize_on_host(
            objective.value_and_grad, origin, stopping, objective.hessian,
            reuse=reuse_for(*problem.features.shape), on_step=settings.on_step,
        )  # fmt: skip
        self.steps, self.status = self.steps + result.steps, result.status
        self.dual = dual.moved(result.x)
        self.scores, self.weights = objective.rows(result.x)
        if dual.link.intercepts:  # the intercept normalises only to within the tolerance
            self.weights /= self.weights.sum()
        self.moments = objective.raw_moments(result.x)
        return bool(_whiten.distorted(result.whitener))
