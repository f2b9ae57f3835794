"""Solving for the weights: whiten, minimise the dual, and whiten anew if the weights demand it.

This is the one solver behind `solve`, `calibrate`, `balance` and `density`. The rows drive it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.arrays import Array, Flag, dot
from expfam_jax._core.errors import Status
from expfam_jax._rows import rounding
from expfam_jax._rows.fold import Rows
from expfam_jax._rows.objective import Coordinates, Objective, Terms, reuse_for
from expfam_jax._rows.passes import extent_of
from expfam_jax._rows.pilot import guess_from, pilot_of
from expfam_jax._rows.whitening import Frame, Roles, gain_limit, whiten
from expfam_jax.maxent._dual.fit import Fit, Settings
from expfam_jax.maxent._dual.links import Distance
from expfam_jax.maxent._dual.penalty import OFFSET, Bounds, DualPenalty, Proximal
from expfam_jax.maxent._dual.round import Course, Point, Round, take
from expfam_jax.optimize._loop import Guess
from expfam_jax.optimize._stopping import Stopping

# After this many steps a new round starts, in case the whitening is what holds the solve back.
_ROUND_STEPS = 80


class State(NamedTuple):
    """Between two rounds."""

    point: Point
    scores: Array
    """Less the point's `value`."""
    weights: Array
    frame: Frame
    first: Frame
    """The whitening of the first round, which is unweighted, since rank belongs to the rows."""
    course: Course


@dataclass
class Solver:
    """One problem. Only the `active` columns are constrained."""

    rows: Rows
    log_prior: Array
    bounds: Bounds[Array]
    active: Array
    centre: Array
    """Moments that the bounds permit, near those of the prior."""
    link: Distance
    relaxed: bool
    """Whether there may be intervals or soft targets."""
    uniform: bool
    """Whether the prior is known to be."""
    settings: Settings
    optimizer: Any = None

    def __post_init__(self) -> None:
        rows, (lower, upper, error) = self.rows, self.bounds
        self.roles = Roles.of(self.active, error)._replace(loose=self.active & (lower < upper))
        self.tolerance = np.zeros((), rows.dtype) + self.settings.tolerance
        self.pilot, self.reuse = pilot_of(rows), reuse_for(rows)
        some = self.log_prior[:1] if self.uniform else self.log_prior
        self.least = some.min(where=some > -np.inf, initial=0)
        if self.relaxed:
            self.range = [end + rows.origin - self.centre for end in extent_of(rows, rows.full(1))]

    def start(self) -> State:
        """At the prior."""
        rows, blank, zeros = (
            self.rows,
            Frame.blank(self.rows.columns, self.rows.dtype),
            0 * self.centre,
        )
        point = Point(zeros, zeros.sum(), zeros.sum(), zeros, self._proximal(blank))
        return State(point, rows.full(0), rows.full(1), blank, blank, Course())

    def run(self, state: State, until: Callable[[Fit], bool | np.bool_] | None = None) -> State:
        """Take rounds. If eager, `until` sees the fit before each renewal, and may call it off."""

        def going(state: State) -> Flag | bool:
            course = state.course
            if until is not None and course.again and course.renew and course.rounds:
                return not until(self.fit(state))
            return course.again

        return self.rows.loop(going, lambda state: self._round(self._whitened(state)), state)

    def fit(self, state: State) -> Fit:
        """The solve never looks along the null directions, so this checks the raw moments too."""
        point, course, first = state.point, state.course, state.first
        binding, aim, multipliers = self.active, self.centre, point.multipliers
        if point.proximal is not None:
            binding = binding & ~point.proximal.slack(multipliers)
            aim = aim + point.proximal.aim(multipliers)
        miss = self.active * (aim - point.moments)
        size, spread = first.size.clip(state.frame.size), first.spread.clip(self.roles.softness)
        met = (abs(miss) <= rounding.largest_miss(size, spread, self.tolerance)).all()
        unmet = (course.status == Status.OK) & ~met
        status = _where(unmet, Status.STALLED, course.status)
        if first.null is not None:  # a miss along those is a proof, which replaces the multipliers
            along = dot(miss, first.null)
            rounded = dot(rounding.allowance(first.size), abs(first.null))
            proved = unmet & (abs(along) > rounded).any()
            status, certificate = _where(proved, Status.INFEASIBLE, status), dot(first.null, along)
            multipliers = self.rows.branch(proved, lambda: certificate, lambda: point.multipliers)
        return Fit(
            status=status,
            steps=course.steps,
            weights=state.weights,
            multipliers=multipliers,
            intercept=point.intercept - point.value,
            centre=self.centre,
            moments=point.moments,
            binding=binding,
            size=first.size,
            scale=first.scale,
            distorted=course.distorted,
        )

    def _whitened(self, state: State) -> State:
        rows, sizes = self.rows, self.link.sizes(state.weights)
        frame = rows.branch(
            state.course.renew,
            lambda: whiten(rows, sizes, self.roles, sample=self.pilot),
            lambda: state.frame,
        )
        first, proximal = rows.branch(
            state.course.rounds == 0,
            lambda: (frame, self._proximal(frame)),
            lambda: (state.first, state.point.proximal),
        )
        point = state.point._replace(proximal=proximal)
        return state._replace(point=point, frame=frame, first=first)

    def _round(self, state: State) -> State:
        objective, stopping = self._objective(state), self._stopping(state)
        plan = Round(
            terms=self._without_rounding(objective, state),
            stopping=stopping.under(self.rows, objective.zeros.size),
            guess=self._guess(objective, state, stopping.floor),
            value=state.point.value,
            course=state.course,
            max_steps=self.settings.max_steps,
        )
        flags = {"projected": objective.projected, "reuse": self.reuse, "optimizer": self.optimizer}
        (point, course), (scores, weights) = self.rows.stage(take, objective.data, plan, **flags)
        return state._replace(point=point, scores=scores, weights=weights, course=course)

    def _objective(self, state: State) -> Objective:
        rows, point, frame, free = self.rows, state.point, state.frame, not self.link.normalised
        intercept = point.intercept if free else None
        penalty = DualPenalty(
            point.proximal, frame.basis, point.multipliers, intercept, frame.noise, 0 * frame.noise
        )
        terms = Terms(self.link, Coordinates(self.centre - rows.origin, frame.basis, free), penalty)
        projected = frame.gain > gain_limit(rows.dtype)
        return Objective(rows, terms, (self.log_prior, state.scores), projected)

    def _without_rounding(self, objective: Objective, state: State) -> Terms:
        """A new whitening may magnify a miss that is only rounding, which is not to be fitted."""
        noise, terms = state.frame.noise, objective.terms
        rounded = self.rows.branch(
            state.course.renew & (state.course.rounds > 0),
            lambda: objective(objective.zeros, False).grad.clip(-noise, noise),
            lambda: 0 * noise,
        )
        return terms._replace(penalty=terms.penalty._replace(rounded=rounded))  # type: ignore[attr-defined]

    def _stopping(self, state: State) -> Stopping:
        proximal, left = state.point.proximal, self.settings.max_steps - state.course.steps
        # No weights are further from the prior, so a lower value proves the targets impossible.
        # The floor lies a little lower still, to spare a solution at that distance.
        farthest = self.link.farthest(self.least)
        farthest += 0 if proximal is None else proximal.largest(*self.range)
        return Stopping(
            tolerance=self.tolerance / 2,  # a recycled Hessian only estimates the error
            gradient_tolerance=self.tolerance / 2,
            gradient_noise=state.frame.noise,
            floor=-1.01 * farthest - 0.1 + OFFSET - state.point.value,
            max_steps=left if self.optimizer else left.clip(max=_ROUND_STEPS),
        )

    def _guess(self, objective: Objective, state: State, floor: Array) -> Guess | None:
        if objective.matrix_free or self.optimizer or not self.reuse:
            return None
        x, at_prior = objective.zeros, (state.point.multipliers == 0).all()
        at_prior &= state.course.rounds == 0
        if self.pilot is not None:
            # Further from the prior, the sample has under ten effective rows for each column.
            farthest = float(np.log(self.pilot.rows.count / (10 * self.rows.columns)))
            floor = floor.clip(OFFSET - farthest)
            return guess_from(self.pilot, objective, _inflate, x, floor, at_prior)
        # Where the weights are those of the whitening, the Hessian is the identity.
        white = at_prior & (self.uniform and self.link.normalised and not self.relaxed)
        return Guess(x, np.eye(x.size, dtype=x.dtype), white)

    def _proximal(self, frame: Frame) -> Proximal | None:
        return Proximal.start(self.bounds, self.centre, frame.scale) if self.relaxed else None


def _inflate(data: Any, times: float) -> Any:
    return data[0] + float(np.log(times)), data[1]


def _where(test: Flag, status: Status, otherwise: Array | np.int32) -> Array | np.int32:
    return otherwise + test * (np.int32(status) - otherwise)
