"""Solving for the weights: whiten, minimise the dual, and renew either as the weights demand.

This is the one solver behind `solve`, `calibrate`, `balance` and `density`. The rows drive it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.counts import as_limits
from expfam_jax._core.errors import Status
from expfam_jax._core.pytree import Pytree
from expfam_jax._rows import rounding
from expfam_jax._rows.fold import Rows, add
from expfam_jax._rows.objective import Coordinates, Objective, pilot_of, reuse_for
from expfam_jax._rows.passes import extent_of, total_of
from expfam_jax._rows.whitening import Frame, Roles, gain_limit, whiten
from expfam_jax.maxent._dual.links import Distance
from expfam_jax.maxent._dual.penalty import OFFSET, Bounds, DualPenalty, Proximal
from expfam_jax.optimize._loop import Guess, Minimum, Stopping, minimize, minimize_with
from expfam_jax.optimize._newton import Solved

# After this many steps a new round starts, in case the whitening is what holds the solve back.
_ROUND_STEPS = 80
# How many times the whitening may be renewed under the weights reached.
_RENEWALS = 2


@dataclass(frozen=True)
class Settings:
    tolerance: Any = 1e-9
    max_steps: Any = 500
    on_step: Callable[[float], None] | None = None
    optimizer: Any = None

    @classmethod
    def checked(cls, tolerance: Any, max_steps: Any) -> "Settings":
        return cls(*as_limits(tolerance, max_steps))


class Fit(Pytree):
    """Where the solver stopped. A row's score is (f − centre)ᵀ·multipliers + intercept.

    With status INFEASIBLE, the multipliers are a candidate for a certificate.
    """

    status: Any
    steps: Any
    weights: Array
    multipliers: Array
    intercept: Any
    """Such that a weight is its prior share times exp(score), clipped to the ratio bounds."""
    centre: Array
    moments: Array
    binding: Array
    """The constraints that shape the weights: all but the intervals with room to spare."""
    size: Array
    scale: Array
    """Each column's standard deviation over the rows, or its size if it is constant."""
    distorted: Any
    """Whether the weights all but vanish in some direction, as they do on a boundary."""

    @property
    def rule(self) -> tuple[Array, float]:
        """The multipliers, and the score of a row of zeros."""
        return self.multipliers, self.intercept - dot(self.centre, self.multipliers)


class State(NamedTuple):
    """Between two rounds."""

    multipliers: Array
    intercept: Array
    """Zero where A normalises the weights."""
    scores: Array
    """Less `value`, so that those of the rows with weight keep their digits."""
    weights: Array
    moments: Array
    value: Array
    """Of A, where it normalises the weights, and else zero."""
    proximal: Any
    frame: Frame
    first: Frame
    status: Array = np.int32(Status.OK)
    steps: Array = np.int32(0)
    renewals: Array = np.int32(0)
    opening: Array = np.True_
    renew: Array = np.True_
    again: Array = np.True_
    distorted: Array = np.False_


@dataclass
class Solver:
    """One problem. Only the `active` columns are constrained."""

    rows: Rows
    log_prior: Array
    bounds: Bounds
    active: Array
    centre: Array
    """Moments that the bounds permit, near those of the prior."""
    link: Distance
    relaxed: bool
    """Whether there may be intervals or soft targets."""
    uniform: bool
    """Whether the prior is known to be."""
    settings: Settings

    def __post_init__(self) -> None:
        rows, (lower, upper, error) = self.rows, self.bounds
        self.roles = Roles.of(self.active, error)._replace(loose=self.active & (lower < upper))
        self.tolerance = np.zeros((), rows.dtype) + self.settings.tolerance
        self.pilot = pilot_of(rows)
        if self.relaxed:
            self.range = [end + rows.origin - self.centre for end in extent_of(rows, rows.full(1))]

    def start(self) -> State:
        """At the prior. Rank belongs to the rows, so the first whitening is unweighted."""
        rows, blank, zeros = self.rows, Frame.blank(self.rows), 0 * self.centre
        zero, weights, proximal = zeros.sum(), rows.full(1), self._proximal(blank)
        return State(zeros, zero, rows.full(0), weights, zeros, zero, proximal, blank, blank)

    def run(self, state: State, until: Any = None) -> State:
        """Take rounds until the last.

        If eager, `until` sees the fit before each renewal, and may call the solve off.
        """

        def going(state: State) -> Array:
            if until is not None and state.again and state.renew and not state.opening:
                return not until(self.fit(state))
            return state.again

        return self.rows.loop(going, self._round, state)

    def fit(self, state: State) -> Fit:
        first, binding, aim = state.first, self.active, self.centre
        if state.proximal is not None:
            binding = binding & ~state.proximal.slack(state.multipliers)
            aim = aim + state.proximal.aim(state.multipliers)

        # The solve never looks along the null directions, so check the raw moments too.
        miss = self.active * (aim - state.moments)
        size, spread = first.size.clip(state.frame.size), first.spread.clip(self.roles.softness)
        met = (abs(miss) <= rounding.largest_miss(size, spread, self.tolerance)).all()
        unmet, multipliers = (state.status == Status.OK) & ~met, state.multipliers
        status = _where(unmet, Status.STALLED, state.status)
        if first.null is not None:
            along = dot(miss, first.null)
            unmet &= (abs(along) > dot(rounding.allowance(first.size), abs(first.null))).any()
            status, certificate = _where(unmet, Status.INFEASIBLE, status), dot(first.null, along)
            multipliers = self.rows.branch(unmet, lambda: certificate, lambda: state.multipliers)
        return Fit(
            status, state.steps, state.weights, multipliers, state.intercept - state.value,
            self.centre, state.moments, binding, first.size, first.scale, state.distorted,
        )  # fmt: skip

    def _round(self, state: State) -> State:
        rows, link = self.rows, self.link
        frame = rows.branch(
            state.renew,
            lambda: whiten(rows, link.sizes(state.weights), self.roles, sample=self.pilot),
            lambda: state.frame,
        )
        first = rows.branch(state.opening, lambda: frame, lambda: state.first)
        proximal = rows.branch(state.opening, lambda: self._proximal(frame), lambda: state.proximal)
        intercept = None if link.normalised else state.intercept
        penalty = DualPenalty(proximal, frame.basis, state.multipliers, intercept, frame.noise)
        coordinates = Coordinates(self.centre - rows.origin, frame.basis, not link.normalised)
        data, projected = (self.log_prior, state.scores), frame.gain > gain_limit(rows.dtype)
        objective = Objective(rows, link, data, coordinates, projected, penalty)
        result = self._minimize(objective, state._replace(proximal=proximal), frame)

        moves, value, (mass, sums) = result.aux
        value = value * link.normalised
        total, (scores, weights) = rows.bare().fold(_weigh, add, (*data, moves), link, value)
        weights = weights / total
        moments = rows.branch(
            objective.projected, lambda: total_of(rows, weights), lambda: sums / mass
        )
        multipliers, status, moving = penalty.at(result.x), result.status, np.False_
        if proximal is not None:
            following, slope = proximal.advance(multipliers)
            moving = (status == Status.OK) & (slope > rounding.attainable(self.tolerance))
            proximal = rows.branch(moving, lambda: following, lambda: penalty.proximal)

        distorted = rounding.distorted(result.whitener)
        renew = ~moving & (distorted | (status != Status.OK)) & (state.renewals < _RENEWALS)
        steps = state.steps + result.steps + (moving & (result.steps == 0))
        again = (moving | renew | (status == Status.MAX_STEPS)) & (status != Status.INFEASIBLE)
        again &= (steps < self.settings.max_steps) & (abs(moments).sum() < np.inf)
        return State(
            multipliers, state.intercept + result.x[0] * coordinates.intercept, scores, weights,
            moments + rows.origin, state.value + value, proximal, frame, first,
            _where(moving, Status.MAX_STEPS, status), steps, state.renewals + renew, np.False_,
            renew, again, state.distorted | distorted,
        )  # fmt: skip

    def _proximal(self, frame: Frame) -> Proximal | None:
        return Proximal.start(self.bounds, self.centre, frame.scale) if self.relaxed else None

    def _minimize(self, objective: Objective, state: State, frame: Frame) -> Minimum:
        rows, settings, x = self.rows, self.settings, objective.zeros
        least = self.log_prior.min(where=self.log_prior > -np.inf, initial=0)
        worst = 0 if state.proximal is None else state.proximal.largest(*self.range)
        left = np.int32(0) + settings.max_steps - state.steps
        stopping = Stopping(
            tolerance=self.tolerance / 2,  # a recycled Hessian only estimates the error
            gradient_tolerance=self.tolerance / 2,
            gradient_noise=frame.noise,
            # Chasing a miss that is only rounding would fit the rows' rounding.
            forgiven=frame.noise * (state.renew & ~state.opening),
            floor=-1.01 * (self.link.farthest(least) + worst) - 0.1 + OFFSET - state.value,
            max_steps=left if settings.optimizer else left.clip(max=_ROUND_STEPS),
        )
        if settings.optimizer is not None:
            return minimize_with(settings.optimizer, objective, x, stopping)

        reuse, guess = reuse_for(rows), None
        at_prior = state.opening & (state.multipliers == 0).all()
        if not objective.formed:
            reuse, guess = 0.0, Guess(x, Solved(x, x.sum(), x + 1), False)
        elif reuse is not None:
            # Where the weights are those of the whitening, the Hessian is the identity.
            white = at_prior & (self.uniform and self.link.normalised and not self.relaxed)
            guess = plain = Guess(x, np.eye(x.size, dtype=x.dtype), white)
            if self.pilot is not None:
                sampled = partial(objective.guess, self.pilot, _inflate, x, stopping.floor)
                guess = rows.branch(at_prior, sampled, lambda: plain)
        options: Any = {"reuse": reuse, "guess": guess, "on_step": settings.on_step}
        return minimize(rows, objective, x, stopping, aux=objective.aux(), **options)


def _weigh(_: Any, data: Any, mask: Array, link: Distance, value: Array) -> tuple[Array, Any]:
    log_prior, offset, moves = data
    scores = offset + moves - value
    weights = jnp.where(mask & (log_prior > -jnp.inf), link.weights(scores, log_prior), 0)
    return weights.sum(), (scores, weights)


def _inflate(data: Any, times: float) -> Any:
    return data[0] + float(np.log(times)), data[1]


def _where(test: Any, status: Status, otherwise: Array) -> Array:
    return otherwise + test * (np.int32(status) - otherwise)
