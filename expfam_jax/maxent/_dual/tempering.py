"""Solving under a prior so sharp that the dual is all but piecewise linear.

Newton's steps would jam on its kinks. So the prior q is raised to a small power β, which grows to
one in stages. The multipliers are nearly linear in β, so two stages predict the next.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.arrays import Array, Flag
from expfam_jax._core.errors import Status
from expfam_jax._rows.passes import scores_of
from expfam_jax.maxent._dual.fit import Fit
from expfam_jax.maxent._dual.links import BoundedLink
from expfam_jax.maxent._dual.round import Course
from expfam_jax.maxent._dual.solver import Solver, State
from expfam_jax.maxent._log_prior import log_total

MILD = 30.0
"""A prior whose logarithms span no more than this needs no stages."""
_FIRST_SPAN, _GROWTH = 8.0, 3.0


class _Waypoint(NamedTuple):
    power: Any
    multipliers: Array
    intercept: Any


class _Descent(NamedTuple):
    state: State
    tilt: Array
    before: _Waypoint
    last: _Waypoint
    following: Any
    """The next power."""
    going: Flag


def temper(
    solver: Solver, start: State, *, warm: bool = False, until: Callable[[Fit], Any] | None = None
) -> tuple[State, Array]:
    """As `solver.run`, and in one stage if the start is `warm`. Also return the rows' tilts.

    A tilt is the part of a score that has been added to the log prior, and is not in the state.
    Where the two cancel, their rounding would otherwise change from step to step.
    """
    rows, logs, link, point = solver.rows, solver.log_prior, solver.link, start.point
    xp, allowed = logs.__array_namespace__(), logs > -np.inf
    # Under an upper bound on the ratios, a row with next to no prior can have no weight either.
    reach = link.log_upper if isinstance(link, BoundedLink) else np.inf
    sharp = (-solver.least > MILD) & (reach > MILD) & (not warm)
    first = xp.where(sharp, _FIRST_SPAN / xp.maximum(-solver.least, MILD), 1)

    def stage(path: _Descent) -> _Descent:
        power, before, last = path.following, path.before, path.last
        known = (before.power > 0) & (last.power > before.power)
        ahead = known * (power - last.power) / xp.where(known, last.power - before.power, 1)
        multipliers, intercept = (
            b + ahead * (b - a) for a, b in zip(before[1:], last[1:], strict=True)
        )
        flatter = power * logs
        flatter = flatter - (log_total(flatter) - log_total(logs))
        scores = xp.where(allowed, scores_of(rows, solver.centre - rows.origin, multipliers), 0)
        value = log_total(flatter + scores)
        if link.normalised:
            tilt, scores = scores - value, 0 * scores
        else:
            intercept = xp.minimum(intercept, 1 - value)  # so that no weight overflows
            tilt, scores, value = 0 * scores, scores + intercept, 0 * value
        own = replace(solver, log_prior=flatter + tilt)
        own.least = xp.maximum(flatter.min(where=allowed, initial=0), -reach)
        here = point._replace(multipliers=multipliers, intercept=intercept, value=value)
        course = Course(steps=path.state.course.steps)
        end = own.run(start._replace(point=here, scores=scores, course=course), until)

        # Bounds on the ratios move with the prior, so only the last stage can refute them.
        impossible, status = end.course.status == Status.INFEASIBLE, end.course.status
        over = end.course.again | (status == Status.MAX_STEPS) | (impossible & link.normalised)
        reached = _Waypoint(
            power,
            xp.where(impossible, multipliers, end.point.multipliers),
            xp.where(impossible, intercept, end.point.intercept),
        )
        return _Descent(
            end, tilt, last, reached, xp.minimum(_GROWTH * power, 1), (power < 1) & ~over
        )

    origin = _Waypoint(0 * first, point.multipliers, point.intercept)
    path = _Descent(start, rows.full(0), origin, origin, first, np.True_)
    path = rows.loop(lambda path: path.going, stage, path)
    return path.state, path.tilt
